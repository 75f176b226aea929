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
	// maxStartWait is the longest that any run waits before it is reported.
	maxStartWait = time.Hour
	// minScheduledWait is the shortest for a scheduled run, so that an election does not get a
	// frequent schedule reported.
	minScheduledWait = 5 * time.Second
	// minUnscheduledWait is the shortest for any other run, which may have been launched
	// just before a due time.
	minUnscheduledWait = time.Minute
)

// reportOverdue reports, once each and in order, the runs that should have started by now.
func (p *pass) reportOverdue() {
	reasons := map[*placement.Request]string{}
	reportedAny := false
	for _, run := range p.runsToCheckForOverdue() {
		// A run that a wrong clock has launched is not due yet, and must not hold up the
		// reports of the others.
		if !tooFarAhead(run.Due.AsTime(), p.now, pb.LaunchLead) {
			deadline, deadlineText := p.startDeadline(run)
			if deadline.After(p.now) {
				p.wakeAt(deadline)
				return
			}

			if p.waitsToStart(run) {
				if p.full() || !p.change.HasRoomForNotices() {
					return // The commit, or the delivery of a notice, brings another pass.
				}
				p.change.ReportOverdue(run, fmt.Sprintf("it has not started %s: %s", deadlineText, p.whyNotStarted(run, reasons)))
				reportedAny = true
			}
		}

		// The index does not move past a report, as its commit may fail. The
		// schedule's record does that.
		if !reportedAny {
			p.overdueCheckedThrough = run.Number
		}
	}
}

// runsToCheckForOverdue returns the live runs that have been neither reported nor
// found to need no report.
func (p *pass) runsToCheckForOverdue() []*store.Run {
	live := p.job.LiveRuns()
	checkedThrough := max(p.overdueCheckedThrough, p.job.Schedule.GetOverdueThrough())
	byNumber := func(run *store.Run, number uint32) int { return cmp.Compare(run.Number, number) }
	first, _ := slices.BinarySearchFunc(live, checkedThrough+1, byNumber)
	return live[first:]
}

// startDeadline returns when a run is overdue, and that in words.
func (p *pass) startDeadline(run *store.Run) (time.Time, string) {
	waitingSince := cmp.Or(run.Launched, run.Due).AsTime()
	if p.scheduleActive() {
		offset := scheduleOffset(p.job)
		minWait := minUnscheduledWait
		if run.Trigger == pb.Run_schedule {
			waitingSince = latest(waitingSince, run.Due.AsTime().Add(offset))
			minWait = minScheduledWait
		}

		nextDue := p.periodic.Next(waitingSince.Add(-offset))
		deadline := nextDue.Add(offset)
		// With overlap = "replace" the next run cancels this one at that very time, so
		// the report cannot wait.
		if p.job.Spec().Periodic.Overlap != pb.Periodic_replace {
			deadline = latest(deadline, waitingSince.Add(minWait))
		}
		if !nextDue.IsZero() && deadline.Sub(waitingSince) < maxStartWait {
			return deadline, "by the next due time"
		}
	}
	return waitingSince.Add(maxStartWait), "within " + textfmt.Duration(maxStartWait)
}

// waitsToStart reports whether a live run has not started, and is still meant to.
func (p *pass) waitsToStart(run *store.Run) bool {
	return run.CancelCause() == "" && !p.endedRuns.Has(run.Id) && !hasStarted(run)
}

func hasStarted(run *store.Run) bool {
	started := func(a *store.Alloc) bool { return a.Status.GetStarted() != nil }
	for id := range run.Slots() {
		slot := run.Job.Slots[id]
		if slot.Record.GetOutcome() == pb.Run_succeeded || slices.ContainsFunc(slot.Allocs, started) {
			return true
		}
	}
	return false
}

// whyNotStarted says what a run waits for. reasons caches why requests fit nowhere, as each of
// those costs a look at every node.
func (p *pass) whyNotStarted(run *store.Run, reasons map[*placement.Request]string) string {
	if oldest := p.job.LiveRuns()[0]; p.runsOneAtATime() && oldest.Id != run.Id {
		return fmt.Sprintf("it waits for run %.8s to end", oldest.Id)
	}
	if a := p.firstAttempt(run); a != nil {
		return fmt.Sprintf("%s: %s", describeAlloc(a), cmp.Or(a.Cause(), "its node has not started it"))
	}

	for _, group := range p.job.Versions[run.Version].Spec.Groups {
		if group.Count == 0 {
			continue
		}
		req := p.requestFor(p.versionForRun(run, group.Name), group.Name)
		if reasons[req] == "" {
			reasons[req] = p.ledger.Explain(req, p.state.Nodes()).Reason
		}
		return fmt.Sprintf("%s fits nowhere: %s", p.job.GroupName(group.Name), reasons[req])
	}
	return "it waits behind older runs"
}

// firstAttempt returns the newest alloc of a run's first slot, if its node is to start it or has
// tried to. Otherwise it returns nil.
func (p *pass) firstAttempt(run *store.Run) *store.Alloc {
	slots := slices.SortedFunc(run.Slots(), store.SlotID.Compare)
	if len(slots) == 0 {
		return nil
	}
	a := p.job.Slots[slots[0]].Last()
	if a == nil {
		return nil
	}
	if a.Wanted() || a.Started() {
		return a
	}
	return nil
}
