package docker

import (
	"cmp"
	"context"
	"fmt"
	"os"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/containerd/errdefs"
	"github.com/moby/moby/api/types/container"
	"github.com/moby/moby/client"
	"golang.org/x/sys/unix"
	"google.golang.org/protobuf/proto"

	"muster/internal/base/loop"
	"muster/internal/base/recordfile"
	"muster/internal/base/textfmt"
	"muster/nodeagent/internal/driver"
	"muster/nodeagent/internal/keeper"
	"muster/pb"
)

// lostByEngine is the exit code that an engine makes up for a container whose end it did not see.
const lostByEngine = 255

// attempt is one container of a task. One goroutine takes it from start to
// end, and others see it only through record and the channels.
type attempt struct {
	*Driver
	key    driver.Key
	record atomic.Pointer[pb.Container] // replaced, never changed

	started chan struct{} // closed when the record has a start or an exit
	ended   chan struct{} // closed when the exit is on disk
}

// refusal is how a start ends that has failed. An engine that is shutting down
// fails in many ways, so only what it finds invalid is taken for final.
func refusal(err error) *pb.Exit {
	cause := textfmt.Clip("cannot start the container: "+said(err), 300)
	if unanswered(err) || errdefs.IsInternal(err) || errdefs.IsUnavailable(err) || errdefs.IsConflict(err) || errdefs.IsNotFound(err) {
		return &pb.Exit{How: &pb.Exit_Setback{Setback: cause}}
	}
	return &pb.Exit{How: &pb.Exit_StartError{StartError: cause}}
}

// supervise takes on an attempt, which it first starts if t is set. The caller holds d.mu.
func (d *Driver) supervise(record *pb.Container, t *driver.Task) *attempt {
	a := &attempt{Driver: d, key: driver.KeyOf(record.Process.Ref), started: make(chan struct{}), ended: make(chan struct{})}
	a.record.Store(record)
	d.tasks[a.key] = a
	begun := sync.OnceFunc(func() { close(a.started) })
	if record.Process.Exit != nil {
		begun()
		close(a.ended)
		return a
	}
	d.workers.Go(func() {
		exit := a.run(t, begun)
		if d.life.Err() != nil {
			return
		}
		a.save(func(r *pb.Container) {
			p := r.Process
			if p.Exit = cmp.Or(exit, driver.Unseen()); exit == nil {
				p.Attempt-- // it never ran, so its number is free again
			}
			p.Exit.Time = pb.Time(time.Now())
		})
		_ = os.Remove(a.markPath())
		close(a.ended)
		begun()
		if id := a.id(); id != "" {
			_ = remove(d.life, d.engine, id) // else it goes as a stray
		}
	})
	return a
}

func (a *attempt) id() string { return a.record.Load().Id }

func (a *attempt) hasEnded() bool {
	select {
	case <-a.ended:
		return true
	default:
		return false
	}
}

