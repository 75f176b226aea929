package allocrunner

import (
	"cmp"
	"context"
	"fmt"
	"time"

	"golang.org/x/sys/unix"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/durationpb"

	"muster/nodeagent/internal/driver"
	"muster/pb"
)

// phase is what a taskRunner is doing about its task's process.
type phase int

const (
	phaseIdle     phase = iota // there is no process
	phaseUnknown               // an earlier agent may have started one
	phaseFinding               // the driver is looking for it
	phaseStarting              // one is being prepared and started
	phaseRunning               // it runs
	phaseStopping              // it has been told to stop
)

// taskRunner starts, stops and restarts one task.
type taskRunner struct {
	name     string
	driver   driver.Handle
	group    *taskGroup
	hooks    *hookList
	services *serviceSet

	status   *pb.TaskStatus
	progress *pb.TaskProgress
	phase    phase
	crashes  crashStreak

	// These are for phaseStarting.
	startBegan  time.Time
	waitingFor  string             // what the start waits for, if anything
	heldBack    bool               // that is the host, so the wait is not held against the alloc
	cancelStart context.CancelFunc // gives the start up, unless the driver has been told to start

	// These are for a task that runs, and are cleared when it exits.
	restart       *restart // is to be carried out now
	queuedRestart *restart // waits for the leader's grant
	warning       string   // says what is amiss, although the task runs
	draining      bool     // it waits out its shutdown_delay for a shutdown of the host
	cancelHelpers []context.CancelFunc
}

// restart is a reason to stop a task and start it again.
type restart struct {
	cause   string // for the task's status
	reason  string // for the leader's event, if it waits for a grant
	planned bool   // it is no failure, so the restart policy has no say
}

// resume sets the task's first state, from what an earlier agent has saved if there is any.
func (t *taskRunner) resume(saved *pb.AllocProgress, restored bool) {
	t.status = &pb.TaskStatus{Name: t.name, State: pb.TaskStatus_pending}
	t.progress = &pb.TaskProgress{Attempt: 1}
	for _, status := range saved.GetStatus().GetTasks() {
		if status.Name == t.name {
			t.status = proto.CloneOf(status)
			t.progress = proto.CloneOf(saved.Tasks[t.name])
		}
	}
	if restored && t.unfinished() {
		t.phase = phaseUnknown
	}
}

func (t *taskRunner) spec() *pb.Task { return t.group.alloc.Group.Task(t.name) }

func (t *taskRunner) ref() *pb.TaskRef { return &pb.TaskRef{Alloc: t.group.alloc.ID(), Task: t.name} }

func (t *taskRunner) complete() bool { return t.status.State == pb.TaskStatus_complete }

func (t *taskRunner) failed() bool {
	state := t.status.State
	return state == pb.TaskStatus_failed || state == pb.TaskStatus_unstartable || state == pb.TaskStatus_lost
}

// unfinished reports whether the task runs or may yet run.
func (t *taskRunner) unfinished() bool {
	return !t.failed() && !t.complete() && t.status.State != pb.TaskStatus_stopped
}

func (t *taskRunner) setState(state pb.TaskStatus_State, since time.Time) {
	t.status.State = state
	t.status.Since = pb.Time(since)
	t.status.Pid = 0
	t.status.Address = ""
	t.status.RestartAt = nil
}

// label says which task a text is about, if the alloc has several.
func (t *taskRunner) label(text string) string {
	if len(t.group.tasks) > 1 {
		return fmt.Sprintf("task %s: %s", t.name, text)
	}
	return text
}

// lastCause says how the task last ended.
func (t *taskRunner) lastCause() string { return t.label(t.status.Cause) }

// advance is the one place where a task is moved a step. It reports whether that has ended the task.
func (t *taskRunner) advance(now time.Time, gateOpen bool) (ended bool) {
	switch t.phase {
	case phaseUnknown:
		t.find()
	case phaseIdle:
		return t.advanceIdle(now, gateOpen)
	case phaseStarting:
		if !t.group.wants(t) || t.group.shuttingDown() {
			t.cancelStart()
		}
	case phaseRunning:
		t.settle(now)
		t.advanceRunning(now)
	case phaseFinding, phaseStopping:
		// A helper will post what comes of it.
	}
	return false
}

