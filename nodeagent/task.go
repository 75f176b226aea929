package nodeagent

import (
	"cmp"
	"fmt"
	"math/rand/v2"
	"slices"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"muster/internal/base/textfmt"
	"muster/nodeagent/internal/driver"
	"muster/pb"
)

// shortestRestart keeps a task with no restart delay from spinning.
const shortestRestart = 100 * time.Millisecond

// phase is what the runner is doing about a task's process.
type phase int

const (
	idle     phase = iota // there is none
	unknown               // an earlier agent may have started one
	finding               // its driver is looking for it
	asking                // one is being prepared and started
	up                    // it runs
	stopping              // it has been told to stop
)

type task struct {
	status   *pb.TaskStatus
	progress *pb.TaskProgress
	phase    phase
	bounce   *bounce
	deferred *bounce // waits for the alloc's turn

	// These are for a task with templates.
	templates *templates
	unfollow  func() // ends their following, while it runs
	stale     string // why it runs with files that are not current

	// These are for the phase of asking.
	asked   time.Time
	waiting string // what the start waits for
	abandon func() // gives it up, unless the process is under way
}

// bounce is a reason to stop a task and start it again.
type bounce struct {
	cause   string
	reason  string // for the leader's event, if it waits for a turn
	planned bool   // it is no failure, so the restart policy has no say
}

func newTask(name string, from *pb.AllocProgress, recovered bool) *task {
	t := &task{status: &pb.TaskStatus{Name: name, State: pb.TaskStatus_pending}, progress: &pb.TaskProgress{Attempt: 1}}
	for _, s := range from.GetStatus().GetTasks() {
		if s.Name == name {
			t.status, t.progress = proto.CloneOf(s), proto.CloneOf(from.Tasks[name])
		}
	}
	if recovered && t.unfinished() {
		t.phase = unknown
	}
	return t
}

func (t *task) failed() bool {
	state := t.status.State
	return state == pb.TaskStatus_failed || state == pb.TaskStatus_unstartable || state == pb.TaskStatus_lost
}

func (t *task) unfinished() bool {
	return !t.failed() && t.status.State != pb.TaskStatus_stopped && t.status.State != pb.TaskStatus_complete
}

// pause returns how long the task waits before its restart.
func (t *task) pause() time.Duration {
	pause := pb.AsTime(t.progress.StartAt).Sub(pb.AsTime(t.status.Since))
	if pause > time.Second {
		return pause.Round(time.Second)
	}
	return max(0, pause).Round(10 * time.Millisecond)
}

func (t *task) enter(state pb.TaskStatus_State, at time.Time) {
	t.status.State, t.status.Since, t.status.Pid, t.status.Address = state, pb.Time(at), 0, ""
}

func (r *runner) ref(t *task) *pb.TaskRef {
	return &pb.TaskRef{Alloc: r.current.Alloc, Task: t.status.Name}
}

func (r *runner) task(name string) *task {
	return r.tasks[slices.IndexFunc(r.tasks, func(t *task) bool { return t.status.Name == name })]
}

func (r *runner) spec(t *task) *pb.Task { return r.current.group.Task(t.status.Name) }

func (r *runner) driver(t *task) taskDriver { return r.agent.drivers.of(r.spec(t)) }

// advance is the one place where a task is moved a step. It reports whether
// that has ended the task, which others may have been waiting for.
func (r *runner) advance(t *task, now time.Time) (ended bool) {
	unwanted := r.unwanted(t)
	switch {
	case t.phase == unknown:
		ref, d := r.ref(t), r.driver(t)
		r.follow(t, finding, func() (*pb.Process, error) { return d.Find(r.ctx, ref) })
	case t.phase == asking && unwanted:
		t.abandon()
	case t.phase == up && (unwanted && r.turnToStop(t) || !unwanted && t.bounce != nil):
		r.stop(t, now)
	case t.phase != idle || !t.unfinished():
	case unwanted:
		t.enter(pb.TaskStatus_stopped, now)
		return true
	case r.barred():
		r.forgo(t, now)
		return true
	case r.mayStart && r.turnToStart(t) && r.due(pb.AsTime(t.progress.StartAt), now):
		r.follow(t, asking, r.newStart(t, now).run)
	}
	return false
}

