package health

import (
	"fmt"
	"slices"
	"time"

	"google.golang.org/protobuf/proto"

	"muster/internal/base/textfmt"
	"muster/internal/health/problem"
	"muster/internal/job/schedule"
	"muster/pb"
	"muster/store"
)

const (
	// A run hangs once it has taken hangFactor times as long as any of the job's last few successes, and has also
	// outlasted the job's next due time or maxUsualRun. It always gets minUsualRun.
	hangFactor  = 3
	minUsualRun = 5 * time.Second
	maxUsualRun = time.Hour
	// runsCompared is how many of a job's newest ended runs are looked at.
	runsCompared = 20
	// slotsSampled is how many of a live run's slots are looked at.
	slotsSampled = 32
)

// runProblems looks at a job's oldest live run, and at its newest results. others are the job's problems so far.
func (j Judge) runProblems(job *store.Job, others []*pb.Problem) []*pb.Problem {
	var problems []*pb.Problem
	if live := job.LiveRuns(); len(live) > 0 && live[0].CancelCause() == "" {
		if p := j.liveRunProblem(live[0], others); p != nil {
			problems = append(problems, p)
		}
	}

	// A due time that had no run matters until a later one has had its own.
	for run := range job.NewestRuns() {
		hadNoRun := run.State == pb.Run_missed || run.State == pb.Run_skipped
		if hadNoRun && run.Trigger == pb.Run_manual {
			continue // Whoever asked for it has been told.
		}
		if hadNoRun && !job.Record.Paused {
			problems = append(problems, problem.OfRun(refOf(job), run.Run))
		}
		break
	}

	// A failure matters until a later run has succeeded.
	for _, run := range slices.Backward(job.EndedRuns()) {
		if run.State == pb.Run_failed || run.State == pb.Run_lost {
			return append(problems, problem.OfRun(refOf(job), run.Run))
		}
		if run.State == pb.Run_succeeded {
			break
		}
	}
	return problems
}

func (j Judge) liveRunProblem(run *store.Run, others []*pb.Problem) *pb.Problem {
	job := run.Job
	started := startOf(run)
	if started.IsZero() {
		if run.Number > job.Schedule.GetOverdueThrough() {
			return nil
		}
		overdue := proto.CloneOf(run.Run)
		overdue.Cause = "it has not started"
		if len(others) > 0 && others[0].Cause != "" {
			overdue.Cause += ": " + others[0].Cause
		}
		return problem.OfRun(refOf(job), overdue)
	}

	hangsAt, why := hangLimit(run, started)
	if hangsAt.IsZero() || j.Now.Before(hangsAt) {
		return nil
	}
	p := problem.New(refOf(job), pb.Problem_hung_run, pb.Problem_warning, fmt.Sprintf("run %.8s of %s may hang", run.Id, job.Key.Name))
	p.Cause = why
	p.Since = pb.Time(hangsAt)
	p.Cure = fmt.Sprintf("`muster logs %.8s` shows its output, and `muster cancel %.8[1]s` ends it; max_run_duration would do that", run.Id)
	problem.SetRun(p, run.Id)
	return p
}

// NextChange returns when a job will have another problem if nothing else changes, or the zero time.
func (j Judge) NextChange(job *store.Job) time.Time {
	live := job.LiveRuns()
	if len(live) == 0 {
		return time.Time{}
	}
	started := startOf(live[0])
	if started.IsZero() {
		return time.Time{}
	}
	if hangsAt, _ := hangLimit(live[0], started); hangsAt.After(j.Now) {
		return hangsAt
	}
	return time.Time{}
}

// startOf returns when a live run started, going by some of its slots, or the zero time if none of those has.
func startOf(run *store.Run) time.Time {
	var first time.Time
	sampled := 0
	for id := range run.Slots() {
		slot := run.Job.Slots[id]
		if len(slot.Allocs) == 0 && slot.Record.GetStarts() > 0 {
			return run.Due.AsTime() // Its allocs have been collected.
		}
		for _, a := range slot.Allocs {
			if started := pb.AsTime(a.Status.GetStarted()); !started.IsZero() && (first.IsZero() || started.Before(first)) {
				first = started
			}
		}
		sampled++
		if sampled == slotsSampled {
			break
		}
	}
	return first
}

// hangLimit returns when a run that started at that time counts as hung, and why. The time is zero if there is nothing to go by.
func hangLimit(run *store.Run, started time.Time) (time.Time, string) {
	job := run.Job
	var longest time.Duration
	ended := job.EndedRuns()
	for _, past := range ended[max(0, len(ended)-runsCompared):] {
		if past.State == pb.Run_succeeded && past.Started != nil {
			longest = max(longest, past.Ended.AsTime().Sub(past.Started.AsTime()), time.Millisecond)
		}
	}
	var nextDue time.Time
	if periodic := job.Spec().Periodic; periodic != nil && !job.Record.Paused {
		nextDue = schedule.NewPeriodic(periodic).Next(started)
	}

	switch {
	case longest > 0:
		usual := maxUsualRun
		if !nextDue.IsZero() {
			usual = min(usual, nextDue.Sub(started))
		}
		limit := max(hangFactor*longest, usual, minUsualRun)
		return started.Add(limit), fmt.Sprintf("it has run for over %s, and its last successes took at most %s",
			textfmt.CoarseDuration(limit), textfmt.CoarseDuration(max(longest, time.Second)))
	case !nextDue.IsZero():
		return started.Add(max(nextDue.Sub(started), minUsualRun)), "it has run past the next due time"
	default:
		return time.Time{}, ""
	}
}
