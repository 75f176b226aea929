package reconciler

import (
	"fmt"
	"hash/fnv"
	"time"

	"muster/internal/base/textfmt"
	"muster/internal/job/schedule"
	"muster/pb"
	"muster/store"
)

// This file launches the runs of a job's periodic block.
//
// The schedule's record holds the time that it is settled up to: every due time
// until then has its record, or was never owed. A due time is settled by
// launching its run, or by recording that it was missed or lost. That works the
// same whether the leader has been there all along, or has just been elected.

// maxCatchUp bounds the runs that start at once for due times that are within
// the late_limit, and again for those that are beyond it.
const maxCatchUp = 100

// launchesSuspended reports whether the job's periodic and after blocks are to launch nothing.
func (ix *jobIndex) launchesSuspended() bool { return ix.job.Stopped() || ix.job.Record.Paused }

// scheduleActive reports whether the job has a schedule that launches runs.
func (ix *jobIndex) scheduleActive() bool { return ix.periodic != nil && !ix.launchesSuspended() }

// scheduleOffset returns how long after their due times a job's runs start, under
// its jitter setting. It is the same for every due time and for every leader.
func scheduleOffset(job *store.Job) time.Duration {
	jitter := job.Spec().Periodic.GetJitter().AsDuration()
	if jitter < time.Millisecond {
		return 0
	}
	h := fnv.New64a()
	h.Write([]byte(job.Record.Id))
	return time.Duration(h.Sum64()%uint64(jitter/time.Millisecond)) * time.Millisecond
}

// launchScheduled settles the due times up to now, or has the job woken for the next.
func (p *pass) launchScheduled() {
	if !p.scheduleActive() {
		return
	}
	settled, next := p.nextUnspent(pb.AsTime(p.job.Schedule.GetSettled()))
	if next.IsZero() {
		return
	}

	if restored := pb.AsTime(p.state.Cluster.GetRestoredAt()); !next.After(restored) {
		span := p.periodic.Between(settled, restored, 0)
		p.recordUnlaunched(span, &pb.Run{State: pb.Run_lost, Sealed: true}, "before the cluster was restored, and may have run")
		p.change.MarkSpent(settled, span.LastOlder)
		return
	}

	// After a restore, the nodes must first tell of live runs that the state does not know.
	mayOverlap := p.job.Spec().Periodic.Overlap == pb.Periodic_allow
	if graceEnd := p.restoreGraceEnd(); !mayOverlap && graceEnd.After(p.now) {
		p.wakeAt(graceEnd)
		return
	}

	// A run is launched a moment early, to be ready on time. One that may be in
	// the way of a live run must wait for its due time, to see whether it is.
	lead := pb.LaunchLead
	hasLiveRun := len(p.job.LiveRuns()) > 0 || p.state.OrphanedRun(p.job.Key)
	if hasLiveRun && !mayOverlap {
		lead = 0
	}

	offset := scheduleOffset(p.job)
	start := next.Add(offset)
	switch {
	case start.After(p.now.Add(lead)):
		p.wakeAt(start.Add(-lead))
	case start.After(p.now):
		p.change.Launch(&pb.Run{Trigger: pb.Run_schedule, Due: pb.Time(next), NotBefore: pb.Time(start)})
		p.change.MarkSpent(settled, next)
	default:
		p.catchUp(settled, next, p.now.Add(-offset))
	}
}

// catchUp settles the due times after settled and up to until, of which next is the first.
// Those within the late_limit get their runs, and catch_up says which of the older ones do.
func (p *pass) catchUp(settled, next, until time.Time) {
	spec := p.job.Spec().Periodic
	lateLimit := spec.LateLimit.AsDuration()
	tooLate := until.Add(-lateLimit - time.Nanosecond) // This is the last instant that is beyond the limit.
	keep := catchUpLimit(spec.CatchUp)

	// After the clock has been set back, later due times may have had their runs. That leaves
	// nothing to catch up.
	if spent := p.firstSpentAfter(next); !spent.IsZero() && !spent.After(until) {
		until = spent.Add(-time.Millisecond)
		tooLate = earliest(tooLate, until)
		keep = 0
	}

	beyondLimit := p.periodic.Between(settled, tooLate, keep)
	why := fmt.Sprintf("more than the late_limit of %s ago, and catch_up is %s", textfmt.Duration(lateLimit), spec.CatchUp)
	settled = p.settleSpan(settled, beyondLimit, why)

	withinLimit := p.periodic.Between(latest(settled, tooLate), until, maxCatchUp)
	why = fmt.Sprintf("while no leader could act, and at most %d are caught up", maxCatchUp)
	p.settleSpan(settled, withinLimit, why)
}

// catchUpLimit returns how many of the due times that are beyond the late_limit get their runs.
func catchUpLimit(policy pb.Periodic_CatchUp) int {
	switch policy {
	case pb.Periodic_latest:
		return 1
	case pb.Periodic_all:
		return maxCatchUp
	default:
		return 0
	}
}

// settleSpan launches the newest due times of a span, and records the older ones as
// missed for the given reason. It returns how far the schedule is settled then.
func (p *pass) settleSpan(settled time.Time, span schedule.Span, whyMissed string) time.Time {
	if span.Older > 0 {
		p.recordUnlaunched(span, &pb.Run{State: pb.Run_missed}, whyMissed)
		p.change.MarkSettled(span.LastOlder)
		settled = span.LastOlder
	}

	for _, due := range span.Newest {
		run := &pb.Run{Trigger: pb.Run_schedule, Due: pb.Time(due)}
		if p.now.Sub(due) > time.Second {
			run.Launched = pb.Time(p.now)
		}
		p.change.Launch(run)
		p.change.MarkSpent(settled, due)
		settled = due
	}
	return settled
}

// recordUnlaunched completes and writes the one record that stands for a span's older due times.
// run has its state already.
func (p *pass) recordUnlaunched(span schedule.Span, run *pb.Run, why string) {
	run.Trigger = pb.Run_schedule
	run.Cause = describeOlder(span) + " passed " + why
	run.Due = pb.Time(span.FirstOlder)
	run.LastDue = pb.Time(span.LastOlder)
	run.DueTimes = uint32(span.Older)
	p.change.Launch(run)
}

// describeOlder says how many older due times a span has.
func describeOlder(span schedule.Span) string {
	if span.OlderCapped {
		return "at least " + textfmt.Count(span.Older, "due time")
	}
	return textfmt.Count(span.Older, "due time")
}
