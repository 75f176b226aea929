// Package check runs one health check against an alloc, again and again, and
// reports when its status changes.
package check

import (
	"context"
	"errors"
	"io"
	"net"
	"net/netip"
	"time"

	"muster/internal/base/loop"
	"muster/internal/base/textfmt"
	"muster/nodeagent/internal/hostport"
	"muster/pb"
)

const (
	// firstRetryDelay sets how soon a check that has never passed is tried again. The
	// delay doubles up to the check's interval, so that a rollout does not wait a whole
	// interval because the first probe came before the server was listening.
	firstRetryDelay = 20 * time.Millisecond
	// maxOutput bounds the text in a check's status, which ends up in the store.
	maxOutput = 200
)

// Target is what a check probes, with every ${name} resolved.
type Target struct {
	Spec *pb.Check
	// Address is the HOST:PORT to connect to. A script check has none.
	Address string
	// OnNode says that HOST is the address that the node advertises, which it may not be able to dial.
	// ListenIP is where the node listens for others, and so where their connections arrive.
	OnNode   bool
	ListenIP netip.Addr
	// Dial, if set, makes the connections to Address in place of the host.
	Dial func(ctx context.Context, address string) (net.Conn, error)
	// Verify, if set, judges the socket that listens at Address on this host. An error fails the probe.
	Verify func(context.Context, hostport.Socket) error
	// Container is set if Address is a port that is published for one.
	Container *Container
	// Script runs a script check's command inside its task, and returns the exit code.
	Script func(ctx context.Context, output io.Writer) (int32, error)
	// Redact, if set, takes secrets out of what the script has printed.
	Redact func(string) string
}

// Watcher receives what Watch finds.
type Watcher struct {
	// Changed is called with each status that differs from the one before.
	Changed func(*pb.CheckStatus)
	// Confirmed, if set, is called once, when a result first bears the status out.
	Confirmed func()
	// RestartLimitReached is called when the check has failed often enough in a row to reach check_restart's limit.
	RestartLimitReached func(output string)
}

// warning marks a failure that check_restart can be told to ignore.
type warning struct{ error }

func isWarning(err error) bool {
	_, ok := errors.AsType[warning](err)
	return ok
}

// Watch runs the check until ctx ends. status is what was last known of it.
func Watch(ctx context.Context, target Target, status *pb.CheckStatus, w Watcher) {
	t := &tracker{spec: target.Spec, watcher: w, began: time.Now(), status: status}
	interval := target.Spec.Interval.AsDuration()
	delay := firstRetryDelay
	if status.Passing {
		// Quick retries would let one short outage use up failures_before_critical.
		delay = interval
	}

	for {
		err := probe(ctx, target)
		if ctx.Err() != nil {
			return
		}
		if err == nil {
			t.recordPass()
			delay = interval
		} else {
			t.recordFailure(err)
			delay = min(2*delay, interval)
		}
		if w.Confirmed != nil && t.status.Passing == (err == nil) {
			w.Confirmed()
			w.Confirmed = nil
		}
		if !loop.Sleep(ctx, delay) {
			return
		}
	}
}

// tracker turns the results of a check's probes into its status.
type tracker struct {
	spec    *pb.Check
	watcher Watcher
	began   time.Time
	status  *pb.CheckStatus

	passes   uint32 // in a row
	failures uint32 // in a row

	restartFailures    uint32 // how many of those failures count towards check_restart's limit
	lastRestartFailure time.Time
}

func (t *tracker) recordPass() {
	t.passes++
	t.failures = 0
	t.restartFailures = 0

	if t.status.Passing || t.passes >= t.spec.SuccessBeforePassing {
		t.setStatus(&pb.CheckStatus{Name: t.spec.Name, Passing: true})
		return
	}
	t.setStatus(&pb.CheckStatus{Name: t.spec.Name, Output: "has not passed often enough yet"})
}

func (t *tracker) recordFailure(err error) {
	t.passes = 0
	t.failures++

	if t.status.Passing && t.failures < t.spec.FailuresBeforeCritical {
		t.setStatus(&pb.CheckStatus{Name: t.spec.Name, Passing: true})
		return
	}
	failing := &pb.CheckStatus{Name: t.spec.Name, Output: textfmt.Truncate(err.Error(), maxOutput), Warning: isWarning(err)}
	t.setStatus(failing)
	t.countTowardsRestart(failing)
}

func (t *tracker) setStatus(next *pb.CheckStatus) {
	if next.Passing != t.status.Passing || next.Output != t.status.Output {
		t.status = next
		t.watcher.Changed(next)
	}
}

// countTowardsRestart applies check_restart to a probe that has left the check failing.
func (t *tracker) countTowardsRestart(failing *pb.CheckStatus) {
	policy := t.spec.CheckRestart
	if policy == nil {
		return
	}
	now := time.Now()
	ignored := failing.Warning && policy.IgnoreWarnings
	inGrace := now.Sub(t.began) < policy.Grace.AsDuration()
	// Only failures that are an interval apart count, so the quick first retries count as one.
	tooSoon := now.Sub(t.lastRestartFailure) < t.spec.Interval.AsDuration()
	if ignored || inGrace || tooSoon {
		return
	}

	t.restartFailures++
	t.lastRestartFailure = now
	if t.restartFailures == policy.Limit {
		t.watcher.RestartLimitReached(failing.Output)
	}
}
