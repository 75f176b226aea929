package nodeagent

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"net"
	"slices"
	"time"

	"muster/internal/base/textfmt"
	"muster/nodeagent/internal/check"
	"muster/nodeagent/internal/driver"
	"muster/pb"
)

// health is a runner's checks, and its verdict on the alloc for a deployment.
type health struct {
	verdict pb.Status_Health
	cause   string // of an unhealthy verdict
	checks  []*pb.CheckStatus

	judging    time.Time // since when; zero until the tasks may start
	goodSince  time.Time
	stopChecks context.CancelFunc // nil while they do not run
}

func (o *order) healthPolicy() pb.HealthPolicy { return o.group.HealthPolicy(o.Placed, o.Version) }

// resume goes on from an earlier agent's status, if it is of the same version.
func (h *health) resume(o *order, status *pb.Status) {
	if status == nil || status.Version != o.Version {
		return
	}
	h.verdict, h.checks = status.Health, slices.Clone(status.Checks)
	if h.verdict == pb.Status_unhealthy {
		h.cause = status.Cause
	}
}

// reorder is for a move to another version. A healthy alloc stays so, unless
// the new version asks something else of it.
func (h *health) reorder(old, next *order) {
	if old.Version == next.Version {
		return
	}
	sameChecks := old.group.SameChecks(next.group)
	if !sameChecks {
		h.reset()
	}
	if !sameChecks || h.verdict != pb.Status_healthy || old.healthPolicy().GetHealthCheck() != next.healthPolicy().GetHealthCheck() {
		h.reopen()
	}
}

// reopen has the alloc judged anew.
func (h *health) reopen() { h.verdict, h.cause, h.judging = pb.Status_undecided, "", time.Time{} }

// reset forgets what the checks have found.
func (h *health) reset() {
	if h.stopChecks != nil {
		h.stopChecks()
	}
	h.stopChecks, h.checks, h.goodSince = nil, nil, time.Time{}
}

func (h *health) failingCheck() string {
	for _, c := range h.checks {
		if !c.Passing && c.Output != "" {
			return fmt.Sprintf("check %q: %s", c.Name, c.Output)
		}
	}
	return ""
}

// judge runs the checks while every task does, and comes to a verdict.
func (r *runner) judge(now time.Time) {
	h, policy := &r.health, r.current.healthPolicy()
	if r.ending() || r.mainEnded() {
		h.reset()
		return
	}
	allUp := !r.any(func(t *task) bool { return t.phase == stopping || t.phase == finding || !r.spec(t).Settled(t.status) })
	if allUp && h.stopChecks == nil {
		r.startChecks()
	}
	if h.verdict == pb.Status_healthy || r.current.spec.Batch() || !r.mayStart && !allUp {
		return
	}

	good := allUp && (policy.GetHealthCheck() == pb.Update_task_states ||
		!slices.ContainsFunc(h.checks, func(c *pb.CheckStatus) bool { return !r.current.group.Check(c.Name).Satisfied(c) }))
	if h.judging.IsZero() {
		h.judging = now
	}
	if !good {
		h.goodSince = time.Time{}
	} else if h.goodSince.IsZero() {
		h.goodSince = now
	}
	switch deadline := policy.GetHealthyDeadline().AsDuration(); {
	case good && r.due(h.goodSince.Add(policy.GetMinHealthyTime().AsDuration()), now):
		h.verdict, h.cause, r.inputRestart.recovering = pb.Status_healthy, "", false
	case h.verdict == pb.Status_unhealthy: // and stays so until it has been good for that long
	case r.any(r.outOfRestarts):
		h.verdict, h.cause = pb.Status_unhealthy, "it has used up its restarts: "+r.whyNotHealthy()
	case r.due(h.judging.Add(deadline), now):
		h.verdict = pb.Status_unhealthy
		h.cause = fmt.Sprintf("not healthy within the healthy_deadline of %s: %s", textfmt.Duration(deadline), r.whyNotHealthy())
	}
}

// outOfRestarts reports whether a task would have failed by now, but that its policy has it wait instead.
func (r *runner) outOfRestarts(t *task) bool {
	waits := t.status.State == pb.TaskStatus_restarting && t.pause() > 0 // unlike one whose restart was planned
	return waits && t.progress.IntervalRestarts > r.spec(t).Restart.GetAttempts()
}

func (r *runner) whyNotHealthy() string {
	var exit string
	for _, t := range r.tasks {
		if t.status.Cause != "" {
			exit = r.describe(t)
		} else if t.waiting != "" {
			exit = r.about(t, t.waiting)
		}
	}
	return cmp.Or(r.health.failingCheck(), exit, "it was not up, with its checks passing, for min_healthy_time")
}

func (r *runner) startChecks() {
	h, specs := &r.health, r.current.group.Checks()
	ctx, cancel := context.WithCancel(r.ctx)
	h.stopChecks = cancel
	if len(h.checks) != len(specs) {
		h.checks = nil
		for _, spec := range specs {
			h.checks = append(h.checks, &pb.CheckStatus{Name: spec.Name, Passing: spec.InitiallyPassing})
		}
	}
	for i, spec := range specs {
		target, known := r.target(spec), h.checks[i]
		r.helpers.Go(func() {
			check.Watch(ctx, target, known, check.Watcher{
				Changed:   func(s *pb.CheckStatus) { r.post(ctx, func() { h.checks[i] = s }) },
				Exhausted: func(output string) { r.post(ctx, func() { r.restartFor(spec, output) }) },
			})
		})
	}
}

// target resolves a check against the alloc.
func (r *runner) target(spec *pb.Check) check.Target {
	owner, name := r.owner(spec.Task), spec.Name
	spec = resolved(r.environment(r.spec(owner)), spec)
	spec.Name = name // by which its status is matched with it
	if spec.Type == pb.Check_script {
		exec, argv, conceal := r.execIn(owner), append([]string{spec.Command}, spec.Args...), r.concealer(owner)
		return check.Target{Spec: spec, Conceal: conceal, Script: func(ctx context.Context, output io.Writer) (int32, error) {
			return exec(ctx, driver.Command{Argv: argv, Stdout: output, Stderr: output})
		}}
	}

	host, port := r.locate(spec.Port, spec.AddressMode, owner)
	return check.Target{Spec: spec, Address: net.JoinHostPort(host, decimal(port))}
}

// restartFor restarts the check's task, or every task for a check of the group.
func (r *runner) restartFor(c *pb.Check, output string) {
	for _, t := range r.tasks {
		if c.Task == "" && !r.spec(t).Transient() || c.Task == t.status.Name {
			t.restart(bounce{cause: fmt.Sprintf("restarted because check %q failed: %s", c.Name, output)})
		}
	}
}
