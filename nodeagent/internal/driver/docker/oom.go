package docker

import (
	"context"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/moby/moby/api/types/container"
	"github.com/moby/moby/api/types/events"
	"golang.org/x/sys/unix"

	"muster/internal/base/loop"
	"muster/nodeagent/internal/cgroup"
	"muster/pb"
)

// This file finds out whether the kernel has killed any of a container's processes for lack of memory.

const (
	// oomLag is how far apart the kernel, the engine and the agent may be in when they notice one kill.
	oomLag = 2 * time.Second
	// oomAftermath is how long after a kill a container's end is put down to it.
	oomAftermath = 10 * time.Second
	// killedExitCode is what a container exits with whose first process was killed.
	killedExitCode = 128 + int(unix.SIGKILL)
)

// oomKill is what is known of the last kill in a container.
type oomKill struct {
	cause cgroup.OOM
	time  time.Time // zero if it is unknown
	// ofCommand is set if the victim was a command that was run beside the task.
	ofCommand bool
}

// commandLog follows the commands that the agent runs in a container.
type commandLog struct {
	mu      sync.Mutex // guards the fields below
	running int
	killed  []time.Time // when those ended that were killed, and that no kill has been put down to
}

// begin counts a command until end is called.
func (l *commandLog) begin() (end func(killed bool)) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.running++
	return func(killed bool) {
		l.mu.Lock()
		defer l.mu.Unlock()
		l.running--
		l.forgetOld()
		if killed {
			l.killed = append(l.killed, time.Now())
		}
	}
}

// forgetOld forgets the commands that ended too long ago to explain a kill. The caller holds l.mu.
func (l *commandLog) forgetOld() {
	l.killed = slices.DeleteFunc(l.killed, func(at time.Time) bool { return time.Since(at) > oomLag })
}

// explains reports whether as many commands have just been killed as the kernel has had
// victims. It gives those that still run a moment to end.
func (l *commandLog) explains(ctx context.Context, victims int) bool {
	ctx, cancel := context.WithTimeout(ctx, oomLag)
	defer cancel()
	for {
		explained, running := l.takeKilled(victims)
		if explained || !running || !loop.Sleep(ctx, retryDelay) {
			return explained
		}
	}
}

func (l *commandLog) takeKilled(count int) (taken, running bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.forgetOld()
	taken = len(l.killed) >= count
	if taken {
		l.killed = l.killed[count:]
	}
	return taken, l.running > 0
}

// killOnOOM kills the container if the kernel has killed a part of it, even while no agent ran, so that it never
// works on with that part missing. A command that ran beside the task is no part of it. It returns the last kill that it saw.
func (a *attempt) killOnOOM(ctx context.Context, c container.InspectResponse) (last oomKill) {
	group := cgroup.FindForeign(c.State.Pid, c.ID)
	spare := func(kills uint64) { a.save(func(r *pb.Container) { r.SparedKills = &kills }) }
	if a.record.Load().SparedKills == nil { // An upgrade restarts no task.
		spare(group.OOMKills())
	}
	known := a.record.Load().GetSparedKills()
	if known > 0 {
		last.cause = group.OOM()
	}

	var again <-chan time.Time
	for {
		kernelKilled := a.kernelLog.nextKill()
		engineSpoke, stopWatching := a.fileWatcher.Changed(a.transcriptPath())
		if kills := group.OOMKills(); kills > known {
			last = oomKill{cause: group.OOM(), time: time.Now()}
			last.ofCommand = a.commands.explains(ctx, int(kills-known))
			known = kills
			if last.ofCommand {
				spare(kills)
			} else {
				_ = a.signal(ctx, uint32(unix.SIGKILL))
			}
		}

		select {
		case <-kernelKilled:
		case <-engineSpoke:
			again = time.After(oomLag) // With version 1 of cgroups, the engine speaks before the kill.
		case <-again:
		case <-ctx.Done():
		}
		stopWatching()
		if ctx.Err() != nil {
			return last
		}
	}
}

// lastOOMKill puts together what the kernel's log, the container's cgroup and the engine have said. They are trusted in that order.
func lastOOMKill(c container.InspectResponse, kills []kernelKill, seen oomKill, history []events.Message) oomKill {
	for _, kill := range slices.Backward(kills) {
		if !strings.Contains(kill.victim, c.ID) {
			continue
		}
		last := oomKill{cause: cgroup.OOMOnHost, time: kill.time}
		if strings.Contains(kill.short, c.ID) {
			last.cause = cgroup.OOMAtLimit
		}
		if seen.time.After(last.time.Add(-oomLag)) {
			last.time = seen.time
			last.ofCommand = seen.ofCommand
		}
		return last
	}
	if seen.cause != cgroup.NoOOM {
		return seen
	}

	var alarm time.Time
	for _, event := range history {
		if event.Action == events.ActionOOM {
			alarm = time.Unix(0, event.TimeNano)
		}
	}
	// With version 1 of cgroups, the engine raises the alarm for all containers below a group that is short.
	sharedShortage := slices.ContainsFunc(kills, func(k kernelKill) bool {
		return k.short != "" && k.short != k.victim && k.time.Sub(alarm).Abs() < oomLag
	})
	alarmed := c.State.OOMKilled || !alarm.IsZero()
	if !alarmed || sharedShortage {
		return oomKill{}
	}
	return oomKill{cause: cgroup.OOMAtLimit, time: alarm}
}

// noteIn adds the kill, if there was one, to the exit of its container.
func (k oomKill) noteIn(exit *pb.Exit) {
	if k.cause == cgroup.NoOOM {
		return
	}
	exit.OutOfMemory = true
	exit.HostOutOfMemory = k.cause == cgroup.OOMOnHost

	killed := int(exit.GetCode()) == killedExitCode
	if k.time.IsZero() {
		exit.OutlivedKill = !killed
		return
	}
	longAfter := pb.AsTime(exit.Time).Sub(k.time) > oomAftermath
	spared := k.ofCommand && !killed
	exit.OutlivedKill = longAfter || spared || exit.GetUnseen()
}
