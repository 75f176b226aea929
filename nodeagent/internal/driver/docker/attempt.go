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
	"muster/pb"
)

// retryDelay is the pause before an attempt repeats a call that the engine has not seen through.
const retryDelay = 100 * time.Millisecond

// attempt is one container of a task. One goroutine takes it from its start to its
// end, and others see it only through record and the channels.
type attempt struct {
	*Driver
	key    driver.Key
	record atomic.Pointer[pb.Container] // is replaced, and never changed

	started     chan struct{} // closed when the record has a start or an exit
	markStarted func()
	ended       chan struct{} // closed when the exit is on disk
	witnessed   chan struct{} // closed when the transcript has all that it will get; nil if none is being made

	sent     sentSignals
	commands commandLog
}

// addAttempt makes a record its task's latest attempt, and supervises it. With t, it first
// starts the container. Without, the record is an earlier agent's. The caller holds d.mu.
func (d *Driver) addAttempt(record *pb.Container, t *driver.Task) *attempt {
	a := &attempt{Driver: d, key: driver.KeyOf(record.Process.Ref), started: make(chan struct{}), ended: make(chan struct{})}
	a.markStarted = sync.OnceFunc(func() { close(a.started) })
	a.record.Store(record)
	d.attempts[a.key] = a

	if record.Process.Exit != nil {
		a.markStarted()
		close(a.ended)
		return a
	}
	d.workers.Go(func() {
		exit := a.run(t)
		if d.ctx.Err() == nil { // if the driver is closing, the next agent takes over
			a.finish(exit)
		}
	})
	return a
}

func (a *attempt) containerID() string { return a.record.Load().Id }

func (a *attempt) process() *pb.Process { return a.record.Load().Process }

func (a *attempt) hasEnded() bool {
	select {
	case <-a.ended:
		return true
	default:
		return false
	}
}