// follow gets hold of the task's process through get, and then waits for its end.
func (r *runner) follow(t *task, meanwhile phase, get func() (*pb.Process, error)) {
	t.phase = meanwhile
	ref, attempt, d := r.ref(t), t.progress.Attempt, r.driver(t)
	r.helpers.Go(func() {
		process, err := get()
		r.agent.rush.Yield()
		if err == nil && process.GetAttempt() < attempt {
			r.post(r.ctx, func() { t.phase, t.waiting = idle, "" })
			return
		}
		if err == nil && process.Exit == nil {
			running := process
			r.post(r.ctx, func() { r.started(t, running) })
			process, err = d.Wait(r.ctx, ref)
		}
		if err != nil {
			process = &pb.Process{Exit: &pb.Exit{How: &pb.Exit_StartError{StartError: causeOf(err)}}}
		}
		r.post(r.ctx, func() { r.exited(t, process, time.Now()) })
	})
}

func causeOf(err error) string { return textfmt.Clip(status.Convert(err).Message(), 300) }

func (r *runner) started(t *task, p *pb.Process) {
	r.firstStart = cmp.Or(r.firstStart, p.Started)
	t.phase, t.waiting, t.progress.Attempt, t.progress.StartAt = up, "", p.Attempt, nil
	t.enter(pb.TaskStatus_running, p.Started.AsTime())
	t.status.Pid, t.status.Address, t.status.Restarts = p.Pid, p.Address, p.Attempt-1
	r.followTemplates(t)
}

// restart has a task stopped and started again, if it runs.
func (t *task) restart(b bounce) {
	if t.phase == up && t.bounce == nil {
		t.bounce = &b
	}
}

// signal sends a signal, by its name, to a task that runs.
func (r *runner) signal(t *task, name string) {
	if t.phase != up {
		return
	}
	req, d := &pb.SignalRequest{Ref: r.ref(t), Signal: uint32(unix.SignalNum(name))}, r.driver(t)
	r.helpers.Go(func() {
		if err := d.Signal(r.ctx, req); err != nil && r.ctx.Err() == nil {
			r.agent.Log.Warn("cannot signal a task", "alloc", req.Ref.Alloc, "task", req.Ref.Task, "error", err)
		}
	})
}

func (r *runner) stop(t *task, now time.Time) {
	t.phase = stopping
	spec, d, grace := r.spec(t), r.driver(t), r.current.Grace
	req := &pb.StopRequest{
		Ref: r.ref(t), Attempt: t.progress.Attempt, Signal: uint32(unix.SignalNum(spec.KillSignal)),
		Timeout: cmp.Or(grace.GetKillTimeouts()[spec.Name], spec.KillTimeout),
	}
	delay := cmp.Or(grace.GetShutdownDelays()[spec.Name], spec.ShutdownDelay).AsDuration()
	if r.ending() { // the group's delay passes once, however many tasks stop in turn
		r.firstStop = cmp.Or(r.firstStop, now)
		delay += max(0, cmp.Or(grace.GetGroupShutdownDelay(), r.current.group.ShutdownDelay).AsDuration()-now.Sub(r.firstStop))
	}
	withdrawal := r.withdrawal()
	r.helpers.Go(func() {
		r.agent.awaitWithdrawal(r.ctx, withdrawal)
		select {
		case <-time.After(delay):
			_ = d.Stop(r.ctx, req) // follow sees the result
		case <-r.ctx.Done():
		}
	})
}

