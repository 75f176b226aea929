package reconciler

import (
	"slices"
	"time"

	"muster/pb"
	"muster/store"
)

// This file bounds what is kept of the runs that have ended.

const (
	// keepAllocsOfRuns is how many ended runs keep their allocs, and so their whole logs.
	keepAllocsOfRuns = 10
	// followGrace is how long nothing of an ended run is deleted, so that those who
	// follow it see its end.
	followGrace = 5 * time.Second
)

// pruneRuns deletes the allocs of older runs, and also the records of those beyond keep_runs.
func (p *pass) pruneRuns() {
	ended := p.job.EndedRuns()
	keepRuns := p.state.KeepRuns()
	if len(ended) <= keepRuns && p.job.EndedWithSlots() <= keepAllocsOfRuns {
		return
	}

	withAllocs := 0
	for i, run := range slices.Backward(ended) {
		if run.HasSlots() {
			withAllocs++
		}
		dropRecord := len(ended)-i > keepRuns
		dropAllocs := run.HasSlots() && withAllocs > keepAllocsOfRuns
		if dropRecord || dropAllocs {
			p.pruneRun(run, dropRecord)
		}
	}
}

// pruneRun deletes an ended run's allocs, and if dropRecord is set the run itself.
func (p *pass) pruneRun(run *store.Run, dropRecord bool) {
	if p.full() || p.endedRuns.Has(run.Id) {
		return
	}

	// A run that seems to have ended in the future was ended by a clock that was
	// ahead, and gets no grace.
	graceEnd := pb.AsTime(run.Ended).Add(followGrace)
	if graceEnd.After(p.now) && graceEnd.Sub(p.now) <= followGrace {
		p.wakeAt(graceEnd)
		return
	}

	if !dropRecord {
		p.collectRun(run, keepAwaited)
		return
	}
	collected := p.collectRun(run, dropAwaited)
	if collected {
		p.change.DropRun(run)
	}
}

// awaitedPolicy says what to do about a run that has an alloc whose result may yet come in,
// as a lost one's may.
type awaitedPolicy int

const (
	keepAwaited awaitedPolicy = iota
	dropAwaited
)

// collectRun deletes a run's allocs and slot records, as many as fit in the pass, and reports
// whether that was all of them.
func (p *pass) collectRun(run *store.Run, policy awaitedPolicy) bool {
	var ids []store.SlotID
	all := true
	for id := range run.Slots() {
		if p.pendingUpdates.has(id) {
			return false // One change cannot both write an alloc and delete it.
		}
		if policy == keepAwaited && firstAssigned(p.job.Slots[id]) != nil {
			return false
		}
		if len(ids) == keysPerJob {
			all = false
			break
		}
		ids = append(ids, id)
	}

	slices.SortFunc(ids, store.SlotID.Compare)
	for _, id := range ids {
		if p.full() {
			return false
		}
		slot := p.job.Slots[id]
		for _, a := range slot.Allocs {
			p.change.Collect = append(p.change.Collect, a.ID)
		}
		if slot.Record != nil {
			p.change.Slots = append(p.change.Slots, store.SlotChange{Slot: id})
		}
	}
	return all
}
