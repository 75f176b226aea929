package allocrunner

import (
	"cmp"
	"fmt"
	"math/rand/v2"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
	"google.golang.org/protobuf/proto"

	"muster/nodeagent/internal/driver"
	"muster/pb"
)

// This file decides what follows a task's exit: its end, or a restart by its policy.

// minRestartDelay keeps a task with no restart delay from spinning.
const minRestartDelay = 100 * time.Millisecond

// exited takes note of the end of an attempt, which may never have had a process.
func (t *taskRunner) exited(p *pb.Process, now time.Time) {
	if t.endedByShutdown(p.Exit) {
		t.exitedForShutdown(p, now)
		return
	}
	spec, exit := t.spec(), p.Exit
	wasStopped := t.phase == phaseStopping
	requested := cmp.Or(t.restart, &restart{})
	t.closeAttempt(p)

	// Work that is meant to end, and did so by itself, has its result even if it was about to be stopped.
	meantToEnd := t.meantToEnd()
	if exit.OutlivedKill && !meantToEnd { // A service has no result for that kill to have spoilt.
		exit = proto.CloneOf(exit)
		exit.OutOfMemory = false
		exit.HostOutOfMemory = false
	}
	hasResult := meantToEnd && !wasStopped && !exit.CutOff
	wanted := t.group.wants(t)

	code := exitCode(exit)
	if hasResult && code != nil && *code == 0 {
		t.status.ExitCode = code
		t.setState(pb.TaskStatus_complete, now)
		return
	}
	if !wanted && !hasResult {
		t.setState(pb.TaskStatus_stopped, now)
		return
	}

	t.status.ExitCode = code
	t.status.Cause = cmp.Or(requested.cause, describeExit(exit, spec, t.driver.Parent))
	unknown := exit.GetUnseen() && !exit.OutOfMemory
	switch {
	case exit.GetStartError() != "":
		// Another try on this node would meet the same error. One on another node may not.
		t.fail(pb.TaskStatus_unstartable, now)
	case unknown && t.isBatchWork():
		// It may have done its work, so it is not for the node to do that again.
		t.fail(pb.TaskStatus_lost, now)
	case !wanted:
		t.fail(pb.TaskStatus_failed, now)
	case requested.planned && wasStopped:
		t.scheduleRestart(now, now)
	case unknown && requested.cause == "":
		// Most likely the machine has rebooted, which is not the task's fault.
		t.scheduleRestart(now, now)
	default:
		t.applyRestartPolicy(now)
	}
}

// closeAttempt drops all that belonged to the attempt that has ended, and numbers the next.
func (t *taskRunner) closeAttempt(p *pb.Process) {
	t.phase = phaseIdle
	t.restart = nil
	t.queuedRestart = nil
	t.waitingFor = ""
	t.warning = ""
	t.draining = false
	t.progress.Interrupted = false
	for _, cancel := range t.cancelHelpers {
		cancel()
	}
	t.cancelHelpers = nil

	last := max(t.progress.Attempt, p.Attempt)
	t.progress.Attempt = last + 1
	t.status.Restarts = last - 1

	t.group.firstStart = cmp.Or(t.group.firstStart, p.Started)
	if p.Exit.CutOff {
		t.group.leaseExpired.Store(true)
	}
}

// fail ends the task in a state that makes its alloc fail.
func (t *taskRunner) fail(state pb.TaskStatus_State, now time.Time) {
	t.setState(state, now)
	t.group.fail(t)
}

func (t *taskRunner) scheduleRestart(at, now time.Time) {
	t.setState(pb.TaskStatus_restarting, now)
	t.progress.StartAt = pb.Time(at)
}

// applyRestartPolicy counts a failure against the policy's current interval, and restarts or fails the task.
func (t *taskRunner) applyRestartPolicy(now time.Time) {
	policy, progress := t.spec().Restart, t.progress
	intervalEnd := pb.AsTime(progress.IntervalStart).Add(policy.Interval.AsDuration())
	if !now.Before(intervalEnd) {
		progress.IntervalStart = pb.Time(now)
		progress.IntervalRestarts = 0
		intervalEnd = now.Add(policy.Interval.AsDuration())
	}
	progress.IntervalRestarts++

	// The jitter keeps tasks that failed together from restarting together.
	delay := max(policy.Delay.AsDuration(), minRestartDelay)
	at := now.Add(delay + rand.N(delay/4))

	if progress.IntervalRestarts > policy.Attempts {
		// A poststop task may not try for ever, or its alloc could never end.
		if policy.Mode == pb.Restart_fail || t.stage() == pb.Lifecycle_poststop {
			t.fail(pb.TaskStatus_failed, now)
			return
		}
		if intervalEnd.After(at) {
			at = intervalEnd
		}
	}
	t.countCrash(now)
	t.scheduleRestart(at, now)
	t.status.RestartAt = pb.Time(at)
}

// outOfRestarts reports whether the task would have failed by now, if its policy did not have it wait instead.
func (t *taskRunner) outOfRestarts() bool {
	// A planned restart has no delay.
	delayed := t.status.State == pb.TaskStatus_restarting && pb.AsTime(t.progress.StartAt).After(pb.AsTime(t.status.Since))
	return delayed && t.progress.IntervalRestarts > t.spec().Restart.GetAttempts()
}

// describeExit says how a task ended. parent names what its process was a child of.
func describeExit(exit *pb.Exit, spec *pb.Task, parent string) string {
	if exit.HostOutOfMemory {
		return "out of memory: killed because the host ran short"
	}
	if exit.OutOfMemory {
		return fmt.Sprintf("out of memory: killed at its limit of %d MiB", driver.MemoryLimit(spec))
	}

	switch how := exit.How.(type) {
	case *pb.Exit_Code:
		return fmt.Sprintf("exited with code %d", how.Code)
	case *pb.Exit_Signal:
		return "killed by signal " + cmp.Or(unix.SignalName(syscall.Signal(how.Signal)), fmt.Sprint(how.Signal))
	case *pb.Exit_StartError:
		return how.StartError
	case *pb.Exit_Setback:
		return how.Setback
	default:
		return cmp.Or(exit.Interruption, "ended with an unknown result, after a reboot or a restart of "+parent)
	}
}

// exitCode returns the code as a shell would give it, or nil if there is none.
func exitCode(exit *pb.Exit) *int32 {
	// A pipeline may exit cleanly although the kernel has killed a part of it.
	if exit.OutOfMemory && exit.GetCode() == 0 {
		return new(128 + int32(unix.SIGKILL))
	}
	switch how := exit.How.(type) {
	case *pb.Exit_Code:
		return new(how.Code)
	case *pb.Exit_Signal:
		return new(128 + int32(how.Signal))
	}
	return nil
}
