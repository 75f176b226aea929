package reconciler

import (
	"cmp"
	"fmt"
	"maps"
	"math"
	"slices"
	"time"

	"google.golang.org/protobuf/proto"

	"muster/pb"
	"muster/store"
)

const (
	// keepResults is how many of its slots' results a run's record holds.
	keepResults = 5
	// keepAllocsOf is how many ended runs keep their allocs, and so their whole logs.
	keepAllocsOf = 10
	// foreseenSlots is the size up to which a run is placed as it is launched.
	foreseenSlots = 100
	// followGrace is how long nothing of an ended run is dropped, so that those who follow it see its end.
	followGrace = 5 * time.Second
)

const unfinishedAtRestore = "it was unfinished in the state that was restored, and may have run since"

// doRuns is the pass for a batch job, after its chores.
func (p *pass) doRuns() {
	if p.rewind() {
		return // its commit brings the next pass
	}
	p.reportOverdue()
	p.launchDue()
	p.launchAfter()
	p.foresee()
	p.fillRuns()
	p.tidyRuns()
}

// foresee surveys the small runs that this pass launches as if they were on
// record, so that they are placed in the same commit. The next pass finds out if they are.
func (p *pass) foresee() {
	spec := p.job.Spec()
	if spec.PerNode() || spec.Slots() > foreseenSlots || p.oneAtATime() {
		return
	}
	var launched []string
	for _, run := range p.change.Runs {
		if run.Record.Live() && p.state.Run(run.Record.Id) == nil {
			p.addRun(&store.Run{Run: run.Record, Job: p.job})
			launched = append(launched, run.Record.Id)
		}
	}
	if len(launched) > 0 {
		p.refresh(p.now, math.MaxInt, func(store.SlotID, time.Time) {})
	}
	for _, id := range launched {
		p.stale.Add(store.SlotID{Run: id})
	}
}

func (p *pass) oneAtATime() bool {
	overlap := p.job.Spec().Periodic.GetOverlap()
	return overlap == pb.Periodic_queue || overlap == pb.Periodic_replace
}

func (p *pass) fillRuns() {
	for r := range p.hungry.all {
		if p.full() || p.oneAtATime() && (r.Number != p.job.LiveRuns()[0].Number || p.state.OrphanedRun(p.job.Key)) {
			break
		}
		for _, g := range r.groups {
			p.fill(g)
		}
		if slices.ContainsFunc(r.groups, (*groupSurvey).stuck) {
			break // the younger ones wait behind it
		}
	}
}

// endRuns gives the runs that have nothing left to do their last record.
func (p *pass) endRuns() {
	for _, id := range slices.Sorted(maps.Keys(p.stirred)) {
		if p.full() {
			return
		}
		// A run stays stirred until its end is committed.
		if run := p.state.Run(id); run != nil && p.over(run) {
			record := SumUp(run, p.now)
			// One that was called off before its time is taken back whole, unless the job has gone on meanwhile.
			if due := run.Due.AsTime(); run.Live() && run.Withdrawn && record.Slots == 0 && p.resting() && due.Equal(p.job.Schedule.GetSettled().AsTime()) {
				if p.collect(run, false) {
					p.change.DropRun(run)
					p.change.Unspend(due)
				}
				continue
			}
			if run.Live() || record.State != run.State && record.Slots == run.Run.Slots {
				record.Corrected = !run.Live()
				p.change.EndRun(run, record)
				p.ended.Add(id)
				continue
			}
		}
		delete(p.stirred, id)
	}
}

// over reports whether a run has all its results: a live one at last, or a lost one perhaps anew.
func (p *pass) over(run *store.Run) bool {
	if !run.Live() {
		return run.State == pb.Run_lost && run.HasSlots()
	}
	r := p.runs[run.Id]
	unfinished := func(g *groupSurvey) bool { return g.wanted() > g.count(finished, gaveUp) }
	return !p.dormant.has(r) && !slices.ContainsFunc(r.groups, unfinished)
}

