package store

import (
	"cmp"
	"iter"
	"maps"
	"slices"
	"strings"

	"muster/pb"
)

// Run is one launch of a batch job. Its fields never change: each write of its record makes a new Run.
type Run struct {
	*pb.Run
	Job *Job
	// Revision is when the record was last written, which for an ended run is its end.
	Revision int64
}

// exists holds also if the record has been written again since. State.Run returns the newest.
func (r *Run) exists() bool { return r.Job.runsByID[r.Id] != nil }

// Deleted reports whether the run or its job has left the state, as either may while a reader pauses.
func (r *Run) Deleted() bool { return !r.exists() || !r.Job.exists() }

// CancelCause returns why a live run is to end, or "" if it is not.
func (r *Run) CancelCause() string {
	if schedule := r.Job.Schedule; r.Cause == "" && r.Number <= schedule.GetCancelThrough() {
		return schedule.CancelCause
	}
	return r.Cause
}

// Slots yields those of the run's slots that have an alloc or a record, in no order.
func (r *Run) Slots() iter.Seq[SlotID] { return maps.Keys(r.Job.runSlots[r.Id]) }

// HasSlots reports whether anything is kept of the run but its record.
func (r *Run) HasSlots() bool { return len(r.Job.runSlots[r.Id]) > 0 }

// Allocs returns a snapshot of the run's allocs, in no order. Of a large run it
// also has others of the job, so the caller checks the run of each.
func (r *Run) Allocs() iter.Seq[*Alloc] {
	if len(r.Job.runSlots[r.Id]) > 4*ScanBatch {
		return r.Job.Allocs()
	}
	var allocs []*Alloc
	for id := range r.Slots() {
		allocs = append(allocs, r.Job.Slots[id].Allocs...)
	}
	return slices.Values(allocs)
}

// Run returns the run with that id, or nil.
func (s *State) Run(id string) *Run { return s.runs[id] }

// RunsFrom returns a snapshot, in order of id, of the runs whose id is not before first.
func (s *State) RunsFrom(first string) iter.Seq[*Run] {
	return s.runsByID.from(&Run{Run: &pb.Run{Id: first}})
}

func compareRunIDs(a, b *Run) int { return strings.Compare(a.Id, b.Id) }

// runName is the last segment of a run's key. A due time of the schedule has
// one name, and so can have only one record.
func runName(r *pb.Run) string {
	due := r.Due.AsTime().Format("2006-01-02T15:04:05.000Z")
	if r.Trigger == pb.Run_schedule {
		return due
	}
	return due + "+" + padded(r.Number)
}

// runIndex holds one job's runs. Its maps are nil for a job that has had none.
type runIndex struct {
	liveRuns      []*Run // by number
	endedRuns     []*Run // by number
	runsByID      map[string]*Run
	runsByName    map[string]*Run
	runsByRequest map[string]*Run
	runSlots      map[string]Set[SlotID] // by run id
}

// LiveRuns returns the runs that have not ended, oldest first. The caller must not change the slice.
func (x *runIndex) LiveRuns() []*Run { return x.liveRuns }

// EndedRuns returns the runs that have ended, oldest first. The caller must not change the slice.
func (x *runIndex) EndedRuns() []*Run { return x.endedRuns }

// EndedWithSlots returns an upper bound on the ended runs of which more is kept than their record.
func (x *runIndex) EndedWithSlots() int {
	if len(x.runSlots) > len(x.endedRuns) {
		return len(x.endedRuns) // which spares a look at a long backlog
	}
	n := 0
	for id := range x.runSlots {
		if r := x.runsByID[id]; r != nil && !r.Live() {
			n++
		}
	}
	return n
}

// RunNumber returns the number of the run with that id, or zero.
func (x *runIndex) RunNumber(id string) uint32 {
	if r := x.runsByID[id]; r != nil {
		return r.Number
	}
	return 0
}

// NewestRuns yields all of the runs, newest first.
func (x *runIndex) NewestRuns() iter.Seq[*Run] { return newestFirst(x.liveRuns, x.endedRuns) }

// RunsBefore is NewestRuns for those with a lower number than the one given.
func (x *runIndex) RunsBefore(number uint32) iter.Seq[*Run] {
	return newestFirst(x.liveRuns[:searchRuns(x.liveRuns, number)], x.endedRuns[:searchRuns(x.endedRuns, number)])
}

// newestFirst merges two lists that are in order of number, from their ends.
func newestFirst(first, second []*Run) iter.Seq[*Run] {
	return func(yield func(*Run) bool) {
		a, b := first, second
		for len(a)+len(b) > 0 {
			// The newest run is to be at the end of a.
			if len(a) == 0 {
				a, b = b, a
			} else if len(b) > 0 && b[len(b)-1].Number > a[len(a)-1].Number {
				a, b = b, a
			}
			if !yield(a[len(a)-1]) {
				return
			}
			a = a[:len(a)-1]
		}
	}
}

// searchRuns returns where a number is, or would be, in a list that is in order of number.
func searchRuns(runs []*Run, number uint32) int {
	i, _ := slices.BinarySearchFunc(runs, number, func(r *Run, number uint32) int { return cmp.Compare(r.Number, number) })
	return i
}

func (s *State) setRun(key *keyParts, record *pb.Run, revision int64, d *Delta) {
	j, name := s.jobEntry(key.job), key.id
	old := j.runsByName[name]
	if old != nil {
		s.countRun(name, old, -1)
	}
	if record != nil {
		s.countRun(name, &Run{Run: record, Job: j, Revision: revision}, +1)
		j.runChanged(record.Id, d)
	}
	if old != nil && old.Id != record.GetId() {
		j.runChanged(old.Id, d)
	}
	s.jobChanged(j, d)
}

// runChanged marks a run's record as changed, and ranks its allocs again.
func (j *Job) runChanged(id string, d *Delta) {
	d.markSlot(j.Key, SlotID{Run: id})
	for slot := range j.runSlots[id] {
		j.classifySlot(j.Slots[slot])
	}
}

// countRun enters a run in the indexes and sums (sign = +1) or takes it out (sign = -1).
func (s *State) countRun(name string, r *Run, sign int) {
	j := r.Job
	list := &j.endedRuns
	if r.Live() {
		list = &j.liveRuns
		s.liveRuns += sign
		addCount(j.liveVersions, r.Version, sign)
	}

	var entry *Run // nil deletes
	i := searchRuns(*list, r.Number)
	if sign > 0 {
		entry = r
		*list = slices.Insert(*list, i, r)
	} else {
		*list = slices.Delete(*list, i, i+1)
	}

	setOrDelete(s.runs, r.Id, entry)
	s.runsByID.set(r, sign > 0)
	j.runsByID = withEntry(j.runsByID, r.Id, entry)
	j.runsByName = withEntry(j.runsByName, name, entry)
	if r.Request != "" {
		j.runsByRequest = withEntry(j.runsByRequest, r.Request, entry)
	}
}
