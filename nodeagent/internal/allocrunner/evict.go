package allocrunner

import (
	"context"
	"time"

	"muster/nodeagent/internal/allocdir"
	"muster/pb"
)

// This file ends an alloc that has filled its node's disk.

// evictionGrace is how long the tasks of an evicted alloc have before they are killed, whatever
// their shutdown_delay and kill_timeout. The node's other tasks cannot write until they have gone.
const evictionGrace = 2 * time.Second

// Eviction says why an alloc is evicted, and which of its files go with it.
type Eviction struct {
	Cause  string
	Remove allocdir.Part
}

// Evict makes the alloc fail. Its tasks are stopped at once, no poststop task runs,
// and its files are removed before its end is reported. Evict does not block.
func (r *Runner) Evict(e Eviction) {
	r.evictedFor.CompareAndSwap(nil, &e)
	r.loop.notify()
}

// Ended is closed once the alloc's end has been reported.
func (r *Runner) Ended() <-chan struct{} { return r.ended.Done() }

// AfterEnd calls f in a goroutine of its own once Ended is closed, unless stop is called first.
func (r *Runner) AfterEnd(f func()) (stop func() bool) { return context.AfterFunc(r.ended, f) }

// eviction is the state of an alloc that is being evicted.
type eviction struct {
	Eviction
	killAt time.Time
	tasks  []*taskRunner // those that had not ended when it began
}

// takeEviction begins an eviction that has been asked for, and kills the tasks that outlast its grace.
func (r *Runner) takeEviction(now time.Time) {
	g, asked := r.group, r.evictedFor.Load()
	if asked == nil {
		return
	}
	if g.eviction == nil {
		g.eviction = &eviction{Eviction: *asked, killAt: now.Add(evictionGrace)}
		g.failure = asked.Cause
		for _, t := range g.tasks {
			if t.unfinished() {
				g.eviction.tasks = append(g.eviction.tasks, t)
			}
		}
	}

	// A task that was stopping already may have been given much longer.
	if g.loop.dueOrWake(g.eviction.killAt, now) {
		for _, t := range g.eviction.tasks {
			t.kill()
		}
		g.eviction.killAt = now.Add(evictionGrace)
		g.loop.wakeAt(g.eviction.killAt)
	}
}

func (t *taskRunner) kill() {
	if t.phase != phaseStopping {
		return
	}
	loop := t.group.loop
	req := &pb.SignalRequest{Ref: t.ref(), Signal: signalNumber("SIGKILL")}
	loop.helpers.Go(func() {
		_ = t.driver.Signal(loop.ctx, req) // this fails if the task has just ended, and is repeated if it has not
	})
}

// blameEviction gives the eviction as the cause of each task that it has stopped, so that the next agent knows it too.
func (g *taskGroup) blameEviction(now time.Time) {
	if g.eviction == nil {
		return
	}
	for _, t := range g.eviction.tasks {
		if t.status.State == pb.TaskStatus_stopped {
			t.setState(pb.TaskStatus_failed, now)
			t.status.Cause = g.eviction.Cause
		}
	}
}

// clearIfEvicted frees the disk of an evicted alloc, before a successor can take over what has filled it.
func (g *taskGroup) clearIfEvicted(ctx context.Context) {
	if g.eviction == nil {
		return
	}
	if err := g.config.dir(g.alloc.ID()).Clear(ctx, g.eviction.Remove); err != nil {
		g.config.Log.Warn("cannot remove the files of an alloc that filled the disk", "alloc", g.alloc.ID(), "error", err)
	}
}