// SumUp returns a run's record as it would be if the run ended now.
func SumUp(run *store.Run, now time.Time) *pb.Run {
	record := proto.CloneOf(run.Run)
	record.Ended, record.Slots, record.SlotsSucceeded, record.Results = pb.Time(now), 0, 0, nil
	type entry struct {
		id     store.SlotID
		result *pb.Result
	}
	severity := map[pb.Run_State]int{pb.Run_failed: -3, pb.Run_lost: -2, pb.Run_cancelled: -1}
	var worst []entry
	for id := range run.Slots() {
		slot := run.Job.Slots[id]
		for _, a := range slot.Allocs {
			if started := a.Status.GetStarted(); started != nil && (record.Started == nil || started.AsTime().Before(record.Started.AsTime())) {
				record.Started = started
			}
		}
		result := resultOf(slot)
		if result == nil {
			continue
		}
		if record.Slots++; result.State == pb.Run_succeeded {
			record.SlotsSucceeded++
		}
		i, _ := slices.BinarySearchFunc(worst, entry{id, result}, func(a, b entry) int {
			return cmp.Or(cmp.Compare(severity[a.result.State], severity[b.result.State]), a.id.Compare(b.id))
		})
		worst = slices.Insert(worst, i, entry{id, result})[:min(len(worst)+1, keepResults)]
	}
	for _, e := range worst {
		e.result.Slot = run.Job.SlotName(e.id)
		record.Results = append(record.Results, e.result)
	}

	spec := run.Job.Versions[run.Version].GetSpec()
	// The slots of a sealed run that have no result may have been done since. They are counted, and have no records.
	attempted, unknown := record.Slots, false
	if all := max(spec.Slots(), run.Run.Slots); run.Sealed && !spec.PerNode() && attempted < all {
		record.Slots, unknown = all, true
	}
	switch cancelled := run.Cancelled(); {
	case run.Live() && cancelled != "" && (record.SlotsSucceeded < spec.Slots() || spec.PerNode()):
		record.State, record.Cause = pb.Run_cancelled, cancelled
	case unknown && record.SlotsSucceeded == attempted:
		record.State, record.Cause = pb.Run_lost, unfinishedAtRestore
	case record.SlotsSucceeded < record.Slots:
		first := record.Results[0]
		if record.State, record.Cause = first.State, first.Cause; record.Slots > 1 {
			record.Cause = fmt.Sprintf("%d of %d did not succeed; %s: %s", record.Slots-record.SlotsSucceeded, record.Slots, first.Slot, first.Cause)
		}
	case record.Slots == 0 && spec.PerNode():
		record.State, record.Cause = pb.Run_failed, "no node that is ready suits the job"
	default:
		record.State, record.Cause = pb.Run_succeeded, ""
	}
	return record
}

// resultOf returns how a slot's work last ended, or nil if it never began.
func resultOf(slot *store.Slot) *pb.Result {
	record, a := slot.Record, completed(slot)
	for i := len(slot.Allocs) - 1; i >= 0 && a == nil && record.GetOutcome() != pb.Run_succeeded; i-- {
		if slot.Allocs[i].Claimed() {
			a = slot.Allocs[i]
		}
	}
	if a == nil && record == nil {
		return nil
	} else if a == nil {
		return &pb.Result{State: record.Outcome, NodeName: record.Node, Attempts: record.Starts, Cause: record.Cause}
	}
	result := &pb.Result{
		State: outcomeOf(a), Alloc: a.ID, NodeName: a.Placed.Node, Attempts: slot.Last().Starts(), Cause: a.Cause(), Output: a.Status.Output,
	}
	for _, t := range a.Status.Tasks {
		if t.State == pb.TaskStatus_failed && t.ExitCode != nil && result.GetExitCode() == 0 {
			result.ExitCode = t.ExitCode
		}
	}
	if result.State == pb.Run_succeeded {
		result.ExitCode = new(int32(0))
	}
	return result
}

// tidyRuns drops the allocs of older runs, and the records of those past the history.
func (p *pass) tidyRuns() {
	ended, launched := p.job.EndedRuns(), 0
	if len(ended) <= p.state.KeepRuns() && p.job.EndedWithSlots() <= keepAllocsOf {
		return
	}
	for i, run := range slices.Backward(ended) {
		if run.HasSlots() {
			launched++
		}
		expired := len(ended)-i > p.state.KeepRuns()
		if p.full() || p.ended.Has(run.Id) || !expired && (launched <= keepAllocsOf || !run.HasSlots()) {
			continue
		}
		if at := pb.AsTime(run.Ended).Add(followGrace); at.After(p.now) && at.Sub(p.now) <= followGrace {
			p.wake = append(p.wake, at)
		} else if p.collect(run, expired) && expired {
			p.change.DropRun(run)
		}
	}
}

// collect deletes a run's allocs and slot records, and reports whether that was
// all of them. A lost run keeps them for as long as its result may yet come in.
func (p *pass) collect(run *store.Run, evenIfAwaited bool) bool {
	var ids []store.SlotID
	all := true
	for id := range run.Slots() {
		awaited := slices.ContainsFunc(p.job.Slots[id].Allocs, (*store.Alloc).Assigned)
		if p.chores.has(id) || awaited && !evenIfAwaited {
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
