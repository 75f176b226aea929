package allocrunner

import (
	"cmp"
	"context"
	"time"

	"muster/pb"
)

// This file stops an alloc's tasks for a shutdown of their host. Unlike any other stop, that
// does not end the alloc: its services start again after the boot, and only batch work is lost.

const shutdownCause = "its host was shut down"

// Shutdown has the runner notice that Config.Shutdown is closed. It returns a channel that
// is closed once no task has a process, and the longest that the job allows for getting there.
func (r *Runner) Shutdown() (stopped <-chan struct{}, limit time.Duration) {
	r.loop.notify()
	alloc := r.Alloc()
	limit = alloc.groupShutdownDelay()
	for _, service := range alloc.Group.Services {
		limit += service.DrainTimeout()
	}
	for _, task := range alloc.Group.Tasks {
		limit += alloc.shutdownDelay(task.Name) + alloc.killTimeout(task.Name)
	}
	return r.stopped, limit
}

// DestroyNetwork removes what a driver has made for the alloc's network, after a shutdown. Its next start makes that again.
func (r *Runner) DestroyNetwork(ctx context.Context) {
	if networks := r.group.config.networkManagerOf(r.Alloc()); networks != nil {
		networks.DestroyNetwork(ctx, r.Alloc().ID())
	}
}

// noticeShutdown is called at the start of each pass.
func (g *taskGroup) noticeShutdown(now time.Time) {
	select {
	case <-g.config.Shutdown:
		g.shutdownBegan = cmp.Or(g.shutdownBegan, now)
	default:
	}
}

func (g *taskGroup) shuttingDown() bool { return !g.shutdownBegan.IsZero() }

// active reports whether the task has a process, or may have one.
func (t *taskRunner) active() bool { return t.phase != phaseIdle }

// mayStopForShutdown keeps the order of any other stop: the leader, the others, and the sidecars.
func (g *taskGroup) mayStopForShutdown(t *taskRunner) bool {
	return !g.any(func(other *taskRunner) bool {
		goesFirst := other.spec().Leader || t.isSidecar() && !other.isSidecar()
		return other != t && other.active() && goesFirst
	})
}

// stopForShutdown is like stop, but the task counts as running until it is signalled, so
// work that ends by itself during its shutdown_delay keeps its result.
func (t *taskRunner) stopForShutdown(now time.Time) {
	t.draining = true
	loop, drain := t.group.loop, t.drain(now)
	t.whileRunning(func(ctx context.Context) {
		if drain(ctx) {
			loop.post(ctx, t.interrupt)
		}
	})
}

// interrupt signals the task. That goes on disk first, or an agent that
// came after this one could take a clean exit for the end of the task's work.
func (t *taskRunner) interrupt() {
	t.phase = phaseStopping
	t.progress.Interrupted = true
	t.group.checkpoint()

	loop, req := t.group.loop, t.stopRequest()
	loop.helpers.Go(func() { _ = t.driver.Stop(loop.ctx, req) }) // the helper that follows the process sees the result
}

// endedByShutdown reports whether an exit is to be put down to a shutdown. So is any failure
// during one, since what the task depends on may have been stopped before it.
func (t *taskRunner) endedByShutdown(exit *pb.Exit) bool {
	code := exitCode(exit)
	finished := code != nil && *code == 0 && t.phase != phaseStopping && t.meantToEnd()
	earlier := exit.Time != nil && exit.Time.AsTime().Before(t.group.shutdownBegan)
	duringShutdown := t.group.shuttingDown() && !earlier
	return t.progress.Interrupted || duringShutdown && !finished
}

// meantToEnd reports whether the task has work that comes to an end.
func (t *taskRunner) meantToEnd() bool { return t.isBatchWork() || t.spec().Transient() }

// isBatchWork reports whether the task does work that the node must not repeat by itself.
func (t *taskRunner) isBatchWork() bool { return t.group.alloc.Job.Batch() && !t.isSidecar() }

// exitedForShutdown takes the place of exited. Nothing in it counts against a restart policy.
func (t *taskRunner) exitedForShutdown(p *pb.Process, now time.Time) {
	neverRan := p.Started == nil && cmp.Or(p.Exit.GetSetback(), p.Exit.GetStartError()) != ""
	t.closeAttempt(p)
	if !t.group.wants(t) {
		t.setState(pb.TaskStatus_stopped, now)
		return
	}

	t.status.ExitCode = nil
	t.status.Cause = shutdownCause
	if t.isBatchWork() && !neverRan {
		t.fail(pb.TaskStatus_lost, now)
		return
	}
	t.scheduleRestart(now, now)
}
