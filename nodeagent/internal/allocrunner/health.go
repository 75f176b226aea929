package allocrunner

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"net"
	"slices"
	"strconv"
	"time"

	"muster/internal/base/textfmt"
	"muster/nodeagent/internal/check"
	"muster/nodeagent/internal/taskenv"
	"muster/pb"
)

// healthTracker runs an alloc's checks, and comes to the verdict that a deployment waits for.
type healthTracker struct {
	group *taskGroup

	verdict pb.Status_Health
	cause   string // of an unhealthy verdict
	checks  []*pb.CheckStatus

	deadlineFrom time.Time          // when the healthy_deadline began to count; zero until the tasks may start
	passingSince time.Time          // since when all has been well; zero if it is not
	stopChecks   context.CancelFunc // nil while the checks do not run
}

// newHealthTracker goes on from an earlier agent's status, if there is one and it is of the same version.
func newHealthTracker(group *taskGroup, saved *pb.Status) *healthTracker {
	h := &healthTracker{group: group}
	if saved == nil || saved.Version != group.alloc.Version {
		return h
	}
	h.verdict = saved.Health
	h.checks = slices.Clone(saved.Checks)
	if h.verdict == pb.Status_unhealthy {
		h.cause = saved.Cause
	}
	return h
}

// update handles a move to another version in place. A healthy alloc stays healthy,
// unless the new version asks something else of it.
func (h *healthTracker) update(old, next *Alloc) {
	if old.Version == next.Version {
		return
	}
	sameChecks := old.Group.SameChecks(next.Group)
	if !sameChecks {
		h.resetChecks()
	}
	sameCriterion := old.healthPolicy().GetHealthCheck() == next.healthPolicy().GetHealthCheck()
	if !sameChecks || !sameCriterion || h.verdict != pb.Status_healthy {
		h.resetVerdict()
	}
}

// resetVerdict has the alloc judged anew, with a new deadline.
func (h *healthTracker) resetVerdict() {
	h.verdict = pb.Status_undecided
	h.cause = ""
	h.deadlineFrom = time.Time{}
}

// resetChecks stops the checks, and forgets what they have found.
func (h *healthTracker) resetChecks() {
	if h.stopChecks != nil {
		h.stopChecks()
	}
	h.stopChecks = nil
	h.checks = nil
	h.passingSince = time.Time{}
}

// evaluate starts the checks once every task is up, and updates the verdict. It
// reports whether the alloc has just become healthy.
func (h *healthTracker) evaluate(now time.Time, gateOpen bool) (becameHealthy bool) {
	g := h.group
	if g.ending() || g.mainEnded() {
		h.resetChecks()
		return false
	}

	allUp := !g.any(func(t *taskRunner) bool {
		return t.phase == phaseStopping || t.phase == phaseFinding || !t.spec().Settled(t.status)
	})
	if allUp && h.stopChecks == nil {
		h.startChecks()
	}

	heldBack := !gateOpen && !allUp
	if h.verdict == pb.Status_healthy || g.alloc.Job.Batch() || heldBack {
		return false
	}
	h.judge(now, allUp && h.checksPass())
	return h.verdict == pb.Status_healthy
}

func (h *healthTracker) checksPass() bool {
	alloc := h.group.alloc
	if alloc.healthPolicy().GetHealthCheck() == pb.Update_task_states {
		return true
	}
	return !slices.ContainsFunc(h.checks, func(c *pb.CheckStatus) bool { return !alloc.Group.Check(c.Name).Satisfied(c) })
}

