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
	// ofCommand is set if the victim is taken to be a command that was run beside the task.
	ofCommand bool
}

// commandCount follows the commands that the agent runs in a container.
type commandCount struct {
	mu        sync.Mutex // guards the fields below
	running   int
	lastEnded time.Time
}

// begin counts a command until end is called.
func (c *commandCount) begin() (end func()) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.running++
	return func() {
		c.mu.Lock()
		defer c.mu.Unlock()
		c.running--
		c.lastEnded = time.Now()
	}
}

// recent reports whether a command runs, or has just ended.
func (c *commandCount) recent() bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.running > 0 || time.Since(c.lastEnded) < oomLag
}

// killOnOOM kills the container if the kernel kills a part of it, so that it never works on with that
// part missing. It spares one in which the victim may have been a command, and returns the last kill that it saw.
func (a *attempt) killOnOOM(ctx context.Context, c container.InspectResponse, adopted bool) (last oomKill) {
	group := cgroup.FindForeign(c.State.Pid, c.ID)
	var known uint64
	if adopted { // Nobody knows any more whether those victims were commands.
		known = group.OOMKills()
		last.cause = group.OOM()
	}

	var again <-chan time.Time
	for {
		kernelKilled := a.kernelLog.nextKill()
		engineSpoke, stopWatching := a.fileWatcher.watch(a.transcriptPath())
		if kills := group.OOMKills(); kills > known {
			known = kills
			last = oomKill{cause: group.OOM(), time: time.Now(), ofCommand: a.commands.recent()}
			if !last.ofCommand {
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
