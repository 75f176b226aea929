package allocrunner

import (
	"cmp"
	"fmt"
	"slices"
	"time"

	"muster/internal/base/textfmt"
	"muster/pb"
)

// healthTracker runs an alloc's checks, and comes to the verdict that a deployment waits for.
type healthTracker struct {
	group *taskGroup

	verdict pb.Status_Health
	cause   string // of an unhealthy verdict
	checks  []*checkRunner

	deadlineFrom time.Time // when the healthy_deadline began to count; zero until the tasks may start
	pausedSince  time.Time // since when it has not counted; zero if it does
	passingSince time.Time // since when all has been well; zero if it is not
}

// newHealthTracker goes on from an earlier agent's status, if there is one and it is of the same version.
func newHealthTracker(group *taskGroup, saved *pb.Status) *healthTracker {
	if saved.GetVersion() != group.alloc.Version {
		saved = nil
	}
	h := &healthTracker{group: group, verdict: saved.GetHealth(), checks: newCheckRunners(group, saved.GetChecks())}
	if h.verdict == pb.Status_unhealthy {
		h.cause = saved.Cause
	}
	return h
}

// update handles the group's move from old to another version in place. A healthy
// alloc stays healthy, unless the new version asks something else of it.
func (h *healthTracker) update(old *Alloc) {
	next := h.group.alloc
	if old.Version == next.Version {
		return
	}
	sameChecks := old.Group.SameChecks(next.Group)
	if !sameChecks {
		h.dropChecks()
		h.checks = newCheckRunners(h.group, nil)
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

// dropChecks stops the checks, and forgets them.
func (h *healthTracker) dropChecks() {
	for _, c := range h.checks {
		c.stop()
	}
	h.checks = nil
	h.passingSince = time.Time{}
}

// evaluate has each check follow its tasks, and updates the verdict, which needs every
// task to be up. It reports whether the alloc has just become healthy.
func (h *healthTracker) evaluate(now time.Time, gateOpen bool) (becameHealthy bool) {
	g := h.group
	if g.ending() || g.shuttingDown() {
		h.dropChecks()
		return false
	}
	for _, c := range h.checks {
		c.follow()
	}

	allUp := !g.any(func(t *taskRunner) bool {
		return t.phase == phaseStopping || t.phase == phaseFinding || !t.spec().Settled(t.status)
	})
	if !allUp {
		h.passingSince = time.Time{}
	}

	waitsForHost := g.any(func(t *taskRunner) bool { return t.phase == phaseStarting && t.heldBack })
	h.pauseDeadline(now, waitsForHost)
	heldBack := waitsForHost || !gateOpen && !allUp
	if h.verdict == pb.Status_healthy || g.alloc.Job.Batch() || g.mainEnded() || heldBack {
		return false
	}
	h.judge(now, allUp && h.checksPass())
	return h.verdict == pb.Status_healthy
}

// pauseDeadline moves the healthy_deadline back by as long as it has been paused.
func (h *healthTracker) pauseDeadline(now time.Time, paused bool) {
	if paused {
		h.pausedSince = cmp.Or(h.pausedSince, now)
		return
	}
	if !h.pausedSince.IsZero() && !h.deadlineFrom.IsZero() {
		h.deadlineFrom = h.deadlineFrom.Add(now.Sub(h.pausedSince))
	}
	h.pausedSince = time.Time{}
}

func (h *healthTracker) checksPass() bool {
	if h.group.alloc.healthPolicy().GetHealthCheck() == pb.Update_task_states {
		return true
	}
	return !slices.ContainsFunc(h.checks, func(c *checkRunner) bool { return !c.satisfied() })
}

// checkStatuses returns what the leader is told. A check whose task is down is listed as one that does not pass.
func (h *healthTracker) checkStatuses() []*pb.CheckStatus {
	var statuses []*pb.CheckStatus
	for _, c := range h.checks {
		if c.counts() {
			statuses = append(statuses, c.status)
		}
	}
	return statuses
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
	// A task that is down may be why another's check fails.
	if h.group.any(func(t *taskRunner) bool { return !t.spec().Settled(t.status) }) && taskProblem != "" {
		return taskProblem
	}
	return cmp.Or(h.failingCheck(), taskProblem, "it was not up, with its checks passing, for min_healthy_time")
}

// failingCheck describes the first check that fails, or returns "".
func (h *healthTracker) failingCheck() string {
	for _, c := range h.checks {
		if !c.status.Passing && c.status.Output != "" {
			return fmt.Sprintf("check %q: %s", c.spec.Name, c.status.Output)
		}
	}
	return ""
}
