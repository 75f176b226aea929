// Package check runs one health check against an alloc, again and again, and
// says when its verdict changes.
package check

import (
	"context"
	"errors"
	"io"
	"time"

	"muster/internal/base/loop"
	"muster/internal/base/textfmt"
	"muster/pb"
)

// firstRetry is how soon a check that has never passed is tried again. The
// pause doubles up to the check's interval, so a rollout does not sit out a
// whole interval because the first try came before the server was listening.
const firstRetry = 20 * time.Millisecond

// Target is what a check looks at, with every ${name} resolved.
type Target struct {
	Spec *pb.Check
	// Address is HOST:PORT, for all but a script.
	Address string
	// Script runs a script check's command inside its task, and returns the exit code.
	Script func(ctx context.Context, output io.Writer) (int32, error)
	// Conceal, if set, takes secrets out of what the script has printed.
	Conceal func(string) string
}

// Watcher receives what Watch finds.
type Watcher struct {
	// Changed is called when the check's status is another than it was.
	Changed func(*pb.CheckStatus)
	// Exhausted is called once, when check_restart's limit is reached.
	Exhausted func(output string)
}

// warning is a failure that check_restart can be told to put up with.
type warning struct{ error }

// Watch runs the check until ctx ends. status is what was last known of it.
func Watch(ctx context.Context, target Target, status *pb.CheckStatus, w Watcher) {
	spec, began := target.Spec, time.Now()
	interval, pause := spec.Interval.AsDuration(), firstRetry
	if status.Passing {
		pause = interval // or a short stumble would use up failures_before_critical
	}
	var passes, failures, strikes uint32
	var struck time.Time
	for {
		err := probe(ctx, target)
		if ctx.Err() != nil {
			return
		}
		_, mild := errors.AsType[warning](err)
		next := &pb.CheckStatus{Name: spec.Name}
		if err == nil {
			passes, failures, strikes, pause = passes+1, 0, 0, interval
			if next.Passing = status.Passing || passes >= spec.SuccessBeforePassing; !next.Passing {
				next.Output = "has not passed often enough yet"
			}
		} else {
			passes, failures, pause = 0, failures+1, min(2*pause, interval)
			if next.Passing = status.Passing && failures < spec.FailuresBeforeCritical; !next.Passing {
				next.Output, next.Warning = textfmt.Clip(err.Error(), 200), mild
			}
		}
		if next.Passing != status.Passing || next.Output != status.Output {
			status = next
			w.Changed(next)
		}

		// Only failures that are an interval apart count towards a restart.
		policy, now := spec.CheckRestart, time.Now()
		if err != nil && !next.Passing && policy != nil && (!mild || !policy.IgnoreWarnings) &&
			now.Sub(began) >= policy.Grace.AsDuration() && now.Sub(struck) >= interval {
			if strikes, struck = strikes+1, now; strikes == policy.Limit {
				w.Exhausted(next.Output)
			}
		}

		if !loop.Sleep(ctx, pause) {
			return
		}
	}
}