func (t *taskRunner) advanceIdle(now time.Time, gateOpen bool) (ended bool) {
	g := t.group
	if !t.unfinished() {
		return false
	}
	if !g.wants(t) {
		t.setState(pb.TaskStatus_stopped, now)
		return true
	}
	if g.mayHaveRunBefore() {
		t.skip(now)
		return true
	}

	if gateOpen && g.mayStart(t) && g.loop.dueOrWake(pb.AsTime(t.progress.StartAt), now) {
		t.start(now)
	}
	return false
}

func (t *taskRunner) advanceRunning(now time.Time) {
	switch g := t.group; {
	case t.progress.Interrupted: // by an earlier agent, which did not see the end of it
		t.interrupt()
	case g.shuttingDown() && !g.urgent():
		if !t.draining && g.mayStopForShutdown(t) {
			t.stopForShutdown(now)
		}
	case t.shouldStop():
		t.stop(now)
	}
}

// skip ends a task that must not start, because it may have run in a time that a restore has undone.
func (t *taskRunner) skip(now time.Time) {
	if !t.group.alloc.Job.Batch() {
		t.setState(pb.TaskStatus_stopped, now)
		return
	}
	t.setState(pb.TaskStatus_lost, now)
	t.status.Cause = "it was unfinished in the state that was restored, and may have run since"
	t.group.failure = t.lastCause()
}

// find asks the driver for a process that an earlier agent may have started.
func (t *taskRunner) find() {
	t.phase = phaseFinding
	ctx, ref := t.group.loop.ctx, t.ref()
	t.follow(func() (*pb.Process, error) { return t.driver.Find(ctx, ref) })
}

// start makes the task's next attempt.
func (t *taskRunner) start(now time.Time) {
	loop := t.group.loop
	ctx, cancel := context.WithCancel(loop.ctx)
	t.phase = phaseStarting
	t.startBegan = now
	t.heldBack = false
	t.cancelStart = cancel

	a := &attempt{taskSnapshot: t.snapshot(), number: t.progress.Attempt}
	a.showWaiting = func(what string) {
		loop.post(ctx, func() { t.waitingFor = what })
	}
	a.showHeldBack = func(held bool) {
		loop.post(ctx, func() { t.heldBack = held })
	}
	t.follow(func() (*pb.Process, error) {
		defer cancel()
		return a.run(ctx, loop.ctx, t.hooks)
	})
}

// follow has a helper get the task's process, and then wait for it to exit. If get returns
// no process, or that of an earlier attempt, the task goes back to phaseIdle.
func (t *taskRunner) follow(get func() (*pb.Process, error)) {
	config, loop, alloc := t.group.config, t.group.loop, t.group.alloc
	ref, number, output := t.ref(), t.progress.Attempt, t.output()
	loop.helpers.Go(func() {
		process, err := get()
		// Other tasks that are due start before this one is reported.
		config.Starts.Yield()

		if err == nil && process.GetAttempt() < number {
			loop.post(loop.ctx, func() {
				t.phase = phaseIdle
				t.waitingFor = ""
			})
			return
		}
		if err == nil && process.Exit == nil {
			running := process
			loop.post(loop.ctx, func() { t.started(running) })
			process, err = t.driver.Wait(loop.ctx, ref)
		}
		if err != nil {
			process = &pb.Process{Exit: &pb.Exit{How: &pb.Exit_StartError{StartError: driver.Cause(err)}}}
		}
		process = output.commit(process, config.BootTime)
		if port := t.heldPortAtExit(alloc, process.Exit); port != nil {
			loop.post(loop.ctx, func() { t.exitedWithout(port, process, config.Clock.Now()) })
			return
		}
		loop.post(loop.ctx, func() { t.exited(process, config.Clock.Now()) })
	})
}

