package allocrunner

import (
	"context"
	"sync"
	"sync/atomic"
	"time"

	"muster/pb"
)

// Runner runs one alloc.
type Runner struct {
	latest     atomic.Pointer[Alloc]    // the loop takes it up at its next pass
	evictedFor atomic.Pointer[Eviction] // likewise; nil unless the alloc is evicted
	ended      context.Context          // done once the alloc's end has been reported
	markEnded  context.CancelFunc

	restored    bool // an earlier agent had the alloc
	adopted     chan struct{}
	markAdopted func()

	stopped     chan struct{} // closed when no task has a process, or will have one under this agent
	markStopped func()

	loop     *eventLoop
	group    *taskGroup
	hooks    *hookList
	gate     *startGate
	health   *healthTracker
	restarts *restartRequests
	reporter *reporter
}

// New returns the runner of an alloc that is new to this node.
func New(config *Config, alloc *Alloc) *Runner { return newRunner(config, alloc, nil, false) }

// Restore returns the runner of an alloc that an earlier agent had. progress is what
// that agent last saved. It may be nil, and the drivers may have tasks even so.
func Restore(config *Config, alloc *Alloc, progress *pb.AllocProgress) *Runner {
	return newRunner(config, alloc, progress, true)
}

func newRunner(config *Config, alloc *Alloc, progress *pb.AllocProgress, restored bool) *Runner {
	saved := progress.GetStatus()
	loop := newEventLoop(config.Clock)
	group := &taskGroup{config: config, loop: loop, alloc: alloc, firstStart: saved.GetStarted()}
	group.ports = newPortWatch(group, restored)
	services := &serviceSet{group: group}
	health := newHealthTracker(group, saved)
	restarts := newRestartRequests(group, health, saved.GetInputRestart())
	hooks := newHookList(config, alloc, restarts, group.ports)
	gate := &startGate{group: group, created: config.Clock.Now()}

	for _, spec := range alloc.Group.Tasks {
		t := &taskRunner{name: spec.Name, driver: config.driverOf(spec), group: group, hooks: hooks, services: services}
		t.resume(progress, restored)
		group.tasks = append(group.tasks, t)
	}
	group.resumeFailure()

	ended, markEnded := context.WithCancel(context.Background())
	r := &Runner{
		ended:     ended,
		markEnded: markEnded,
		restored:  restored,
		adopted:   make(chan struct{}),
		stopped:   make(chan struct{}),
		loop:      loop,
		group:     group,
		hooks:     hooks,
		gate:      gate,
		health:    health,
		restarts:  restarts,
		reporter:  &reporter{group: group, gate: gate, health: health, services: services, restarts: restarts, saved: progress},
	}
	r.reporter.setReported(withoutTasksBefore(config.BootTime, saved))
	r.markAdopted = sync.OnceFunc(func() { close(r.adopted) })
	r.markStopped = sync.OnceFunc(func() { close(r.stopped) })
	group.checkpoint = func() { r.reporter.save(r.reporter.liveStatus(config.Clock.Now())) }
	r.latest.Store(alloc)
	return r
}

// InitialStatus returns what can be said of a restored alloc before its drivers
// have been asked, or nil if nothing. It must be called before Run.
func (r *Runner) InitialStatus() *pb.Status { return r.reporter.reported }

// Alloc returns the latest description of the alloc.
func (r *Runner) Alloc() *Alloc { return r.latest.Load() }

// Update gives the runner a newer description of its alloc. It does not block.
func (r *Runner) Update(alloc *Alloc) {
	r.latest.Store(alloc)
	r.loop.notify()
}

// CheckLease ends the alloc if a lease of that age is too old for it. The agent calls it
// before it renews the lease, since the alloc may have been replaced in the meantime.
func (r *Runner) CheckLease(age time.Duration) {
	alloc := r.Alloc()
	if limit := alloc.LeaseLimit(); alloc.Claimed && limit > 0 && age >= limit {
		r.group.leaseExpired.Store(true)
		r.loop.notify()
	}
}

// Adopted is closed once the reported status of a restored alloc says what is, and
// not what was. That takes no longer than FindTimeout.
func (r *Runner) Adopted() <-chan struct{} { return r.adopted }

// Run returns when the alloc has ended, or when ctx has, in which case its tasks go
// on. It starts no task before the runners in predecessors have ended.
func (r *Runner) Run(ctx context.Context, predecessors []*Runner) {
	defer r.markAdopted()
	defer r.markStopped()
	if r.restored {
		timeout := r.group.config.Clock.AfterFunc(FindTimeout, r.markAdopted)
		defer timeout.Stop()
		r.hooks.restore(r.group.alloc)
	}

	r.loop.start(ctx)
	r.gate.waitFor(predecessors)
	r.supervise()
	r.loop.stop()

	ended := ctx.Err() == nil && r.end(ctx)
	// No helper may be left to write what the hooks are about to remove.
	r.loop.helpers.Wait()
	if ended {
		r.hooks.destroy(ctx, endedAlloc{Alloc: r.group.alloc, recorded: r.reporter.endRecorded()})
	}
}

// supervise is the loop. It returns when all tasks have ended, or the agent is shutting down.
func (r *Runner) supervise() {
	for {
		now := r.group.config.Clock.Now()
		r.takeUpdate()
		r.takeEviction(now)
		r.group.noticeShutdown(now)

		gate := r.gate.check(now)
		if gate == gateNotDue {
			r.prime()
		}
		r.group.limitRunTime(now)
		r.restarts.applyGrant()
		r.group.advance(now, gate == gateOpen)
		r.group.blameEviction(now)
		if !r.group.any((*taskRunner).unfinished) {
			return
		}

		if r.health.evaluate(now, gate == gateOpen) {
			r.restarts.recovering = false
		}
		r.reporter.publish(now)
		if !r.group.finding() {
			r.markAdopted()
		}
		if r.group.shuttingDown() && !r.group.any((*taskRunner).active) {
			r.markStopped()
		}

		if !r.loop.sleep() {
			return
		}
	}
}

func (r *Runner) takeUpdate() {
	if old, next := r.group.alloc, r.Alloc(); next != old {
		r.group.alloc = next
		r.health.update(old)
		if next.Version != old.Version {
			r.group.updateOpenings()
		}
	}
}

// prime uses the wait for a due time to run the early hooks. If one fails, the start says why.
func (r *Runner) prime() {
	for _, t := range r.group.tasks {
		r.hooks.prime(r.loop.ctx, &attempt{taskSnapshot: t.snapshot()})
	}
}

// end releases what the alloc holds and reports its end. It returns false if the agent
// shut down first, which leaves both to the next agent.
func (r *Runner) end(ctx context.Context) bool {
	r.hooks.release(ctx, r.group.alloc)
	if ctx.Err() != nil {
		return false
	}

	r.group.clearIfEvicted(ctx)
	r.takeUpdate()
	r.reporter.publishEnd()
	r.markEnded()
	r.markAdopted()
	return true
}
