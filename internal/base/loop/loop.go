// Package loop holds helpers for a goroutine that runs in a loop: it sleeps
// between rounds, and other goroutines wake it.
package loop

import (
	"context"
	"time"
)

var processStart = time.Now()

// Sleep waits for d or until ctx ends, and reports whether all of d passed.
func Sleep(ctx context.Context, d time.Duration) bool {
	select {
	case <-time.After(d):
		return true
	case <-ctx.Done():
		return false
	}
}

// Notify wakes the reader of a channel that has room for one value. It never
// blocks: the calls that come before the reader next receives count as one.
func Notify(c chan<- struct{}) {
	select {
	case c <- struct{}{}:
	default:
	}
}

// UntilNextTick returns the time until the process's age is next a multiple of period.
// Loops that sleep for that long wake together. That matters on an idle node,
// where waking the process costs more than the loops' work does.
func UntilNextTick(period time.Duration) time.Duration {
	return period - time.Since(processStart)%period
}
