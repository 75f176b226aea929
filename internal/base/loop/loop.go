// Package loop holds the moves of a goroutine that works in turns: it rests
// between them, and others wake it.
package loop

import (
	"context"
	"time"
)

// Sleep reports whether the time passed before ctx ended.
func Sleep(ctx context.Context, d time.Duration) bool {
	select {
	case <-time.After(d):
		return true
	case <-ctx.Done():
		return false
	}
}

// Poke wakes the reader of a channel that has room for one value. It never
// waits: pokes that come before the reader's next turn count as one.
func Poke(c chan<- struct{}) {
	select {
	case c <- struct{}{}:
	default:
	}
}

var born = time.Now()

// Beat returns the time until the process's age is next a multiple of period.
// Loops that rest for that long share one waking, which costs an idle node more than their work does.
func Beat(period time.Duration) time.Duration { return period - time.Since(born)%period }
