package reconciler

import (
	"cmp"
	"fmt"
	"slices"
	"time"

	"muster/internal/base/textfmt"
	"muster/pb"
	"muster/reconciler/internal/placement"
	"muster/store"
)

// This file reports runs that do not start. They go on waiting all the same.

const (
	// startWithin is the longest that any run waits before it is reported.
	startWithin = time.Hour
	// startGrace is the shortest, so that a quick schedule is not reported for an election.
	startGrace = 5 * time.Second
	// unscheduledGrace is that for a run which the schedule did not launch, and which may come just before a due time.
	unscheduledGrace = time.Minute
)

// reportOverdue reports, once each and in order, the runs that should have started by now.
func (p *pass) reportOverdue() {
	live := p.job.LiveRuns()
	through := max(p.startedThrough, p.job.Schedule.GetOverdueThrough())
	first, _ := slices.BinarySearchFunc(live, through+1, func(r *store.Run, number uint32) int { return cmp.Compare(r.Number, number) })
	reasons, reported := map[*placement.Ask]string{}, false
	for _, run := range live[first:] {
		deadline, by := p.startDeadline(run)
		switch {
		case run.Due.AsTime().After(p.now.Add(pb.LaunchLead + clockSlack)): // a clock that was ahead launched it
		case deadline.After(p.now):
			p.wake = append(p.wake, deadline)
			return
		case run.Cancelled() != "" || p.ended.Has(run.Id) || hasStarted(run):
		case p.full() || !p.change.HasRoomForNotices(): // the commit, or a delivery, brings another pass
			return
		default:
			p.change.ReportOverdue(run, fmt.Sprintf("it has not started %s: %s", by, p.whyNotStarted(run, reasons)))
			reported = true
		}
		if !reported { // else it is for the commit to say
			p.startedThrough = run.Number
		}
	}
}

// startDeadline returns when a run is overdue, and that in words.
func (p *pass) startDeadline(run *store.Run) (time.Time, string) {
	launched := cmp.Or(run.Launched, run.Due).AsTime()
	if spec := p.job.Spec().Periodic; p.periodic != nil && !p.resting() {
		offset, grace := jitter(p.job.Record.Id, spec.Jitter.AsDuration()), unscheduledGrace
		if run.Trigger == pb.Run_schedule {
			launched, grace = latest(launched, run.Due.AsTime().Add(offset)), startGrace
		}
		next := p.periodic.Next(launched.Add(-offset))
		deadline := next.Add(offset)
		if spec.Overlap != pb.Periodic_replace { // which cancels the run at that very time
			deadline = latest(deadline, launched.Add(grace))
		}
		if !next.IsZero() && deadline.Sub(launched) < startWithin {
			return deadline, "by the next due time"
		}
	}
	return launched.Add(startWithin), "within " + textfmt.Duration(startWithin)
}

func hasStarted(run *store.Run) bool {
	started := func(a *store.Alloc) bool { return a.Status.GetStarted() != nil }
	for id := range run.Slots() {
		if slot := run.Job.Slots[id]; slot.Record.GetOutcome() == pb.Run_succeeded || slices.ContainsFunc(slot.Allocs, started) {
			return true
		}
	}
	return false
}

// whyNotStarted takes what it can from reasons, as saying why work fits nowhere costs a look at every node.
func (p *pass) whyNotStarted(run *store.Run, reasons map[*placement.Ask]string) string {
	if ahead := p.job.LiveRuns()[0]; p.oneAtATime() && ahead.Id != run.Id {
		return fmt.Sprintf("it waits for run %.8s to end", ahead.Id)
	}
	if slots := slices.SortedFunc(run.Slots(), store.SlotID.Compare); len(slots) > 0 {
		if a := p.job.Slots[slots[0]].Last(); a != nil && (a.Wanted() || a.Started()) {
			return fmt.Sprintf("%s: %s", where(p.job, slots[0], a.Placed.Node), cmp.Or(a.Cause(), "its node has not started it"))
		}
	}
	for _, group := range p.job.Versions[run.Version].Spec.Groups {
		if group.Count == 0 {
			continue
		}
		ask := p.ask(p.runVersion(run, group.Name), group.Name)
		if reasons[ask] == "" {
			reasons[ask] = p.ledger.Explain(ask, p.state.Nodes()).Reason
		}
		return fmt.Sprintf("%s fits nowhere: %s", p.job.GroupName(group.Name), reasons[ask])
	}
	return "it waits behind older runs"
}
