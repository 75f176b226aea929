package store

import (
	"fmt"
	"maps"
	"slices"
	"time"

	"google.golang.org/protobuf/proto"

	"muster/pb"
)

// Change is a diff of one job. It commits whole, and only if the job's record
// is as it was when the change was begun and every alloc it names still exists.
//
// Its methods read the State that it came from, so they belong in the same
// Mirror.View. The finished Change is plain data and outlives the view.
type Change struct {
	// KeptToNamespace says that a refusal must name nothing of other namespaces.
	KeptToNamespace bool

	Key JobKey

	// Each of these four is left alone if it is nil.
	Record     *pb.JobRecord
	Version    *pb.Version
	Deployment *pb.Deployment
	Schedule   *pb.ScheduleRecord

	Place        []Placement
	Stop         []Stop
	Preempt      []Preemption
	Move         []Move
	Unknown      []Unknown
	Reconnect    []Reconnect
	GrantRestart []RestartGrant
	Slots        []SlotChange
	Homes        []HomeChange
	Collect      []string // ids of ended allocs to delete
	Prune        []uint32 // versions to delete
	Runs         []RunChange
	Notices      []*pb.Notice
	Events       []*pb.Event
	// Purge deletes the job, in place of all of the above but Homes.
	Purge bool

	state *State
	job   *Job // nil if there is none yet
	now   time.Time
	by    string

	// These are the job as the change found it.
	revision         int64
	scheduleRevision int64
	storedEvents     []Event

	audits           []auditEntry
	health           *pb.HealthRecord // left alone if it is nil
	guardSchedule    bool             // the schedule must be unchanged, though it is not written
	nodeGuards       []guard          // on the nodes of the homes that are written
	receiptRun       string           // the id of the run that the receipt names
	abandoned        []abandonment
	releasedRemnants []string // by id
	claimLocks       []string // by which changes take turns that claim what only one job may have
	sizes            recordSizes

	// These are for a purge.
	purgeHomes  bool
	newRemnants []*Remnant
	allocsAsOf  int64 // the revision since which no alloc may have changed, or zero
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
		c.revision = c.job.revision
		c.scheduleRevision = c.job.scheduleRevision
		c.storedEvents = c.job.Events
	}
	return c
}

// State returns the state that the change was begun in.
func (c *Change) State() *State { return c.state }

// Log adds an event to the job's history. It tells of what the cluster does or sees, and has no author.
func (c *Change) Log(kind pb.Event_Kind, format string, args ...any) {
	c.Events = append(c.Events, &pb.Event{Time: pb.Time(c.now), Kind: kind, Message: fmt.Sprintf(format, args...)})
}

// logAct tells of what the change is for: in the audit if a person asks for it, and else in the job's history.
func (c *Change) logAct(kind pb.Event_Kind, format string, args ...any) {
	c.audit(Act{Class: AuditChanges, Kind: kind, Message: fmt.Sprintf(format, args...)})
}

// audit is logAct for an act of any class, or with a detail. It fills in the attribution.
func (c *Change) audit(act Act) {
	if c.by == "" {
		c.Log(act.Kind, "%s", act.Message)
		return
	}
	act.Attribution = Attribution{Time: c.now, By: c.by}
	c.audits = append(c.audits, c.state.newAuditEntry(act))
}

// Grows reports whether the change makes allocs or runs, or room for them. A full store refuses that.
func (c *Change) Grows() bool { return c.addsAllocs() || c.addsRuns() }

func (c *Change) addsAllocs() bool { return len(c.Place)+len(c.Preempt) > 0 }

func (c *Change) addsRuns() bool { return slices.ContainsFunc(c.Runs, RunChange.isNew) }

// editRecord returns the job's record for editing, and so has the change write it.
// That alone makes any plan stale that was built without this change.
func (c *Change) editRecord() *pb.JobRecord {
	if c.Record == nil {
		c.Record = proto.CloneOf(c.job.Record)
	}
	return c.Record
}

// record returns the job's record as this change will leave it, or nil if there is none. It must not be edited.
func (c *Change) record() *pb.JobRecord {
	if c.Record != nil || c.job == nil {
		return c.Record
	}
	return c.job.Record
}

// spec returns the job's current spec as this change will leave it.
func (c *Change) spec() *pb.JobSpec {
	if c.Version != nil {
		return c.Version.Spec
	}
	return c.job.Spec()
}

// Preview returns a copy of the job as it would be after the change's record,
// version and runs were written.
func (c *Change) Preview() *Job {
	j := newJob(c.Key)
	if c.job != nil {
		*j = *c.job
	}
	j.Record = c.record()
	if c.Version != nil {
		versions := map[uint32]*pb.Version{c.Version.Version: c.Version}
		maps.Copy(versions, j.Versions)
		j.Versions = versions
	}
	for _, run := range c.Runs {
		if run.Record.Live() {
			j.liveRuns = append(slices.Clip(j.liveRuns), &Run{Run: run.Record, Job: j})
		}
	}
	return j
}

// txnOf returns the one transaction that commits changes to different jobs.
func txnOf(changes []*Change) *txn {
	var t txn
	for _, c := range changes {
		c.addTo(&t)
	}
	return &t
}

func (c *Change) addTo(t *txn) {
	job := c.Key
	t.require(job.key(jobKind), c.revision)
	t.guards = append(t.guards, c.nodeGuards...)
	for _, e := range c.audits {
		t.putAudit(JobSubject(job), e)
	}
	if c.Purge {
		c.addPurgeTo(t)
		return
	}

	if c.Version != nil {
		t.creates(versionKind, c.by)
		t.put(job.version(c.Version.Version), c.Version)
	}
	if c.Record != nil {
		t.put(job.key(jobKind), c.Record)
	}
	if c.Deployment != nil {
		t.put(job.key(deploymentKind), c.Deployment)
	}
	c.lockChain(t)
	for _, key := range c.claimLocks {
		t.lock(key)
	}
	c.addIntentsTo(t)
	c.addRunsTo(t)
	for _, notice := range c.Notices {
		t.put(job.item(noticeKind, notice.Body.Id), notice)
	}
	if c.health != nil {
		t.putHealth(job.key(jobHealthKind), c.health)
	}
	c.addHomesTo(t)
	for _, id := range c.releasedRemnants {
		t.delete(job.item(remnantKind, id))
	}

	if c.addsAllocs() {
		t.creates(placedKind, c.by)
	}
	for _, p := range c.Place {
		t.put(job.item(placedKind, p.Alloc), p.Placed)
	}
	for _, slot := range c.Slots {
		t.putOrDelete(job.slot(slot.Slot), slot.Record)
	}
	for _, id := range c.Collect {
		t.deletePrefix(job.allocPrefix(id))
	}
	for _, n := range c.Prune {
		t.delete(job.version(n))
	}
	t.log(jobHistory(job), c.storedEvents, c.now, c.Events...)
}