// exited applies the restart policy.
func (r *runner) exited(t *task, p *pb.Process, now time.Time) {
	spec, bounced := r.spec(t), cmp.Or(t.bounce, &bounce{})
	batch := r.current.spec.Batch() && !spec.Lifecycle.GetSidecar()
	// Work that ended by itself has its result, even if it was about to be stopped.
	byItself := (batch || spec.Transient()) && t.phase != stopping && !p.Exit.CutOff
	planned := bounced.planned && t.phase == stopping
	t.phase, t.bounce, t.deferred, t.waiting, t.stale = idle, nil, nil, "", ""
	if t.unfollow != nil {
		t.unfollow()
	}
	t.progress.Attempt = max(t.progress.Attempt, p.Attempt) + 1
	t.status.Restarts, r.firstStart = t.progress.Attempt-2, cmp.Or(r.firstStart, p.Started)
	if !spec.Transient() {
		r.health.reset()
	}
	if p.Exit.CutOff {
		r.cutOff.Store(true)
	}
	switch code := exitCode(p.Exit); {
	case byItself && code != nil && *code == 0:
		t.status.ExitCode = code
		t.enter(pb.TaskStatus_complete, now)
		return
	case r.unwanted(t) && !byItself:
		t.enter(pb.TaskStatus_stopped, now)
		return
	}

	t.status.Cause, t.status.ExitCode = cmp.Or(bounced.cause, describeExit(p.Exit, spec)), exitCode(p.Exit)
	var at time.Time
	switch {
	case p.Exit.GetStartError() != "":
		// Trying again here would meet the same; another node may not.
		t.enter(pb.TaskStatus_unstartable, now)
		r.failure = cmp.Or(r.failure, r.describe(t))
		return
	case p.Exit.GetUnseen() && batch:
		// It may have done its work, so it is not for the node to do it again.
		t.enter(pb.TaskStatus_lost, now)
		r.failure = cmp.Or(r.failure, r.describe(t))
		return
	case r.unwanted(t):
	case planned:
		at = now
	case p.Exit.GetUnseen() && !p.Exit.OutOfMemory && bounced.cause == "":
		at = now // most likely a reboot, which is not the task's fault
	default:
		at = nextStart(restartPolicy(spec), t.progress, now)
	}
	if at.IsZero() {
		t.enter(pb.TaskStatus_failed, now)
		r.failure = cmp.Or(r.failure, r.describe(t))
		return
	}
	t.enter(pb.TaskStatus_restarting, now)
	t.progress.StartAt = pb.Time(at)
}

// nextStart counts a restart, and returns its time, or zero if there is to be none.
func nextStart(policy *pb.Restart, p *pb.TaskProgress, now time.Time) time.Time {
	end := pb.AsTime(p.IntervalStart).Add(policy.Interval.AsDuration())
	if !now.Before(end) {
		p.IntervalStart, p.IntervalRestarts, end = pb.Time(now), 0, now.Add(policy.Interval.AsDuration())
	}
	delay := max(policy.Delay.AsDuration(), shortestRestart)
	at := now.Add(delay + rand.N(delay/4))
	switch p.IntervalRestarts++; {
	case p.IntervalRestarts <= policy.Attempts:
		return at
	case policy.Mode == pb.Restart_fail:
		return time.Time{}
	case end.After(at):
		return end
	default:
		return at
	}
}

func describeExit(exit *pb.Exit, spec *pb.Task) string {
	if _, clean := exit.How.(*pb.Exit_Code); exit.OutOfMemory && (!clean || exit.GetCode() != 0) {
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
		return "ended with an unknown result, after a reboot or a restart of " + parentOf(spec)
	}
}

func parentOf(spec *pb.Task) string {
	if spec.GetDocker() != nil {
		return "the Docker engine"
	}
	return "the keeper"
}

// exitCode returns the code as a shell would give it, if there is one.
func exitCode(exit *pb.Exit) *int32 {
	switch how := exit.How.(type) {
	case *pb.Exit_Code:
		return new(how.Code)
	case *pb.Exit_Signal:
		return new(128 + int32(how.Signal))
	}
	return nil
}
