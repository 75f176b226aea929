package cli

// This file puts the state of jobs, deployments, allocs and runs into words, for
// the commands that show them and for those that follow a change.

import (
	"cmp"
	"fmt"
	"strings"
	"time"

	"google.golang.org/protobuf/types/known/timestamppb"

	"muster/internal/base/textfmt"
	"muster/internal/health/problem"
	"muster/internal/job/schedule"
	"muster/pb"
)

func describeDeployment(job *pb.Job, d *pb.Deployment) string {
	switch d.State {
	case pb.Deployment_running:
		return "running, " + describeProgress(totalProgress(d))
	case pb.Deployment_awaiting_promotion:
		return fmt.Sprintf("the canaries are healthy and await `muster promote %s`", job.Name)
	default:
		return d.State.String() + textIf(d.Cause != "", ": "+d.Cause)
	}
}

// totalProgress adds up the progress of a deployment's groups.
func totalProgress(d *pb.Deployment) *pb.GroupProgress {
	total := &pb.GroupProgress{}
	for _, g := range d.GetGroups() {
		total.Wanted += g.Wanted
		total.Updated += g.Updated
		total.Healthy += g.Healthy
		total.OutOfReach += g.OutOfReach
	}
	return total
}

func describeProgress(g *pb.GroupProgress) string {
	text := fmt.Sprintf("%d of %d placed, %d healthy", g.Updated, g.Wanted, g.Healthy)
	if g.OutOfReach > 0 {
		text += fmt.Sprintf("; waiting for the silent nodes of %s to be back or lost", textfmt.Count(g.OutOfReach, "alloc"))
	}
	return text
}

// describeWaiting says which allocs of a job wait, and why.
func describeWaiting(job string, w *pb.Waiting) string {
	p := problem.OfWaiting(&pb.JobRef{Name: job}, w)
	return problem.Line(p) + nextAttempt(p)
}

// holdup is something that a change which is being followed waits for.
type holdup struct {
	// prefix says what it concerns, as in "web[0] on node-1: ".
	prefix string
	cause  string
	// suffix may change while the holdup stays the same.
	suffix string
}

func (h holdup) String() string { return h.prefix + h.cause + h.suffix }

func waitingHoldup(cause string) holdup { return holdup{prefix: "waiting: ", cause: cause} }

// restartCountdown returns the end of an alloc's cause that says when its task starts again, or "".
func restartCountdown(a *pb.Alloc) string {
	for _, task := range a.Tasks {
		if task.RestartAt != nil && !a.Stopping && !hasEnded(a) && a.State != pb.Alloc_unknown {
			return "; restarting in " + textfmt.CoarseDuration(time.Until(task.RestartAt.AsTime()))
		}
	}
	return ""
}

// maxProblemAllocs is how many allocs a command asks for when it wants only the
// job's problems. The leader lists those in trouble first.
const maxProblemAllocs = 5

// jobHoldups returns a rollback that is under way, and the allocs that are in trouble.
func jobHoldups(s *pb.JobStatus) []holdup {
	var holdups []holdup
	if rollback := s.Deployment.GetRollback(); rollback != nil && s.Deployment.Active() {
		prefix := fmt.Sprintf("rolling back, as version %d failed: ", rollback.Version)
		holdups = append(holdups, holdup{prefix: prefix, cause: rollback.Cause})
	}
	for _, a := range s.Allocs {
		if allocHoldsUp(s, a) {
			prefix := fmt.Sprintf("%s on %s: ", a.Slot, a.NodeName)
			holdups = append(holdups, holdup{prefix: prefix, cause: a.Cause, suffix: restartCountdown(a)})
		}
	}
	return holdups
}

func allocHoldsUp(s *pb.JobStatus, a *pb.Alloc) bool {
	if a.State == pb.Alloc_unknown {
		return true
	}
	if a.Cause == "" || a.Version != s.Job.Version {
		return false
	}
	switch a.State {
	case pb.Alloc_pending:
		return !a.Stopping
	case pb.Alloc_running:
		return !a.Stopping && a.Health != pb.Status_healthy
	case pb.Alloc_failed:
		return len(s.Waiting) > 0 // Otherwise another alloc has taken its slot.
	default:
		return false
	}
}

func hasEnded(a *pb.Alloc) bool {
	return a.State != pb.Alloc_pending && a.State != pb.Alloc_running && a.State != pb.Alloc_unknown
}

func describeAllocState(a *pb.Alloc) string {
	if a.Stopping && a.State != pb.Alloc_unknown {
		return "stopping"
	}
	return a.State.String()
}

// describeAllocHealth returns "" while an alloc's health is undecided.
func describeAllocHealth(a *pb.Alloc) string {
	if a.Ailing && a.State != pb.Alloc_unknown {
		return pb.Status_unhealthy.String()
	}
	return textIf(a.Health != pb.Status_undecided, a.Health.String())
}

// describeRunState completes a sentence that begins with "the run".
func describeRunState(r *pb.Run) string {
	state := r.State.String()
	switch {
	case r.Live():
		return "is " + state
	case r.State == pb.Run_succeeded:
		return state
	case r.State == pb.Run_failed:
		return state + ": " + r.Cause
	case strings.HasPrefix(r.Cause, state):
		// This only keeps a word from being printed twice, as in "was cancelled: cancelled by ann".
		return "was " + r.Cause
	default:
		return "was " + state + ": " + r.Cause
	}
}

// runExitCode returns the exit code of an ended run's task, if it exited by
// itself. Of several slots, one that did not succeed counts.
func runExitCode(r *pb.Run) (code int, exited bool) {
	if r.Live() || len(r.Results) == 0 || r.Results[0].ExitCode == nil {
		return 0, false
	}
	return int(*r.Results[0].ExitCode), true
}

// formatRunDuration returns how long a run took or has taken so far, or "" if it has not started.
func formatRunDuration(r *pb.Run) string {
	if r.Started == nil {
		return ""
	}
	end := cmp.Or(r.Ended, timestamppb.Now())
	d := max(0, end.AsTime().Sub(r.Started.AsTime()))
	if d < 10*time.Second {
		return d.Round(time.Millisecond).String()
	}
	return textfmt.Duration(d.Round(time.Second))
}

// formatDueTimes gives times in the schedule's own zone, where its author can check them.
func formatDueTimes(times []*timestamppb.Timestamp, zoneName string) string {
	zone, err := schedule.LoadZone(zoneName)
	if err != nil {
		zone = time.UTC
	}
	var parts []string
	for _, t := range times {
		parts = append(parts, t.AsTime().In(zone).Format("Mon "+time.DateTime+" MST"))
	}
	return strings.Join(parts, ", ")
}
