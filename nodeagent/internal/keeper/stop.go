package keeper

import (
	"slices"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// leaseCheckInterval is the longest that a task with a disconnect lease goes without a look at the
// lease. One long timer would not do, as timers stand still while the machine is suspended.
const leaseCheckInterval = time.Second

// stopRequest says how to stop an attempt: with a signal, and after the timeout with SIGKILL.
type stopRequest struct {
	signal  syscall.Signal
	timeout time.Duration
	cutOff  bool // the reason is that the disconnect lease has run out
}

// requestStop asks the attempt's goroutine to stop it. Only the first request counts.
func (p *process) requestStop(signal syscall.Signal, timeout time.Duration) {
	select {
	case p.stop <- stopRequest{signal: signal, timeout: timeout}:
	default:
	}
}

// wait returns when the main process has ended, whether by itself or because
// it had to be stopped. It reports whether it was stopped for its disconnect lease.
func (p *process) wait() (cutOff bool) {
	exited := make(chan struct{})
	go func() {
		defer close(exited)
		waitPidfd(p.pidfd)
	}()

	req, mustStop := p.waitForStopRequest(exited)
	if mustStop {
		p.terminate(req, exited)
	}
	return req.cutOff
}

// waitForStopRequest returns a request when the agent sends one or the disconnect lease
// runs out. It returns false if the process exits first.
func (p *process) waitForStopRequest(exited <-chan struct{}) (stopRequest, bool) {
	tether := p.record.Load().Tether
	for {
		var checkLease <-chan time.Time
		if tether != nil {
			remaining := tether.Limit.AsDuration() - p.keeper.lease.age()
			if remaining <= 0 {
				return stopRequest{signal: syscall.Signal(tether.Signal), timeout: tether.Timeout.AsDuration(), cutOff: true}, true
			}
			checkLease = time.After(min(remaining, leaseCheckInterval))
		}

		select {
		case <-exited:
			return stopRequest{}, false
		case req := <-p.stop:
			return req, true
		case <-checkLease:
		}
	}
}

// terminate signals the task's process group, and kills its whole tree if the main process outlasts the timeout.
func (p *process) terminate(req stopRequest, exited <-chan struct{}) {
	p.tree.remember()
	if p.signalWouldBeLost(req.signal) {
		req.signal = unix.SIGKILL
	}
	_ = unix.Kill(-p.tree.mainPid, req.signal)

	grace := time.NewTimer(req.timeout)
	defer grace.Stop()
	select {
	case <-exited:
		// A wrapper script may exit at once while its child is still shutting down.
		p.tree.waitForProcessGroup(grace.C)
	case <-grace.C:
		p.tree.kill()
		<-exited
	}
}

// signalWouldBeLost reports whether no process of the task would get the signal. The
// kernel drops a signal to the init of a PID namespace if it would take the default action.
func (p *process) signalWouldBeLost(signal syscall.Signal) bool {
	if !p.record.Load().Init {
		return false
	}
	receives := func(pid int) bool { return pid != p.tree.mainPid || handlesSignal(pid, signal) }
	return !slices.ContainsFunc(p.tree.pids(), receives)
}
