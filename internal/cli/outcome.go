package cli

import (
	"fmt"
	"slices"

	"muster/internal/base/textfmt"
	"muster/pb"
)

// changeOutcome says how the change with this receipt has ended: with a result to
// print, or with an error. It returns neither while the change is under way.
//
// The leader numbers the changes to a job. A deployment has the number of the
// change that it rolls out, and a rollback that of the change that it undoes.
func changeOutcome(receipt *pb.Receipt, s *pb.JobStatus) (result string, err error) {
	job, d := s.Job, s.Deployment
	isLatest := job.Change == receipt.Change

	// A scale during a rollout shares that rollout's number.
	if receipt.WithinRollout {
		if isLatest && d.GetState() != pb.Deployment_succeeded {
			return scaleOutcome(receipt, s), nil
		}
		if d.GetRollback().GetChange() == receipt.Change && d.State == pb.Deployment_succeeded {
			if job.AllocsStopping > 0 {
				return "", nil
			}
			return fmt.Sprintf("scaled; version %d failed meanwhile, and was rolled back", d.Rollback.Version), nil
		}
	}

	if isLatest && job.State == pb.Job_stopped {
		return stopOutcome(job), nil
	}
	if isRollbackOf(d, receipt) {
		return "", rollbackOutcome(job, d)
	}

	// A deployment that ended before the next change came still has its outcome.
	hasDeployment := d.GetChange() == receipt.Change
	hasEnded := hasDeployment && !d.Active() && d.GetState() != pb.Deployment_cancelled
	if !isLatest && !hasEnded {
		return "", fmt.Errorf("another change to %s took over; `muster events %[1]s` shows whose", job.Name)
	}
	if !hasDeployment {
		return "", nil
	}
	return deploymentOutcome(job, d)
}

func isRollbackOf(d *pb.Deployment, receipt *pb.Receipt) bool {
	return d.GetRollback() != nil && d.Rollback.Change == receipt.Change
}

// deploymentOutcome is changeOutcome for a change that has its deployment.
func deploymentOutcome(job *pb.Job, d *pb.Deployment) (result string, err error) {
	switch d.State {
	case pb.Deployment_succeeded:
		if job.AllocsStopping > 0 {
			return "", nil
		}
		return fmt.Sprintf("version %d is running, %s healthy", d.Version, textfmt.Count(totalProgress(d).Healthy, "alloc")), nil
	case pb.Deployment_failed:
		return "", fmt.Errorf("version %d of %s failed: %s\n"+
			"`muster logs %[2]s` shows all of its output, and `muster restart %[2]s` tries again", d.Version, job.Name, d.Cause)
	case pb.Deployment_awaiting_promotion:
		return "", exitf(exitAwaitPromotion, "the canaries of version %d are healthy and await `muster promote %s`",
			d.Version, job.Name)
	default:
		return "", nil
	}
}

// stopOutcome returns "" until every alloc that can be reached has ended.
func stopOutcome(job *pb.Job) string {
	switch {
	case job.AllocsLive != job.AllocsUnknown:
		return ""
	case job.AllocsUnknown > 0:
		return fmt.Sprintf("stopped, but for %s on silent nodes, which stop when those are back",
			textfmt.Count(job.AllocsUnknown, "alloc"))
	default:
		return "stopped"
	}
}

// scaleOutcome is for a scale during a rollout. That is done when the new count
// runs, whatever becomes of the rollout. Until then the result is "".
func scaleOutcome(receipt *pb.Receipt, s *pb.JobStatus) string {
	d := s.Deployment
	if d.GetChange() != receipt.Change || d.ScaledVersion < receipt.Version {
		return "" // The deployment has yet to see the new count.
	}
	settling := slices.ContainsFunc(d.Groups, func(g *pb.GroupProgress) bool { return g.Unsettled > 0 })
	if settling || s.Job.AllocsStopping > 0 {
		return ""
	}

	switch d.State {
	case pb.Deployment_failed:
		return fmt.Sprintf("scaled; the rollout of version %d stays failed", d.Version)
	case pb.Deployment_awaiting_promotion:
		return fmt.Sprintf("scaled; the canaries of version %d still await `muster promote %s`", d.Version, s.Job.Name)
	default:
		return fmt.Sprintf("scaled; the rollout of version %d goes on", d.Version)
	}
}

// rollbackOutcome returns nil while the rollback d is under way, and then an
// error, since the change that it undoes has failed either way.
func rollbackOutcome(job *pb.Job, d *pb.Deployment) error {
	if d.Active() {
		return nil
	}
	failure := fmt.Sprintf("version %d of %s failed: %s", d.Rollback.Version, job.Name, d.Rollback.Cause)
	if d.State != pb.Deployment_succeeded {
		return fmt.Errorf("%s\nthe rollback, version %d, has %s too: %s", failure, d.Version, d.State, d.Cause)
	}
	if job.AllocsStopping > 0 {
		return nil
	}
	return fmt.Errorf("%s\nrolled back to the last stable spec, which now runs as version %d", failure, d.Version)
}

// failedAlloc returns the id of the alloc that failed a change's deployment, or "".
func failedAlloc(receipt *pb.Receipt, d *pb.Deployment) string {
	switch {
	case isRollbackOf(d, receipt):
		return d.Rollback.FailedAlloc
	case d.GetChange() == receipt.Change:
		return d.GetFailedAlloc()
	default:
		return ""
	}
}
