package allocrunner

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"

	"muster/nodeagent/internal/hostport"
)

// listenerGuard keeps another program's answer from passing a check. It searches the alloc's
// processes once for each listener, so a probe costs only the kernel's lookup. It is used in a helper.
type listenerGuard struct {
	check   *checkRunner // only the loop may use it
	stopped func() error // returns nil until the check's helper is stopped
	owners  *portOwners
	port    *heldPort

	mu      sync.Mutex // guards the fields below, since a name's addresses are dialed in parallel
	last    hostport.Socket
	verdict error // on last
}

// verify returns an error if a listener is not the alloc's.
func (l *listenerGuard) verify(ctx context.Context, listener hostport.Socket) error {
	l.mu.Lock()
	defer l.mu.Unlock()
	if listener == l.last {
		return l.verdict
	}

	task, ownership := l.owners.find(ctx, []hostport.Socket{listener})
	if ownership == hostport.NotOwned && !slices.Contains(l.owners.config.Ports.Sockets(listener.Local.Port()), listener) {
		return nil // It has been closed, so it may have been the alloc's, and it cannot answer.
	}

	var verdict error
	l.check.group.loop.call(ctx, func() {
		if l.stopped() == nil && ctx.Err() == nil {
			verdict = l.check.judgeListener(l.port, task, ownership)
		}
	})
	if ctx.Err() != nil {
		return ctx.Err()
	}
	l.last = listener
	l.verdict = verdict
	return verdict
}

// judgeListener acts on a new listener on the check's port. task is the one that has it open, if any does.
func (c *checkRunner) judgeListener(port *heldPort, task string, ownership hostport.Ownership) error {
	ports := c.group.ports
	// The listener with which the check passed under an earlier agent stands, so that an upgrade disturbs no task.
	vouchedFor := c.inherited && c.status.Passing
	c.inherited = false
	starting := func(name string) bool { return c.group.task(name).active() }

	switch {
	case ownership == hostport.Owned:
		ports.listenerFound(port.spec.Name, task)
		return nil
	case ownership == hostport.Unknown || vouchedFor || ports.listeners[port.spec.Name].delegated:
		return nil
	case slices.ContainsFunc(ports.owners().publishers(port.spec.Name), starting):
		// It may be the engine's listener. The check begins anew when the container runs.
		return fmt.Errorf("the task that publishes port %d (%s) is not running yet", port.number, port.spec.Name)
	case port.spec.Static != 0:
		return fmt.Errorf("%s; stop it, or to check that program give the check port = %d", port, port.number)
	default:
		ports.strangerFound(port, c.tasks())
		return errors.New(port.String())
	}
}
