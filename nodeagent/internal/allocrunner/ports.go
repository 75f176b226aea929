package allocrunner

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"sync"
	"time"

	"muster/nodeagent/internal/hostport"
	"muster/pb"
)

// The leader chooses dynamic ports without knowing what else runs on a node. An alloc that finds one of them held
// by another program is declined: it ends in a way that is no failure, and its slot is given another. It looks
//
//   - before its first start, which costs a bind for each port;
//   - before a later or a slow start, and after a failed one;
//   - whenever a check connects, see listenerGuard.

// portTestLasts is how long after the ports were found free the first tasks start with no second look.
const portTestLasts = time.Second

// HostPorts is what a runner asks about the ports of its node. See hostport.Kernel.
type HostPorts interface {
	Free(port uint16) bool
	Sockets(port uint16) []hostport.Socket
}

// portWatch keeps an alloc off ports that other programs hold.
type portWatch struct {
	group  *taskGroup
	owners func() *portOwners // is made on first use, which must be on the loop

	needsTest  bool
	testedAt   time.Time
	waitingFor string // why the alloc waits for its turn to be declined, if it does

	listeners map[string]listenerState // by port
}

// listenerState is what the checks have found out about who listens on a port.
type listenerState struct {
	// task last had the listener open.
	task string
	// suspect says that tasks have been told to restart, because the listener was none of theirs.
	suspect bool
	// delegated says that the listener then went away with them. So they have another program
	// listen for them, as `docker run -p` does, and any listener counts as theirs.
	delegated bool
}

// newPortWatch returns the watch of an alloc. One that is restored may have tasks that hold its ports.
func newPortWatch(group *taskGroup, restored bool) *portWatch {
	return &portWatch{
		group:     group,
		owners:    sync.OnceValue(func() *portOwners { return newPortOwners(group) }),
		needsTest: !restored && hasDynamicPort(group.alloc.Group),
	}
}

func hasDynamicPort(g *pb.Group) bool {
	return slices.ContainsFunc(g.Ports, func(p *pb.Port) bool { return p.Static == 0 })
}

// admit reports whether the alloc's dynamic ports were free before its first start. If not, it declines the alloc.
func (w *portWatch) admit(now time.Time) bool {
	g := w.group
	if !w.needsTest || g.ending() {
		return !w.needsTest
	}

	w.waitingFor = ""
	for _, spec := range g.alloc.Group.Ports {
		port := &heldPort{spec: spec, number: g.alloc.Placed.Ports[spec.Name]}
		if spec.Static != 0 || g.config.Ports.Free(uint16(port.number)) {
			continue
		}
		if g.loop.dueOrWake(g.config.declines.nextAllowed(g.alloc, now), now) {
			w.decline(g.taskOrMain(""), port, now)
		} else {
			w.waitingFor = port.String() + ", and the last few that were tried; waiting to try another"
		}
		return false
	}
	w.needsTest = false
	w.testedAt = now
	return true
}

// decline ends the alloc because a task cannot have a port.
func (w *portWatch) decline(t *taskRunner, port *heldPort, now time.Time) {
	g := w.group
	g.declined = port.String() + ", so the slot is given another"
	g.config.declines.add(g.alloc, now)
	t.setState(pb.TaskStatus_unstartable, now)
	t.status.Cause = port.String()
}

// mayDecline reports whether an alloc that is past its gate may be given up for a port.
func (w *portWatch) mayDecline(port *heldPort, now time.Time) bool {
	g := w.group
	if port.spec.Static != 0 || g.ending() || g.mainEnded() || g.config.declines.tooMany(g.alloc, now) {
		return false
	}
	if !g.alloc.Job.Batch() || g.firstStart == nil {
		return true
	}

	// Work that has begun is started again only if its job allows for that.
	reschedule := g.alloc.Group.Reschedule
	restarts := g.any(func(t *taskRunner) bool { return t.isMain() && t.spec().Restart.GetAttempts() > 0 })
	partlyDone := g.any(func(t *taskRunner) bool { return t.isMain() && t.complete() })
	return reschedule.GetUnlimited() || reschedule.GetAttempts() > 0 || (restarts && !partlyDone)
}

// isHeldForSibling reports whether the program that holds a port may do so for another task, which runs.
func (w *portWatch) isHeldForSibling(port *heldPort, of *taskRunner) bool {
	return w.listeners[port.spec.Name].delegated && w.group.any(func(t *taskRunner) bool { return t != of && t.status.Pid != 0 })
}