// judge updates the verdict on an alloc that is not yet healthy.
func (h *healthTracker) judge(now time.Time, passing bool) {
	loop, policy := h.group.loop, h.group.alloc.healthPolicy()
	h.deadlineFrom = cmp.Or(h.deadlineFrom, now)
	if passing {
		h.passingSince = cmp.Or(h.passingSince, now)
	} else {
		h.passingSince = time.Time{}
	}

	deadline := policy.GetHealthyDeadline().AsDuration()
	switch {
	case passing && loop.dueOrWake(h.passingSince.Add(policy.GetMinHealthyTime().AsDuration()), now):
		h.verdict = pb.Status_healthy
		h.cause = ""
	case h.verdict == pb.Status_unhealthy:
		// It stays so until it has been passing for min_healthy_time.
	case h.group.any((*taskRunner).outOfRestarts):
		h.verdict = pb.Status_unhealthy
		h.cause = "it has used up its restarts: " + h.whyNotHealthy()
	case loop.dueOrWake(h.deadlineFrom.Add(deadline), now):
		h.verdict = pb.Status_unhealthy
		h.cause = fmt.Sprintf("not healthy within the healthy_deadline of %s: %s", textfmt.Duration(deadline), h.whyNotHealthy())
	}
}

func (h *healthTracker) whyNotHealthy() string {
	var taskProblem string
	for _, t := range h.group.tasks {
		if t.status.Cause != "" {
			taskProblem = t.lastCause()
		} else if t.waitingFor != "" {
			taskProblem = t.label(t.waitingFor)
		}
	}
	return cmp.Or(h.failingCheck(), taskProblem, "it was not up, with its checks passing, for min_healthy_time")
}

// failingCheck describes the first check that fails, or returns "".
func (h *healthTracker) failingCheck() string {
	for _, c := range h.checks {
		if !c.Passing && c.Output != "" {
			return fmt.Sprintf("check %q: %s", c.Name, c.Output)
		}
	}
	return ""
}

// startChecks gives each check a helper. The checks go on from an earlier agent's results, if there are any.
func (h *healthTracker) startChecks() {
	loop, specs := h.group.loop, h.group.alloc.Group.Checks()
	ctx, cancel := context.WithCancel(loop.ctx)
	h.stopChecks = cancel

	if len(h.checks) != len(specs) {
		h.checks = nil
		for _, spec := range specs {
			h.checks = append(h.checks, &pb.CheckStatus{Name: spec.Name, Passing: spec.InitiallyPassing})
		}
	}

	for i, spec := range specs {
		target, last := h.target(spec), h.checks[i]
		watcher := check.Watcher{
			Changed: func(status *pb.CheckStatus) {
				loop.post(ctx, func() { h.checks[i] = status })
			},
			RestartLimitReached: func(output string) {
				loop.post(ctx, func() { h.restartFor(spec, output) })
			},
		}
		loop.helpers.Go(func() { check.Watch(ctx, target, last, watcher) })
	}
}

// target resolves a check against the alloc.
func (h *healthTracker) target(unresolved *pb.Check) check.Target {
	owner := h.group.taskOrMain(unresolved.Task)
	snapshot := owner.snapshot()
	spec := taskenv.Resolve(snapshot.env, unresolved)
	spec.Name = unresolved.Name // a status is matched with its check by the name as typed

	if spec.Type != pb.Check_script {
		// No status shows these two, so they may hold what the task's templates have set.
		private := taskenv.Resolve(snapshot.fullEnv(), &pb.Check{Headers: unresolved.Headers, Body: unresolved.Body})
		spec.Headers, spec.Body = private.Headers, private.Body

		host, port := h.group.endpoint(spec.Port, spec.AddressMode, owner)
		return check.Target{Spec: spec, Address: net.JoinHostPort(cmp.Or(spec.Address, host), strconv.Itoa(int(port)))}
	}

	argv := append([]string{unresolved.Command}, unresolved.Args...)
	script := func(ctx context.Context, output io.Writer) (int32, error) {
		return snapshot.runScript(ctx, argv, output)
	}
	return check.Target{Spec: spec, Script: script, Redact: snapshot.redact}
}

// restartFor restarts a check's task. For a check of the group, it restarts every task that is meant to keep running.
func (h *healthTracker) restartFor(c *pb.Check, output string) {
	for _, t := range h.group.tasks {
		coveredByGroup := c.Task == "" && !t.spec().Transient()
		if coveredByGroup || c.Task == t.name {
			t.restartNow(restart{cause: fmt.Sprintf("restarted because check %q failed: %s", c.Name, output)})
		}
	}
}
