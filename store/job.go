package store

import (
	"cmp"
	"fmt"
	"slices"

	"muster/pb"
)

// Job is a job's record with everything that belongs to it.
type Job struct {
	Key        JobKey
	Record     *pb.JobRecord
	Versions   map[uint32]*pb.Version
	Deployment *pb.Deployment
	Slots      map[SlotID]*Slot
	Events     []Event
	Schedule   *pb.ScheduleRecord
	Notices    map[string]*pb.Notice
	runIndex
	// Waiting explains the slots that have no alloc. Only the leader knows, and
	// it is never stored.
	Waiting []*pb.Waiting
	// Touch differs after any change to the job or to what belongs to it.
	Touch uint64

	revision, scheduleRevision int64
	stopping                   int
	byState                    map[pb.Alloc_State]int
	liveVersions               map[uint32]int
	priorities                 priorities
	copies                     map[string]map[string]int // wanted allocs, by group and node
}

// EveryGroup stands for all of a job's groups where copies are counted.
const EveryGroup = ""

func newJob(key JobKey) *Job {
	return &Job{
		Key:          key,
		Versions:     map[uint32]*pb.Version{},
		Slots:        map[SlotID]*Slot{},
		byState:      map[pb.Alloc_State]int{},
		priorities:   priorities{},
		liveVersions: map[uint32]int{},
		copies:       map[string]map[string]int{},
	}
}

// Current returns the job's current version.
func (j *Job) Current() *pb.Version { return j.Versions[j.Record.Version] }

// Spec returns the spec of the job's current version.
func (j *Job) Spec() *pb.JobSpec { return j.Current().GetSpec() }

// Stopped is the one test of whether a job is stopped, whatever its type.
// A job that does not exist is.
func (j *Job) Stopped() bool { return j == nil || j.Record.Stopped }

// Promoted reports whether the current change may go beyond its canaries.
func (j *Job) Promoted() bool { return j.Record.Promoted == j.Record.Change }

// BaseVersion returns the number of the version that the current change began
// with. Any later ones were made by a scale during its rollout.
func (j *Job) BaseVersion() uint32 {
	if j.Record != nil && j.Record.ScaledFrom != nil {
		return *j.Record.ScaledFrom
	}
	return j.Record.GetVersion()
}

// rollingOut reports whether the job's current change has a rollout that has not succeeded.
func (j *Job) rollingOut() bool {
	succeeded := j.Deployment.GetChange() == j.Record.Change && j.Deployment.GetState() == pb.Deployment_succeeded
	return !succeeded && !j.Stopped() && !j.Spec().Batch()
}

// Stable reports whether a version is marked as stable.
func (j *Job) Stable(version uint32) bool { return slices.Contains(j.Record.Stable, version) }

// NewestStable returns the stable version with the highest number, or nil.
func (j *Job) NewestStable() *pb.Version {
	if len(j.Record.Stable) == 0 {
		return nil
	}
	return j.Versions[slices.Max(j.Record.Stable)]
}

// Tags returns a version's tags, sorted.
func (j *Job) Tags(version uint32) []string {
	return slices.DeleteFunc(sortedKeys(j.Record.Tags), func(tag string) bool { return j.Record.Tags[tag] != version })
}

// VersionNumbers returns the numbers of the versions that are kept, oldest first.
func (j *Job) VersionNumbers() []uint32 { return sortedKeys(j.Versions) }

// Count returns how many of the job's allocs are in that state.
func (j *Job) Count(state pb.Alloc_State) int { return j.byState[state] }

// Live returns how many of the job's allocs have not ended.
func (j *Job) Live() int {
	return j.Count(pb.Alloc_pending) + j.Count(pb.Alloc_running) + j.Count(pb.Alloc_unknown)
}

// Stopping returns how many of the job's allocs are to stop, on nodes that can hear it.
func (j *Job) Stopping() int { return j.stopping }

// HasPriority reports whether one of the job's wanted allocs has at most that priority.
func (j *Job) HasPriority(most int) bool { return j.priorities.reach(most) }

// Copies returns how many wanted allocs of a group each node has. The caller must not change the map.
func (j *Job) Copies(group string) map[string]int { return j.copies[group] }

// SlotName returns a slot as people read it: web[2], or web.db[2] when the job
// has several groups. A per-node slot has the node's name for its index.
func (j *Job) SlotName(id SlotID) string {
	name := j.GroupName(id.Group)
	if id.Node != "" {
		return fmt.Sprintf("%s[%s]", name, id.Node)
	}
	return fmt.Sprintf("%s[%d]", name, id.Index)
}

// GroupName returns the job's name, with the group's if there are several.
func (j *Job) GroupName(group string) string {
	if groups := j.Spec().GetGroups(); len(groups) == 1 && groups[0].Name == group {
		return j.Key.Name
	}
	return j.Key.Name + "." + group
}

// SlotID names one of the places that a group wants filled: an index, or for a
// per-node job a node. Each run of a batch job has slots of its own.
type SlotID struct {
	Run   string
	Group string
	Index uint32
	Node  string
}

// Compare orders slots as people would list them.
func (a SlotID) Compare(b SlotID) int {
	return cmp.Or(cmp.Compare(a.Run, b.Run), cmp.Compare(a.Group, b.Group), cmp.Compare(a.Index, b.Index), cmp.Compare(a.Node, b.Node))
}

// Slot holds what is known of a slot that has had an alloc.
type Slot struct {
	// Allocs is in order of attempt.
	Allocs []*Alloc
	Record *pb.SlotRecord
}

// Last returns the slot's newest alloc, or nil.
func (s *Slot) Last() *Alloc {
	if s == nil || len(s.Allocs) == 0 {
		return nil
	}
	return s.Allocs[len(s.Allocs)-1]
}