// portHook keeps a task from starting while another program holds one of the alloc's dynamic ports.
type portHook struct {
	noHook
	watch *portWatch
}

var errPortHeld = errors.New("another program holds one of its ports")

func (h portHook) prepareTask(ctx context.Context, a *attempt) error {
	if !hasDynamicPort(a.alloc.Group) {
		return nil
	}
	w, g := h.watch, h.watch.group
	var owners *portOwners
	g.loop.call(ctx, func() {
		justTested := a.number == 1 && g.firstStart == nil && g.config.Clock.Since(w.testedAt) < portTestLasts
		if !justTested && !g.mainEnded() {
			owners = w.owners()
		}
	})
	if owners == nil {
		return nil
	}

	held := owners.findHeld(ctx, false)
	var err error
	g.loop.call(ctx, func() {
		w.settleSuspicion(held == nil)
		if held != nil && !w.isHeldForSibling(held, g.task(a.spec.Name)) && w.mayDecline(held, g.config.Clock.Now()) {
			err = errPortHeld
		}
	})
	return err
}

// settleSuspicion takes note of whether the ports were free once the suspects had stopped.
func (w *portWatch) settleSuspicion(free bool) {
	for name, state := range w.listeners {
		stillStopping := w.group.any(func(t *taskRunner) bool { return t.restart != nil })
		if state.suspect && !stillStopping {
			w.listeners[name] = listenerState{task: state.task, delegated: free}
		}
	}
}

// heldPortAtExit returns a port that another program holds, if that may be why an attempt has failed. It is for helpers.
func (t *taskRunner) heldPortAtExit(alloc *Alloc, exit *pb.Exit) *heldPort {
	code := exitCode(exit)
	failed := exit.GetSetback() != "" || exit.GetStartError() != "" || (code != nil && *code != 0)
	if len(alloc.Group.Ports) == 0 || !failed || exit.OutOfMemory || exit.CutOff {
		return nil
	}

	loop := t.group.loop
	var owners *portOwners
	loop.call(loop.ctx, func() {
		if t.phase != phaseStopping && t.group.wants(t) {
			owners = t.group.ports.owners()
		}
	})
	if owners == nil {
		return nil
	}
	return owners.findHeld(loop.ctx, true)
}

// exitedWithout takes note of an attempt that has failed while another program held one of the alloc's ports.
func (t *taskRunner) exitedWithout(port *heldPort, p *pb.Process, now time.Time) {
	g := t.group
	g.firstStart = cmp.Or(g.firstStart, p.Started)
	if g.ports.isHeldForSibling(port, t) {
		t.exited(p, now)
		return
	}
	if g.wants(t) && g.ports.mayDecline(port, now) {
		t.closeAttempt(p)
		g.ports.decline(t, port, now)
		return
	}
	t.restart = &restart{cause: port.String() + ": " + describeExit(p.Exit, t.spec(), t.driver.Parent)}
	t.exited(p, now)
}

// listenerFound takes note of the task that listens on a port.
func (w *portWatch) listenerFound(port, task string) { w.setListener(port, listenerState{task: task}) }

// strangerFound has tasks restarted because another program listens on their port. Their next start then finds
// the port still held, and declines the alloc, unless that program was listening for them.
func (w *portWatch) strangerFound(port *heldPort, tasks []*taskRunner) {
	if !w.mayDecline(port, w.group.config.Clock.Now()) {
		return
	}
	w.setListener(port.spec.Name, listenerState{task: w.listeners[port.spec.Name].task, suspect: true})
	for _, t := range tasks {
		t.restartNow(restart{cause: "restarted because " + port.String(), planned: true})
	}
}

func (w *portWatch) setListener(port string, state listenerState) {
	if w.listeners == nil {
		w.listeners = map[string]listenerState{}
	}
	w.listeners[port] = state
}

// server returns the task that is known to answer on a port, or nil.
func (w *portWatch) server(name string) *taskRunner {
	g := w.group
	port := g.port(name)
	if port == nil {
		return nil
	}
	if publishers := w.owners().publishers(name); len(publishers) == 1 {
		return g.task(publishers[0])
	}
	return g.task(cmp.Or(w.listeners[name].task, port.Task))
}
