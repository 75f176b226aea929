package allocrunner

import (
	"cmp"
	"fmt"
	"slices"
	"sync/atomic"
	"time"

	"google.golang.org/protobuf/types/known/timestamppb"

	"muster/internal/base/textfmt"
)

// taskGroup is the tasks of one alloc, and what holds for them together. The other
// parts of a runner see the alloc through it.
type taskGroup struct {
	config *Config
	loop   *eventLoop
	alloc  *Alloc // as of this pass of the loop
	tasks  []*taskRunner
	ports  *portWatch

	failure      string                 // why the alloc fails, once something has made it
	declined     string                 // why the node gives the alloc up for a port, once it does
	leaseExpired atomic.Bool            // the node was out of touch for longer than the alloc's limit
	eviction     *eviction              // nil unless the alloc has filled the disk
	firstStart   *timestamppb.Timestamp // of any task
	firstStop    time.Time              // of any task, once the alloc is ending or the host is going down

	shutdownBegan time.Time // zero unless the host is going down
	checkpoint    func()    // puts the tasks' progress on disk
}

func (g *taskGroup) any(is func(*taskRunner) bool) bool { return slices.ContainsFunc(g.tasks, is) }

// task returns the task of that name, or nil.
func (g *taskGroup) task(name string) *taskRunner {
	for _, t := range g.tasks {
		if t.name == name {
			return t
		}
	}
	return nil
}

// ending reports whether the alloc is on its way to its end, whatever its tasks do.
func (g *taskGroup) ending() bool {
	return g.alloc.Stopping || g.failure != "" || g.declined != "" || g.leaseExpired.Load()
}

// urgent reports whether all tasks are to stop at once and none is to start, not even a poststop task.
func (g *taskGroup) urgent() bool { return g.leaseExpired.Load() || g.eviction != nil }

// finding reports whether a driver has yet to say what has become of a task.
func (g *taskGroup) finding() bool {
	return g.any(func(t *taskRunner) bool { return t.phase == phaseFinding })
}

// advance moves every task as far as it can go without waiting.
func (g *taskGroup) advance(now time.Time, mayStart bool) {
	// A task that ends may be what another was waiting for.
	for again := true; again; {
		again = false
		for _, t := range g.tasks {
			if t.advance(now, mayStart) {
				again = true
			}
		}
	}
}

// fail makes the alloc fail because of how a task has ended. The first cause is kept.
func (g *taskGroup) fail(t *taskRunner) { g.failure = cmp.Or(g.failure, t.lastCause()) }

// resumeFailure works out again why a restored alloc fails, if it does.
func (g *taskGroup) resumeFailure() {
	for _, t := range g.tasks {
		if t.failed() {
			g.failure = t.lastCause()
		}
	}
}

// limitRunTime makes the alloc fail once it has run for its max_run_duration.
func (g *taskGroup) limitRunTime(now time.Time) {
	limit := g.alloc.Group.MaxRunDuration.AsDuration()
	if limit == 0 || g.firstStart == nil || g.ending() || !g.any((*taskRunner).unfinished) {
		return
	}
	if g.loop.dueOrWake(g.firstStart.AsTime().Add(limit), now) {
		g.failure = fmt.Sprintf("ran longer than the max_run_duration of %s", textfmt.Duration(limit))
	}
}

// mayHaveRunBefore reports whether work that this runner has not begun may have been done, here
// or elsewhere, in the time that a restore of the cluster has undone. Such work must not start.
func (g *taskGroup) mayHaveRunBefore() bool {
	if g.firstStart != nil {
		return false
	}
	return g.alloc.Spent || g.alloc.Run.GetSealed()
}

// shutdownDelay returns what is left of the group's shutdown_delay for a task that is
// stopped now. The delay passes once, however many tasks stop one after another.
func (g *taskGroup) shutdownDelay(now time.Time) time.Duration {
	if !g.ending() && !g.shuttingDown() {
		return 0
	}
	g.firstStop = cmp.Or(g.firstStop, now)
	return max(0, g.alloc.groupShutdownDelay()-now.Sub(g.firstStop))
}
