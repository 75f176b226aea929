package docker

import (
	"context"
	"os"
	"slices"
	"strconv"
	"sync"
	"time"

	"github.com/containerd/errdefs"
	"github.com/moby/moby/api/types/container"
	"github.com/moby/moby/api/types/events"
	"github.com/moby/moby/client"
	"github.com/moby/moby/client/pkg/versions"
	"golang.org/x/sys/unix"

	"muster/internal/base/loop"
	"muster/nodeagent/internal/driver"
	"muster/nodeagent/internal/keeper"
	"muster/pb"
)

// This file decides whether a container's exit code is its result. One that is told to stop may
// well exit with zero, so the code counts only if the container is known to have ended by itself.

// unknownExitCode is what an engine makes up for a container whose end it did not see. Before
// the version of the API that follows, it may make up a zero instead.
const (
	unknownExitCode        = 255
	unknownExitCodeVersion = "1.42"
)

// sentSignals counts the signals that this agent has had the engine send to a container.
type sentSignals struct {
	mu     sync.Mutex // guards counts
	counts map[uint32]int
}

func (s *sentSignals) add(signal uint32) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.counts == nil {
		s.counts = map[uint32]int{}
	}
	s.counts[signal]++
}

func (s *sentSignals) count(signal uint32) int {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.counts[signal]
}

// awaitExit waits until a container, last seen in state c, has ended, and works out how.
// It also returns its last known state.
func (a *attempt) awaitExit(ctx context.Context, c container.InspectResponse, adopted bool) (*pb.Exit, container.InspectResponse) {
	awaited := !adopted
	for c.State.Running {
		result := a.waitContainer(ctx, a.containerID())
		awaited = result != nil
		a.awaitWitness()
		// An engine that has stopped its containers to shut down is not there to be asked.
		if history := a.transcript(); hasDied(history) && a.wasToldToStop(history) {
			return interrupted(), c
		}
		if !awaited {
			loop.Sleep(ctx, retryDelay)
		}

		latest, err := a.inspect()
		if err != nil { // someone has removed the container
			return exitOfRemoved(result, a.transcript()), c
		}
		c = latest
	}

	exit := a.exitOf(ctx, c, awaited)
	exit.Time = pb.Time(finishedAt(c))
	return exit, c
}

func interrupted() *pb.Exit {
	exit := driver.Unseen()
	exit.Interruption = "stopped by the Docker engine before it had ended"
	return exit
}

// wasInterrupted reports whether a task's latest attempt was ended by its engine or its host.
func (d *Driver) wasInterrupted(ref *pb.TaskRef) bool {
	a := d.latest(driver.KeyOf(ref))
	return a != nil && a.process().Exit.GetUnseen()
}

func exitWithCode(code int) *pb.Exit { return &pb.Exit{How: &pb.Exit_Code{Code: int32(code)}} }

// exitOfRemoved is for a container that nobody is known to have stopped.
func exitOfRemoved(result *container.WaitResponse, history []events.Message) *pb.Exit {
	if result == nil || !hasDied(history) {
		return driver.Unseen()
	}
	return exitWithCode(int(result.StatusCode))
}

// exitOf returns the exit of a container that the engine lists as ended. awaited says whether this agent saw it end.
func (a *attempt) exitOf(ctx context.Context, c container.InspectResponse, awaited bool) *pb.Exit {
	history := a.transcript()
	trusted := hasDied(history)
	if !trusted {
		_ = retry(ctx, func(ctx context.Context) (err error) { // It fails only if the driver is closed.
			history, err = a.addRemembered(ctx, history)
			if err == nil {
				trusted, err = a.codeIsOwn(ctx, c, hasDied(history))
			}
			// A proxy or a plugin may forbid these calls. An engine that still takes connections is at least not shutting down.
			if errdefs.IsPermissionDenied(err) {
				trusted = awaited && a.ping(ctx, pingTimeout) == nil
				return nil
			}
			return err
		})
	}

	switch {
	case a.wasToldToStop(history):
		return interrupted()
	case trusted:
		return exitWithCode(c.State.ExitCode)
	default:
		return driver.Unseen()
	}
}

// wasToldToStop reports whether the engine has signalled the container to stop, and not for this agent.
// It does that when it shuts down, when it starts after a crash, and for `docker stop`.
func (a *attempt) wasToldToStop(history []events.Message) bool {
	stopSignals := []uint32{a.record.Load().StopSignal, uint32(unix.SIGTERM), uint32(unix.SIGKILL)}
	return slices.ContainsFunc(stopSignals, func(signal uint32) bool {
		sent := 0
		for _, event := range history {
			if event.Action == events.ActionKill && event.Actor.Attributes["signal"] == strconv.Itoa(int(signal)) {
				sent++
			}
		}
		return sent > a.sent.count(signal)
	})
}

// codeIsOwn reports, for an end that is in no transcript, whether a shutdown or restart of the engine can be
// ruled out as its cause. remembered says whether the engine still has the event.
func (a *attempt) codeIsOwn(ctx context.Context, c container.InspectResponse, remembered bool) (bool, error) {
	if remembered {
		return true, nil
	}
	boot := time.Now().Add(-keeper.Uptime())
	if startedAt(c).Before(boot) || c.State.ExitCode == unknownExitCode {
		return false, nil
	}

	// An engine makes its default network anew once it has dealt with the containers of the engine before it.
	bridge, err := a.engine().NetworkInspect(ctx, defaultNetwork, client.NetworkInspectOptions{})
	if err != nil && !isGone(err) {
		return false, err
	}
	ready := bridge.Network.Created
	if err != nil { // It has none, so the end may have come at any time before it was ready.
		ready = time.Now()
	}

	info, err := a.engine().Info(ctx, client.InfoOptions{})
	if err != nil {
		return false, err
	}
	if info.Info.LiveRestoreEnabled {
		return !a.mayBeMadeUpZero(c, ready), nil
	}
	return finishedAt(c).After(ready), nil
}

// mayBeMadeUpZero reports whether an old engine, which leaves containers running, may have lost track of one and called it a success.
// It does that while it starts: after it has made its socket, and before it is ready.
func (a *attempt) mayBeMadeUpZero(c container.InspectResponse, ready time.Time) bool {
	if c.State.ExitCode != 0 || !versions.LessThan(a.engine().ClientVersion(), unknownExitCodeVersion) {
		return false
	}
	var socketMade time.Time
	if host, err := client.ParseHostURL(a.engine().DaemonHost()); err == nil {
		if socket, err := os.Stat(host.Host); err == nil {
			socketMade = socket.ModTime()
		}
	}
	return finishedAt(c).After(socketMade) && finishedAt(c).Before(ready)
}

// finishedAt returns the zero time for a container that has not ended.
func finishedAt(c container.InspectResponse) time.Time {
	at, _ := time.Parse(time.RFC3339Nano, c.State.FinishedAt)
	return at
}