// await returns a copy of the attempt's process once it has reached a stage, which is a.started or a.ended.
func (a *attempt) await(ctx context.Context, stage <-chan struct{}) (*pb.Process, error) {
	select {
	case <-stage:
		return proto.CloneOf(a.process()), nil
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}

// save changes the record. The change shows even if the disk fails, since hiding what has happened would be worse.
func (a *attempt) save(change func(*pb.Container)) {
	record := proto.CloneOf(a.record.Load())
	change(record)
	if err := a.records.Write(recordfile.Put(a.key.String(), record)); err != nil {
		a.config.Log.Error("cannot record a container", "task", a.key, "error", err)
	}
	a.record.Store(record)
}

// run returns how the attempt ended, or nil if an earlier agent made its container and never started it.
func (a *attempt) run(t *driver.Task) *pb.Exit {
	var failedStart *pb.Exit
	if t != nil {
		if exit := a.create(t); exit != nil {
			return exit
		}
		stopWitness := a.startWitness()
		defer stopWitness()
		// This is never given up or repeated, because a second start could run a container that has just ended.
		if _, err := a.engine().ContainerStart(a.ctx, a.containerID(), client.ContainerStartOptions{}); err != nil {
			failedStart = startFailure(err)
		}
	}

	// Whatever the start has answered, only the container's state says whether it ran.
	c, err := a.inspectOrRemoveUnstarted()
	ran := err == nil && !startedAt(c).IsZero()
	unstarted := a.record.Load().Unstarted
	switch {
	case unstarted && !ran:
		return failedStart
	case err != nil:
		return cmp.Or(failedStart, driver.Unseen())
	case unstarted:
		a.save(func(r *pb.Container) { r.Unstarted = false })
	}

	// The next agent can ask the engine for all of this, so it need not be on disk.
	record := proto.CloneOf(a.record.Load())
	record.StopSignal = parseStopSignal(c.Config.StopSignal)
	record.Process.Started = pb.Time(startedAt(c))
	record.Process.Pid = uint32(c.State.Pid)
	record.Process.Address = cmp.Or(record.Process.Address, addressOf(c))
	a.record.Store(record)

	adopted := t == nil
	if adopted && c.State.Running {
		stopWitness := a.startWitness()
		defer stopWitness()
	}
	return a.supervise(c, adopted)
}

// create makes the container, and has its id on disk before it can be started. It returns nil if that worked.
func (a *attempt) create(t *driver.Task) *pb.Exit {
	ctx, cancel := context.WithTimeout(a.ctx, callTimeout)
	defer cancel()

	record := proto.CloneOf(a.record.Load())
	options, err := a.createOptions(ctx, t, record)
	if err != nil {
		return startFailure(err)
	}
	record.Id, err = a.createOrReplace(ctx, options)
	if err != nil {
		return startFailure(err)
	}
	record.SparedKills = new(uint64)
	a.record.Store(record)
	a.removeFiles() // an earlier attempt may have left them
	if err := a.records.Write(recordfile.Put(a.key.String(), record)); err != nil {
		return startFailure(err)
	}

	// An agent that was frozen may get here long after it looked at the lease, when a replacement already runs.
	if t.DisconnectLease != nil && a.leaseLeft(t.DisconnectLease) <= 0 {
		return &pb.Exit{CutOff: true}
	}
	return nil
}

// startFailure returns the exit of an attempt that could not be started. An engine that is
// shutting down fails in many ways, so only a request that it finds invalid is taken as final.
func startFailure(err error) *pb.Exit {
	cause := textfmt.Truncate("cannot start the container: "+engineMessage(err), 300)
	temporary := isUnreachable(err) || errdefs.IsInternal(err) || errdefs.IsUnavailable(err) ||
		errdefs.IsConflict(err) || errdefs.IsNotFound(err)
	if temporary {
		return &pb.Exit{How: &pb.Exit_Setback{Setback: cause}}
	}
	return &pb.Exit{How: &pb.Exit_StartError{StartError: cause}}
}

// inspectOrRemoveUnstarted returns the container's state. A container that has not been
// started is removed, which is the only way to be sure that it never will be.
func (a *attempt) inspectOrRemoveUnstarted() (container.InspectResponse, error) {
	for {
		c, err := a.inspect()
		if err != nil || !startedAt(c).IsZero() || c.State.Status == container.StateDead {
			return c, err
		}

		a.save(func(r *pb.Container) { r.Unstarted = true })
		// The removal is not forced, so that it fails if a start that was still on its way has got there.
		if _, err := a.engine().ContainerRemove(a.ctx, a.containerID(), client.ContainerRemoveOptions{RemoveVolumes: true}); err != nil {
			loop.Sleep(a.ctx, retryDelay)
		}
	}
}

// inspect waits for the engine. It fails only if the container is gone, or the driver is closed.
func (a *attempt) inspect() (container.InspectResponse, error) {
	var c container.InspectResponse
	err := retry(a.ctx, func(ctx context.Context) error {
		result, err := a.engine().ContainerInspect(ctx, a.containerID(), client.ContainerInspectOptions{})
		c = result.Container
		return err
	})
	return c, err
}

// startedAt returns the zero time for a container that has not been started.
func startedAt(c container.InspectResponse) time.Time {
	at, _ := time.Parse(time.RFC3339Nano, c.State.StartedAt)
	return at
}

// supervise returns when the container has ended and its output has been copied.
func (a *attempt) supervise(c container.InspectResponse, adopted bool) *pb.Exit {
	ctx, cancel := context.WithCancel(a.ctx)
	var helpers sync.WaitGroup
	var leaseExpired atomic.Bool
	var seenKill oomKill
	helpers.Go(func() { a.copyOutput(ctx, c) })
	if c.State.Running {
		if a.process().Tether != nil && !a.handToKeeper(ctx) {
			helpers.Go(func() { a.enforceLease(ctx, &leaseExpired) })
		}
		helpers.Go(func() { a.killIfNetworkLost(ctx) })
		helpers.Go(func() { seenKill = a.killOnOOM(ctx, c) })
		a.markStarted()
	}

	exit, last := a.awaitExit(ctx, c, adopted)
	cancel()
	helpers.Wait()
	lastOOMKill(last, a.kernelLog.latestKills(), seenKill, a.transcript()).noteIn(exit)
	exit.CutOff = leaseExpired.Load() || a.stoppedByKeeper()
	return exit
}

// finish records the result of run, and removes the container.
func (a *attempt) finish(exit *pb.Exit) {
	a.save(func(r *pb.Container) {
		if exit == nil {
			exit = driver.Unseen()
			r.Process.Attempt-- // it never ran, so its number is free again
		}
		exit.Time = cmp.Or(exit.Time, pb.Time(time.Now()))
		r.Process.Exit = exit
	})
	a.removeFiles()
	close(a.ended)
	a.markStarted()

	if id := a.containerID(); id != "" {
		_ = removeContainer(a.ctx, a.engine(), id) // if this fails, it is removed as a stray
	}
}

// removeFiles removes what the driver keeps for the attempt besides its record.
func (a *attempt) removeFiles() {
	_ = os.Remove(a.checkpointPath())
	_ = os.Remove(a.transcriptPath())
}

// signal sends a signal to the container, as one of the agent's own. Zero stands for its image's stop signal.
func (a *attempt) signal(ctx context.Context, signal uint32) error {
	signal = cmp.Or(signal, a.record.Load().StopSignal)
	a.sent.add(signal)
	return a.send(ctx, signal)
}

// send has the engine send a signal. If that ends the container, it counts as the engine's doing.
func (a *attempt) send(ctx context.Context, signal uint32) error {
	options := client.ContainerKillOptions{Signal: fmt.Sprint(signal)}
	return retry(ctx, func(ctx context.Context) error {
		engine := a.engine()
		_, err := engine.ContainerKill(ctx, a.containerID(), options)
		ended := errdefs.IsConflict(err)
		invalid := errdefs.IsInvalidArgument(err) && !a.isOutdated(ctx, engine)
		if ended || invalid { // no retry would help
			return nil
		}
		return err
	})
}

// stop signals the container, and kills it if it has not ended after the timeout. supervise sees the result.
func (a *attempt) stop(ctx context.Context, signal uint32, timeout time.Duration) {
	_ = a.signal(ctx, signal)
	select {
	case <-time.After(timeout):
		_ = a.signal(ctx, uint32(unix.SIGKILL))
	case <-a.ended:
	case <-ctx.Done():
	}
}

// parseStopSignal reads an image's STOPSIGNAL, which is a name or a number. The default is SIGTERM.
func parseStopSignal(text string) uint32 {
	const sigRTMin = 34
	name := strings.TrimPrefix(strings.ToUpper(text), "SIG")
	if offset, ok := strings.CutPrefix(name, "RTMIN"); ok {
		n, _ := strconv.Atoi(offset)
		return uint32(sigRTMin + n)
	}
	number, _ := strconv.ParseUint(name, 10, 6)
	return cmp.Or(uint32(number), uint32(unix.SignalNum("SIG"+name)), uint32(unix.SIGTERM))
}
