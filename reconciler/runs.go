package reconciler

import (
	"maps"
	"slices"

	"muster/pb"
	"muster/store"
)

// This file places the live runs of a batch job, and ends them.

// maxSlotsPlacedAtLaunch is the size up to which a run is placed in the commit that launches it.
const maxSlotsPlacedAtLaunch = 100

// indexLaunchedRuns adds the small runs that this pass launches to the index as if they were
// on record, so that they are placed in the same commit. It also marks them, so that the next
// refresh reloads them from the store, or drops them if the commit has failed.
func (p *pass) indexLaunchedRuns() {
	spec := p.job.Spec()
	if spec.PerNode() || spec.Slots() > maxSlotsPlacedAtLaunch || p.runsOneAtATime() {
		return
	}

	var launched []string
	for _, run := range p.change.Runs {
		if run.Record.Live() && p.state.Run(run.Record.Id) == nil {
			p.addRun(&store.Run{Run: run.Record, Job: p.job})
			launched = append(launched, run.Record.Id)
		}
	}
	if len(launched) == 0 {
		return
	}

	p.refreshAll(p.now)
	for _, id := range launched {
		p.dirtySlots.Add(store.SlotID{Run: id})
	}
}

// runsOneAtATime reports whether a run may start only once those before it have ended.
func (ix *jobIndex) runsOneAtATime() bool {
	overlap := ix.job.Spec().Periodic.GetOverlap()
	return overlap == pb.Periodic_queue || overlap == pb.Periodic_replace
}

// waitsForEarlierRun reports whether the job's overlap setting holds a run back.
func (ix *jobIndex) waitsForEarlierRun(r *runIndex) bool {
	if !ix.runsOneAtATime() {
		return false
	}
	return r.Number != ix.job.LiveRuns()[0].Number || ix.state.OrphanedRun(ix.job.Key)
}

// fillRuns fills the empty slots of the job's runs, oldest run first.
func (p *pass) fillRuns() {
	for r := range p.unplacedRuns.all {
		if p.full() || p.waitsForEarlierRun(r) {
			return
		}
		for _, g := range r.groups {
			p.fillEmptySlots(g)
		}
		if slices.ContainsFunc(r.groups, (*groupIndex).isBlocked) {
			return // The younger runs wait behind it.
		}
	}
}

// endRuns gives the runs that have nothing left to do their last record.
func (p *pass) endRuns() {
	for _, id := range slices.Sorted(maps.Keys(p.dirtyRuns)) {
		if p.full() {
			return
		}
		// A run that is ending stays dirty until that is committed, as the commit may fail.
		ending := p.endRunIfOver(id)
		if !ending {
			delete(p.dirtyRuns, id)
		}
	}
}

// endRunIfOver ends a run that has all its results, or corrects one that was lost. It reports
// whether the run needs either.
func (p *pass) endRunIfOver(id string) bool {
	run := p.state.Run(id)
	if run == nil || !p.hasAllResults(run) {
		return false
	}

	record := SummarizeRun(run, p.now, func() {})
	if p.mayTakeBack(run, record) {
		p.takeBack(run)
		return true
	}

	// A lost run is corrected only while none of its slots has been collected.
	corrects := record.State != run.State && record.Slots == run.Run.Slots
	if !run.Live() && !corrects {
		return false
	}
	record.Corrected = !run.Live()
	p.change.EndRun(run, record)
	p.endedRuns.Add(id)
	return true
}

// hasAllResults reports whether a live run has nothing left to do, or a lost one may have had a
// result come in late.
func (p *pass) hasAllResults(run *store.Run) bool {
	if !run.Live() {
		return run.State == pb.Run_lost && run.HasSlots()
	}

	r := p.runs[run.Id]
	unfinished := func(g *groupIndex) bool { return g.countWanted() > g.count(slotSucceeded, slotGaveUp) }
	return !p.unopenedRuns.has(r) && !slices.ContainsFunc(r.groups, unfinished)
}

// mayTakeBack reports whether a run was called off before its due time, and can go without leaving
// a record. It cannot if any of its work has begun, or the job's schedule has gone on meanwhile.
func (p *pass) mayTakeBack(run *store.Run, record *pb.Run) bool {
	neverBegan := run.Live() && run.Withdrawn && record.Slots == 0
	return neverBegan && p.launchesSuspended() && run.Due.AsTime().Equal(p.job.Schedule.GetSettled().AsTime())
}

// takeBack deletes a run, and makes its due time one that has not had a run. That may
// take several passes.
func (p *pass) takeBack(run *store.Run) {
	collected := p.collectRun(run, keepAwaited)
	if collected {
		p.change.DropRun(run)
		p.change.UnmarkSpent(run.Due.AsTime())
	}
}