// await returns the attempt's process once it has reached a stage.
func (a *attempt) await(ctx context.Context, stage <-chan struct{}) (*pb.Process, error) {
	select {
	case <-stage:
		return proto.CloneOf(a.record.Load().Process), nil
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}

// save shows a change even if the disk fails, since hiding what has happened would be worse.
func (a *attempt) save(change func(*pb.Container)) {
	record := proto.CloneOf(a.record.Load())
	change(record)
	if err := a.records.Write(recordfile.Put(a.key.String(), record)); err != nil {
		a.Log.Error("cannot record a container", "task", a.key, "error", err)
	}
	a.record.Store(record)
}

// run returns how the attempt ended, or nil if an earlier agent made its container and never started it.
func (a *attempt) run(t *driver.Task, begun func()) *pb.Exit {
	var failed *pb.Exit
	if t != nil {
		if failed = a.create(t); failed != nil {
			return failed
		}
		// This is never given up or repeated: a second start could run a container that has just ended.
		if _, err := a.engine.ContainerStart(a.life, a.id(), client.ContainerStartOptions{}); err != nil {
			failed = refusal(err)
		}
	}
	c, err := a.inspect()
	for err == nil && startOf(c).IsZero() && c.State.Status != container.StateDead {
		a.save(func(r *pb.Container) { r.Unstarted = true })
		// Unforced, so that it fails if a start that was still on its way has got there.
		if _, err = a.engine.ContainerRemove(a.life, a.id(), client.ContainerRemoveOptions{RemoveVolumes: true}); err != nil {
			loop.Sleep(a.life, 100*time.Millisecond)
		}
		c, err = a.inspect()
	}
	switch unstarted := a.record.Load().Unstarted; {
	case unstarted && (err != nil || startOf(c).IsZero()):
		return failed
	case err != nil:
		return cmp.Or(failed, driver.Unseen())
	case unstarted:
		a.save(func(r *pb.Container) { r.Unstarted = false })
	}
	record := proto.CloneOf(a.record.Load())
	record.StopSignal = signalNumber(c.Config.StopSignal)
	record.Process.Started, record.Process.Pid = pb.Time(startOf(c)), uint32(c.State.Pid)
	record.Process.Address = cmp.Or(record.Process.Address, addressOf(c))
	a.record.Store(record)
	return a.watch(c, t == nil, begun)
}

// create has the container's id on disk before it can be started.
func (a *attempt) create(t *driver.Task) *pb.Exit {
	ctx, cancel := context.WithTimeout(a.life, callPatience)
	defer cancel()
	record := proto.CloneOf(a.record.Load())
	options, err := a.describe(ctx, t, record)
	if err == nil {
		record.Id, err = a.createAnew(ctx, options)
	}
	if err != nil {
		return refusal(err)
	}
	a.record.Store(record)
	_ = os.Remove(a.markPath())
	if err := a.records.Write(recordfile.Put(a.key.String(), record)); err != nil {
		return refusal(err)
	}
	// An agent that was frozen may ask long after it looked, when a replacement already runs.
	if t.Tether != nil && keeper.LeaseAge(a.DataDir) >= t.Tether.Limit.AsDuration() {
		return &pb.Exit{CutOff: true}
	}
	return nil
}

// createAnew replaces a container of that name, which can only be one that was never put on record.
func (d *Driver) createAnew(ctx context.Context, options client.ContainerCreateOptions) (string, error) {
	created, err := d.createContainer(ctx, options)
	// An earlier agent's call may still be making it, and then it cannot be removed yet.
	for wait := time.Millisecond; errdefs.IsConflict(err) && strings.Contains(err.Error(), options.Name) && loop.Sleep(ctx, wait); wait = min(2*wait, time.Second) {
		_ = remove(ctx, d.engine, options.Name)
		created, err = d.createContainer(ctx, options)
	}
	for _, warning := range created.Warnings {
		d.Log.Warn("the Docker engine has a warning", "container", options.Name, "warning", warning)
	}
	return created.ID, err
}

// inspect waits for the engine. It fails only if the container is gone, or the driver closed.
func (a *attempt) inspect() (c container.InspectResponse, err error) {
	err = persist(a.life, func(ctx context.Context) error {
		result, err := a.engine.ContainerInspect(ctx, a.id(), client.ContainerInspectOptions{})
		c = result.Container
		return err
	})
	return c, err
}

func startOf(c container.InspectResponse) time.Time {
	at, _ := time.Parse(time.RFC3339Nano, c.State.StartedAt)
	return at
}

// watch returns when the container has ended and its output has been copied.
func (a *attempt) watch(c container.InspectResponse, blind bool, begun func()) *pb.Exit {
	ctx, cancel := context.WithCancel(a.life)
	var helpers sync.WaitGroup
	defer helpers.Wait()
	defer cancel()
	output := a.openOutput(c.Config.Tty)
	var cutOff atomic.Bool
	var waited *container.WaitResponse
	var err error
	if c.State.Running {
		if !a.guard(ctx) {
			helpers.Go(func() { a.holdToTether(ctx, &cutOff) })
		}
		helpers.Go(func() { output.follow(ctx) })
		helpers.Go(func() { a.dieWithBridge(ctx) })
		begun()
	}
	for err == nil && c.State.Running {
		if waited = a.awaitExit(ctx, a.id()); waited == nil {
			loop.Sleep(ctx, 100*time.Millisecond)
		}
		blind = waited == nil
		c, err = a.inspect()
	}
	cancel()
	helpers.Wait()
	output.finish(a.life)

	exit := driver.Unseen()
	switch {
	case err == nil && (!blind || c.State.ExitCode != lostByEngine):
		exit.How, exit.OutOfMemory = &pb.Exit_Code{Code: int32(c.State.ExitCode)}, c.State.OOMKilled
	case waited != nil: // someone has removed it since
		exit.How = &pb.Exit_Code{Code: int32(waited.StatusCode)}
	}
	exit.CutOff = cutOff.Load() || a.cutOffByKeeper()
	return exit
}

// awaitExit returns nil if the engine has not seen the wait through.
func (d *Driver) awaitExit(ctx context.Context, id string) *container.WaitResponse {
	wait := d.engine.ContainerWait(ctx, id, client.ContainerWaitOptions{Condition: container.WaitConditionNotRunning})
	select {
	case result := <-wait.Result:
		if result.Error == nil {
			return &result
		}
	case <-wait.Error:
	}
	return nil
}

// signal takes zero for the image's stop signal.
func (a *attempt) signal(ctx context.Context, signal uint32) error {
	return persist(ctx, func(ctx context.Context) error {
		_, err := a.engine.ContainerKill(ctx, a.id(), client.ContainerKillOptions{Signal: fmt.Sprint(cmp.Or(signal, a.record.Load().StopSignal))})
		if errdefs.IsConflict(err) || errdefs.IsInvalidArgument(err) { // it has ended, or no retry would help
			return nil
		}
		return err
	})
}

func (a *attempt) stop(ctx context.Context, signal uint32, timeout time.Duration) {
	_ = a.signal(ctx, signal) // watch sees the result
	select {
	case <-time.After(timeout):
		_ = a.signal(ctx, uint32(unix.SIGKILL))
	case <-a.ended:
	case <-ctx.Done():
	}
}

// signalNumber reads an image's STOPSIGNAL.
func signalNumber(name string) uint32 {
	const realTime = 34
	name = strings.TrimPrefix(strings.ToUpper(name), "SIG")
	if offset, ok := strings.CutPrefix(name, "RTMIN"); ok {
		n, _ := strconv.Atoi(offset)
		return uint32(realTime + n)
	}
	n, _ := strconv.ParseUint(name, 10, 6)
	return cmp.Or(uint32(n), uint32(unix.SignalNum("SIG"+name)), uint32(unix.SIGTERM))
}
