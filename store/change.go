package store

import (
	"fmt"
	"slices"
	"time"

	"google.golang.org/protobuf/proto"

	"muster/pb"
)

// keepJobEvents is how many events a job's history holds.
const keepJobEvents = 100

// Change is a diff of one job. It commits whole, and only if the job's record
// is as it was when the change was begun and every alloc it names still exists.
//
// Its methods read the State that it came from, so they belong in the same
// Mirror.View. The finished Change is plain data and outlives the view.
type Change struct {
	Key JobKey

	Record     *pb.JobRecord // nil leaves the record alone
	Version    *pb.Version
	Deployment *pb.Deployment
	Place      []Placement
	Stop       []Stop
	Preempt    []Preemption
	Move       []Move
	Unknown    []Unknown
	Return     []Return
	Grant      []Grant
	Slots      []SlotChange
	Homes      []HomeChange
	Collect    []string // ids of ended allocs to delete
	Prune      []uint32 // versions to delete
	Schedule   *pb.ScheduleRecord
	Runs       []RunChange
	Notices    []*pb.Notice
	Events     []*pb.Event
	Purge      bool

	state                      *State
	job                        *Job // nil if there is none yet
	revision, scheduleRevision int64
	requireSchedule            bool    // to be unchanged, though it is not written
	others                     []guard // on the records of nodes
	about                      string  // the id of the run for the receipt
	now                        time.Time
	by                         string
	history                    []int64 // ids of the job's events, once there is one to add
	scale                      scale
	abandon                    []abandonment
	released                   []string // ids of remnants to delete

	// These are for a purge.
	purgeHomes bool
	remnants   []*Remnant
	allocsAsOf int64 // the revision since which no alloc may have changed, or zero
}

// Placement makes an alloc. It is the only write that describes one.
type Placement struct {
	Alloc  string
	Placed *pb.Placed
}

// SlotChange writes a slot's record, or deletes it if Record is nil.
type SlotChange struct {
	Slot   SlotID
	Record *pb.SlotRecord
}

// Change begins a change to a job, which need not exist. by names who asks, and
// is empty for the cluster itself.
func (s *State) Change(key JobKey, now time.Time, by string) *Change {
	c := &Change{Key: key, state: s, job: s.Job(key), now: now, by: by}
	if c.job != nil {
		c.revision, c.scheduleRevision = c.job.revision, c.job.scheduleRevision
	}
	return c
}

// State returns the state that the change was begun in.
func (c *Change) State() *State { return c.state }

// Log adds an event to the job's history.
func (c *Change) Log(kind pb.Event_Kind, format string, args ...any) {
	if c.job != nil && c.history == nil {
		c.history = eventIDs(c.job.Events)
	}
	c.Events = append(c.Events, &pb.Event{Time: pb.Time(c.now), Kind: kind, Message: fmt.Sprintf(format, args...), By: c.by})
}

// Size returns about how many keys the change writes.
func (c *Change) Size() int {
	n := len(c.Place) + len(c.Stop) + len(c.Preempt) + len(c.Move) + len(c.Unknown) + len(c.Return) + len(c.Grant) +
		len(c.Homes) + len(c.abandon) + len(c.remnants) + len(c.released) +
		len(c.Slots) + len(c.Collect) + len(c.Prune) + len(c.Runs) + len(c.Notices) + len(c.Events)
	for _, set := range []bool{c.Schedule != nil, c.Record != nil, c.Version != nil, c.Deployment != nil, c.Purge} {
		if set {
			n++
		}
	}
	return n
}

// Grows reports whether the change makes allocs or runs, or room for them. A full store refuses that.
func (c *Change) Grows() bool {
	return len(c.Place)+len(c.Preempt) > 0 || slices.ContainsFunc(c.Runs, func(r RunChange) bool { return r.revision == 0 })
}

// record returns the job's record as this change will write it.
func (c *Change) record() *pb.JobRecord {
	if c.Record == nil {
		c.Record = proto.CloneOf(c.job.Record)
	}
	return c.Record
}

// spec returns the job's current spec as this change will leave it.
func (c *Change) spec() *pb.JobSpec {
	if c.Version != nil {
		return c.Version.Spec
	}
	return c.job.Spec()
}

func (c *Change) addTo(t *txn) {
	key := c.Key
	t.require(key.record(), c.revision)
	t.guards = append(t.guards, c.others...)
	if c.Purge {
		c.addPurgeTo(t)
		return
	}
	if c.by != "" && (c.Version != nil || c.Grows()) {
		t.share = peoplesShare
	} else if c.Grows() {
		t.share = clustersShare
	}
	if c.Version != nil {
		t.put(key.version(c.Version.Version), c.Version)
	}
	if c.Record != nil {
		t.put(key.record(), c.Record)
	}
	if c.Deployment != nil {
		t.put(key.deployment(), c.Deployment)
	}
	c.addIntentsTo(t)
	c.addRunsTo(t)
	c.addHomesTo(t)
	for _, id := range c.released {
		t.delete(key.remnant(id))
	}
	for _, p := range c.Place {
		t.put(key.placed(p.Alloc), p.Placed)
	}
	for _, slot := range c.Slots {
		if slot.Record == nil {
			t.delete(key.slot(slot.Slot))
		} else {
			t.put(key.slot(slot.Slot), slot.Record)
		}
	}
	for _, id := range c.Collect {
		t.deletePrefix(key.alloc(id))
	}
	for _, n := range c.Prune {
		t.delete(key.version(n))
	}
	t.log(key.under(jobEventsFamily), c.history, keepJobEvents, c.now, c.Events)
}

func txnOf(changes []*Change) *txn {
	var t txn
	for _, c := range changes {
		c.addTo(&t)
	}
	return &t
}

// Commit applies changes to different jobs in one transaction.
func (s *Store) Commit(changes ...*Change) error { return s.commit(txnOf(changes)) }

// ChangeJob commits the change that build makes, and builds it again if the
// job changed in between.
func (s *Store) ChangeJob(build func(*State) (*Change, error)) error {
	return s.update(func(state *State, t *txn) error {
		c, err := build(state)
		if err == nil {
			c.addTo(t)
		}
		return err
	})
}

// Preview returns a copy of the job as it would be after the change's record,
// version and runs were written.
func (c *Change) Preview() *Job {
	j := *newJob(c.Key)
	if c.job != nil {
		j = *c.job
	}
	if c.Record != nil {
		j.Record = c.Record
	}
	if c.Version != nil {
		versions := map[uint32]*pb.Version{c.Version.Version: c.Version}
		for n, v := range j.Versions {
			versions[n] = v
		}
		j.Versions = versions
	}
	for _, run := range c.Runs {
		if run.Record.Live() {
			j.live = append(slices.Clip(j.live), &Run{Run: run.Record, Job: &j})
		}
	}
	return &j
}
