package dispatcher

import (
	"sync"
	"time"
)

const (
	// updateInterval is the time between updates at the highest rate that delays no session.
	updateInterval = time.Millisecond
	// updateBurst is how far ahead of that rate the sessions may get before they are delayed.
	updateBurst = 300 * updateInterval
	// maxUpdateDelay bounds the delay between two updates of one session.
	maxUpdateDelay = time.Second
	// quietPeriod is how long the state must stay unchanged for the limiter to
	// be reset. No more is coming then, so a delay would gain nothing.
	quietPeriod = 200 * time.Millisecond
)

// updateLimiter is a leaky bucket that all of a leader's sessions share.
//
// A message costs far more than an alloc in it. So when there are many updates,
// each session waits after sending one, and its next carries all that has
// changed meanwhile. A quiet cluster stays within the burst, and nothing waits.
type updateLimiter struct {
	mu      sync.Mutex    // guards the fields below
	emptyAt time.Time     // when the updates so far will have leaked out of the bucket
	onReset chan struct{} // closed by the next reset; nil unless someone waits for that
}

// record counts an update that has been sent, and returns how long its session
// is to wait before the next.
func (l *updateLimiter) record(now time.Time) time.Duration {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.emptyAt = latest(l.emptyAt, now).Add(updateInterval)
	l.emptyAt = earliest(l.emptyAt, now.Add(updateBurst+maxUpdateDelay))
	return max(0, l.emptyAt.Sub(now)-updateBurst)
}

// reset empties the bucket, and ends the delays of the sessions that are waiting.
func (l *updateLimiter) reset() {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.emptyAt = time.Time{}
	if l.onReset != nil {
		close(l.onReset)
		l.onReset = nil
	}
}

// nextReset returns a channel that the next reset closes.
func (l *updateLimiter) nextReset() <-chan struct{} {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.onReset == nil {
		l.onReset = make(chan struct{})
	}
	return l.onReset
}
