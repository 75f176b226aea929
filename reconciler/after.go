package reconciler

import (
	"cmp"
	"slices"

	"muster/pb"
	"muster/store"
)

// This file launches the runs of a job's after block. The jobs that the block names
// are its upstream jobs.

// launchAfter launches the runs that the ends of upstream runs call for.
func (p *pass) launchAfter() {
	after := p.job.Spec().After
	if after == nil || p.launchesSuspended() {
		return
	}
	launches := p.countAfterLaunches(after)
	if launches == 0 {
		return
	}

	for range launches {
		p.change.Launch(&pb.Run{Trigger: pb.Run_after, Due: pb.Time(p.now)})
	}
	p.change.MarkAfterHandled(p.state.Revision)
}

// countAfterLaunches returns how many runs to launch. With one upstream job, that is one for each
// of its new runs that ended as the block asks. With several it is a single run, once the newest
// run of each has ended so.
func (p *pass) countAfterLaunches(after *pb.After) int {
	matching := 0
	for _, upstream := range p.upstreamJobs {
		runs := p.newlyEndedRuns(upstream, after.On)
		if len(p.upstreamJobs) > 1 && len(runs) > 1 {
			runs = runs[len(runs)-1:]
		}

		matching = 0
		for _, run := range runs {
			if after.On.Covers(run.Outcome()) {
				matching++
			}
		}
		if matching == 0 {
			break
		}
	}
	return matching
}

// newlyEndedRuns returns the runs of an upstream job that have ended since this job last launched,
// in the order of their ends.
func (p *pass) newlyEndedRuns(key store.JobKey, on pb.Outcome) []*store.Run {
	upstream := p.state.Job(key)
	if upstream == nil {
		return nil
	}

	var runs []*store.Run
	for _, run := range upstream.EndedRuns() {
		if run.Revision > p.job.Schedule.GetAfterRevision() && mayLaunchDependents(run, on) {
			runs = append(runs, run)
		}
	}
	slices.SortStableFunc(runs, func(a, b *store.Run) int { return cmp.Compare(a.Revision, b.Revision) })
	return runs
}

// mayLaunchDependents reports whether the end of a run counts for an after block that waits
// for the given outcome.
func mayLaunchDependents(run *store.Run, on pb.Outcome) bool {
	switch {
	case run.State == pb.Run_skipped || run.State == pb.Run_missed:
		return false // It never ran.
	case run.Sealed:
		return false // Its dependents may have run too since the backup.
	case run.Corrected:
		return on == pb.Outcome_success // Any other block has acted on it already, when it was lost.
	}
	return true
}