// started takes note of a process that has been started or adopted.
func (t *taskRunner) started(p *pb.Process) {
	t.group.firstStart = cmp.Or(t.group.firstStart, p.Started)
	t.phase = phaseRunning
	t.waitingFor = ""
	t.progress.Attempt = p.Attempt
	t.progress.StartAt = nil

	t.setState(pb.TaskStatus_running, p.Started.AsTime())
	t.status.Pid = p.Pid
	t.status.Address = p.Address
	t.status.Restarts = p.Attempt - 1

	if !t.group.shuttingDown() {
		t.hooks.taskStarted(t)
	}
}

// whileRunning runs work in a helper, with a context that ends when the task's process exits.
func (t *taskRunner) whileRunning(work func(context.Context)) {
	ctx, cancel := context.WithCancel(t.group.loop.ctx)
	t.cancelHelpers = append(t.cancelHelpers, cancel)
	t.group.loop.helpers.Go(func() { work(ctx) })
}

// restartable reports whether the task runs, with no restart under way.
func (t *taskRunner) restartable() bool { return t.phase == phaseRunning && t.restart == nil }

// restartNow has the task stopped and started again, if it is restartable.
func (t *taskRunner) restartNow(r restart) {
	if t.restartable() {
		t.restart = &r
	}
}

// signal sends the signal of that name, if the task runs.
func (t *taskRunner) signal(name string) {
	if t.phase != phaseRunning {
		return
	}
	loop, log := t.group.loop, t.group.config.Log
	req := &pb.SignalRequest{Ref: t.ref(), Signal: signalNumber(name)}
	loop.helpers.Go(func() {
		if err := t.driver.Signal(loop.ctx, req); err != nil && loop.ctx.Err() == nil {
			log.Warn("cannot signal a task", "alloc", req.Ref.Alloc, "task", req.Ref.Task, "error", err)
		}
	})
}

// signalNumber returns zero for no name, which leaves the choice to the driver.
func signalNumber(name string) uint32 { return uint32(unix.SignalNum(name)) }

func (t *taskRunner) shouldStop() bool {
	if t.group.wants(t) {
		return t.restart != nil
	}
	return t.group.mayStop(t)
}

// stop withdraws the task's services, waits out its shutdown_delay, and has the driver stop it.
func (t *taskRunner) stop(now time.Time) {
	t.phase = phaseStopping
	loop, drain, req := t.group.loop, t.drain(now), t.stopRequest()
	loop.helpers.Go(func() {
		if drain(loop.ctx) {
			_ = t.driver.Stop(loop.ctx, req) // the helper that follows the process sees the result
		}
	})
}

// drain returns a function for a helper, which waits for the withdrawal of the task's services, for the ingress's
// requests to them, and then for its shutdown_delay. That reports whether it got so far before its context ended.
func (t *taskRunner) drain(now time.Time) func(context.Context) bool {
	config, withdrawal := t.group.config, t.services.withdrawal()
	delay := t.group.alloc.shutdownDelay(t.name) + t.group.shutdownDelay(now)
	requests := t.services.ingressBarrier()
	if t.group.eviction != nil {
		delay = 0
		requests = nil
	}
	return func(ctx context.Context) bool {
		if withdrawal != nil {
			config.Agent.AwaitWithdrawal(ctx, withdrawal)
		}
		if requests != nil {
			config.Agent.AwaitRequests(ctx, requests)
		}
		select {
		case <-config.Clock.After(delay):
			return true
		case <-ctx.Done():
			return false
		}
	}
}

func (t *taskRunner) stopRequest() *pb.StopRequest {
	timeout := t.group.alloc.killTimeout(t.name)
	if t.group.eviction != nil {
		timeout = min(timeout, evictionGrace)
	}
	return &pb.StopRequest{
		Ref:     t.ref(),
		Attempt: t.progress.Attempt,
		Signal:  signalNumber(t.spec().KillSignal),
		Timeout: durationpb.New(timeout),
	}
}
