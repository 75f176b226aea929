package problem

import (
	"cmp"
	"fmt"
	"slices"

	"muster/pb"
)

// IsOfResult reports whether a problem is what has become of a run or a rollout. Those have events and webhooks of their own.
func IsOfResult(p *pb.Problem) bool {
	switch p.Kind {
	case pb.Problem_failed_rollout, pb.Problem_failed_canary, pb.Problem_rolling_back,
		pb.Problem_failed_run, pb.Problem_skipped_run, pb.Problem_overdue_run:
		return true
	default:
		return false
	}
}

// OfDeployment returns the problem of a rollout, or nil.
func OfDeployment(job Job, d *pb.Deployment) *pb.Problem {
	version := fmt.Sprintf("version %d of %s", d.GetVersion(), job.GetName())
	switch {
	case d.GetState() == pb.Deployment_failed:
		p := New(job, pb.Problem_failed_rollout, pb.Problem_warning, "the rollout of "+version+" failed")
		if slices.ContainsFunc(d.Groups, hasUnpromotedCanaries) {
			p.Kind = pb.Problem_failed_canary
			p.Summary = "a canary of " + version + " failed"
		}
		p.Cause = d.Cause
		p.Cure = "run a version that mends it, or try again with " + Command("restart", job)
		if d.Version > 0 {
			p.Cure += "; " + Command("history", job) + " lists the versions to revert to"
		}
		SetAlloc(p, d.FailedAlloc)
		return p

	case d.Active() && d.Rollback != nil:
		summary := fmt.Sprintf("%s is rolling back, as version %d failed", job.GetName(), d.Rollback.Version)
		p := New(job, pb.Problem_rolling_back, pb.Problem_warning, summary)
		p.Cause = d.Rollback.Cause
		p.Cure = "run a version that mends it"
		SetAlloc(p, d.Rollback.FailedAlloc)
		return p

	case d.GetState() == pb.Deployment_awaiting_promotion:
		p := New(job, pb.Problem_awaiting_promotion, pb.Problem_warning, version+" awaits promotion")
		p.Cause = "its canaries are healthy"
		p.Cure = Command("promote", job) + " replaces the other allocs"
		return p

	default:
		return nil
	}
}

func hasUnpromotedCanaries(g *pb.GroupProgress) bool {
	return g.Canaries > 0 && g.Proof != pb.GroupProgress_proven
}

// OfRun returns the problem of a run that has ended, or nil. Of a live run it returns that of being overdue, for the run's cause.
func OfRun(job Job, run *pb.Run) *pb.Problem {
	p := New(job, pb.Problem_failed_run, pb.Problem_critical, fmt.Sprintf("run %.8s of %s ", run.Id, job.GetName()))
	p.Cause = run.Cause
	p.Since = cmp.Or(run.Ended, run.Due)
	SetRun(p, run.Id)
	runAgain := Command("trigger", job) + " runs it again"

	switch run.State {
	case pb.Run_failed:
		p.Summary += "failed"
		p.Cure = fmt.Sprintf("`muster logs %.8s` shows its output, and %s", run.Id, runAgain)
	case pb.Run_lost:
		p.Summary += "was lost"
		p.Cure = "find out whether it has done its work; " + runAgain
	case pb.Run_missed:
		p.Kind = pb.Problem_skipped_run
		p.Summary += "was missed"
		p.Cure = Command("trigger", job) + " runs it now"
	case pb.Run_skipped:
		p.Kind = pb.Problem_skipped_run
		p.Severity = pb.Problem_warning
		p.Summary += "was skipped"
		p.Cure = "give each run more time, or end the one before it with `muster cancel RUN`"
	case pb.Run_pending, pb.Run_running:
		p.Kind = pb.Problem_overdue_run
		p.Summary += "is overdue"
		p.Cure = fmt.Sprintf("give it what it waits for, or end it with `muster cancel %.8s`", run.Id)
	default:
		return nil
	}
	return p
}
