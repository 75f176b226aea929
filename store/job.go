package store

import (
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
	Notices    map[string]*pb.Notice // by id
	// Waiting explains the slots that have no alloc. Only the leader knows, and
	// it is never stored.
	Waiting []*pb.Waiting
	// Reserved sums the wanted allocs.
	Reserved Usage
	Restarts Restarts
	// Generation rises with any change to the job or to what belongs to it.
	Generation uint64

	runIndex
	allocIndex

	health           *pb.HealthRecord
	revision         int64 // at which Record was written
	scheduleRevision int64
	lastPlaced       *pb.Placed // whose strings the next placement can share

	stopping     int
	stateCounts  map[pb.Alloc_State]int
	liveVersions map[uint32]int // how many assigned allocs and live runs have each version
	priorities   priorityCounts
	copies       map[string]map[string]int // wanted allocs, by group and node
}

// EveryGroup stands for all of a job's groups where copies are counted.
const EveryGroup = ""

func newJob(key JobKey) *Job {
	return &Job{
		Key:          key,
		Versions:     map[uint32]*pb.Version{},
		Slots:        map[SlotID]*Slot{},
		stateCounts:  map[pb.Alloc_State]int{},
		liveVersions: map[uint32]int{},
		priorities:   priorityCounts{},
		copies:       map[string]map[string]int{},
	}
}

func (j *Job) exists() bool { return j.Record != nil }

// Current returns the job's current version.
func (j *Job) Current() *pb.Version { return j.Versions[j.Record.Version] }

// Spec returns the spec of the job's current version.
func (j *Job) Spec() *pb.JobSpec { return j.Current().GetSpec() }

// Stopped is the one test of whether a job is stopped, whatever its type.
// A job that does not exist counts as stopped.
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

// deploymentIs reports whether the job's current change has a deployment in that state.
func (j *Job) deploymentIs(state pb.Deployment_State) bool {
	return j.Deployment.GetChange() == j.Record.Change && j.Deployment.GetState() == state
}

// rollingOut reports whether the job's current change has a rollout that has not succeeded.
func (j *Job) rollingOut() bool {
	return !j.deploymentIs(pb.Deployment_succeeded) && !j.Stopped() && !j.Spec().Batch()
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
	var tags []string
	for tag, tagged := range j.Record.Tags {
		if tagged == version {
			tags = append(tags, tag)
		}
	}
	slices.Sort(tags)
	return tags
}

// VersionNumbers returns the numbers of the versions that are kept, oldest first.
func (j *Job) VersionNumbers() []uint32 { return sortedKeys(j.Versions) }

// Count returns how many of the job's allocs are in that state.
func (j *Job) Count(state pb.Alloc_State) int { return j.stateCounts[state] }

// LiveCount returns how many of the job's allocs have not ended.
func (j *Job) LiveCount() int {
	return j.Count(pb.Alloc_pending) + j.Count(pb.Alloc_running) + j.Count(pb.Alloc_unknown)
}

// StoppingCount returns how many of the job's allocs are to stop, on nodes that can hear it.
func (j *Job) StoppingCount() int { return j.stopping }

// HasPriorityAtMost reports whether one of the job's wanted allocs has at most that priority.
func (j *Job) HasPriorityAtMost(limit int) bool { return j.priorities.anyAtMost(limit) }

// CopiesByNode returns how many wanted allocs of a group each node has. The caller must not change the map.
func (j *Job) CopiesByNode(group string) map[string]int { return j.copies[group] }
