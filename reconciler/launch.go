package reconciler

import (
	"cmp"
	"fmt"
	"hash/fnv"
	"slices"
	"time"

	"muster/internal/base/textfmt"
	"muster/internal/job/schedule"
	"muster/pb"
	"muster/store"
)

// maxCatchUp bounds the runs that start at once for due times that are late,
// and again for those that are too late.
const maxCatchUp = 100

func (p *pass) resting() bool { return p.job.Stopped() || p.job.Record.Paused }

// launchDue settles every due time up to now. Whether the leader has been here
// all along or has just come, this is the only way in which one is.
func (p *pass) launchDue() {
	if p.periodic == nil || p.resting() {
		return
	}
	spec := p.job.Spec().Periodic
	settled, next := p.skipSpent(pb.AsTime(p.job.Schedule.GetSettled()))
	offset := jitter(p.job.Record.Id, spec.Jitter.AsDuration())
	until := p.now.Add(-offset)
	// A run that would overlap must wait for its due time, to see if it does.
	lead := pb.LaunchLead
	if spec.Overlap != pb.Periodic_allow && (len(p.job.LiveRuns()) > 0 || p.state.OrphanedRun(p.job.Key)) {
		lead = 0
	}
	restored := pb.AsTime(p.state.Cluster.GetRestoredAt())
	switch known := restored.Add(store.RestoreGrace); {
	case next.IsZero():
		return
	case !next.After(restored):
		span := p.periodic.Between(settled, restored, 0)
		p.giveUp(span, &pb.Run{State: pb.Run_lost, Sealed: true}, "before the cluster was restored, and may have run")
		p.change.Spend(settled, span.Last)
		return
	case spec.Overlap != pb.Periodic_allow && known.After(p.now):
		p.wake = append(p.wake, known) // by when the nodes have told of runs that the state does not know
		return
	case next.After(until.Add(lead)):
		p.wake = append(p.wake, next.Add(offset-lead))
		return
	case next.After(until):
		p.change.Launch(&pb.Run{Trigger: pb.Run_schedule, Due: pb.Time(next), NotBefore: pb.Time(next.Add(offset))})
		p.change.Spend(settled, next)
		return
	}

	tooLate := until.Add(-spec.LateLimit.AsDuration() - time.Nanosecond)
	keep := map[pb.Periodic_CatchUp]int{pb.Periodic_latest: 1, pb.Periodic_all: maxCatchUp}[spec.CatchUp]
	// After the clock has been set back, later due times may have had their runs, which leaves nothing to catch up.
	if spent := p.spentAfter(next); !spent.IsZero() && !spent.After(until) {
		until, keep = spent.Add(-time.Millisecond), 0
		if tooLate.After(until) {
			tooLate = until
		}
	}
	settled = p.settle(settled, p.periodic.Between(settled, tooLate, keep),
		fmt.Sprintf("more than the late_limit of %s ago, and catch_up is %s", textfmt.Duration(spec.LateLimit.AsDuration()), spec.CatchUp))
	p.settle(settled, p.periodic.Between(latest(settled, tooLate), until, maxCatchUp),
		fmt.Sprintf("while no leader could act, and at most %d are caught up", maxCatchUp))
}

// settle takes the schedule through a span of due times, and returns how far it is settled then.
func (p *pass) settle(settled time.Time, span schedule.Span, why string) time.Time {
	if span.Older > 0 {
		p.giveUp(span, &pb.Run{State: pb.Run_missed}, why)
		p.change.Settle(span.Last)
		settled = span.Last
	}
	for _, due := range span.Newest {
		run := &pb.Run{Trigger: pb.Run_schedule, Due: pb.Time(due)}
		if p.now.Sub(due) > time.Second {
			run.Launched = pb.Time(p.now)
		}
		p.change.Launch(run)
		p.change.Spend(settled, due)
		settled = due
	}
	return settled
}

// giveUp completes the one record that stands for a span's older due times.
func (p *pass) giveUp(span schedule.Span, run *pb.Run, why string) {
	run.Trigger, run.Cause = pb.Run_schedule, countOlder(span)+" passed "+why
	run.Due, run.LastDue, run.DueTimes = pb.Time(span.First), pb.Time(span.Last), uint32(span.Older)
	p.change.Launch(run)
}

func countOlder(span schedule.Span) string {
	if span.AtLeast {
		return "at least " + textfmt.Count(span.Older, "due time")
	}
	return textfmt.Count(span.Older, "due time")
}

// jitter returns the job's own offset, the same for every due time and every leader.
func jitter(jobID string, most time.Duration) time.Duration {
	if most < time.Millisecond {
		return 0
	}
	h := fnv.New64a()
	h.Write([]byte(jobID))
	return time.Duration(h.Sum64()%uint64(most/time.Millisecond)) * time.Millisecond
}

// launchAfter answers the runs of the jobs that this one comes after. With one
// such job, each of its runs is answered. With several, the last of each must do.
func (p *pass) launchAfter() {
	after := p.job.Spec().After
	if after == nil || p.resting() {
		return
	}
	launches := 0
	for _, name := range after.Jobs {
		news := p.unanswered(name, after.On)
		if len(after.Jobs) > 1 {
			news = news[max(0, len(news)-1):]
		}
		if launches = len(slices.DeleteFunc(news, func(r *store.Run) bool { return !after.On.Covers(r.Outcome()) })); launches == 0 {
			return
		}
	}
	for range launches {
		p.change.Launch(&pb.Run{Trigger: pb.Run_after, Due: pb.Time(p.now)})
	}
	p.change.Answer(p.state.Revision)
}

// unanswered returns a job's runs that have ended since this one last launched, in that order.
func (p *pass) unanswered(name string, on pb.Outcome) (runs []*store.Run) {
	earlier := p.state.Job(store.JobKey{Namespace: p.job.Key.Namespace, Name: name})
	if earlier == nil {
		return nil
	}
	for _, r := range earlier.EndedRuns() {
		ran := r.State != pb.Run_skipped && r.State != pb.Run_missed && !r.Sealed // whose followers may have run too
		// A corrected run was answered as lost, unless only success would do.
		if ran && r.Revision > p.job.Schedule.GetAfterRevision() && (!r.Corrected || on == pb.Outcome_success) {
			runs = append(runs, r)
		}
	}
	slices.SortStableFunc(runs, func(a, b *store.Run) int { return cmp.Compare(a.Revision, b.Revision) })
	return runs
}
