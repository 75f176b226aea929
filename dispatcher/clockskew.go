package dispatcher

import (
	"cmp"
	"slices"
	"time"
)

// clockTolerance is the most by which two clocks may differ and still count as agreeing.
const clockTolerance = 2 * time.Second

// clockSamples holds how far ahead of the leader's a node's clock seemed at its
// last few heartbeats, newest first.
type clockSamples [3]time.Duration

func (c *clockSamples) add(ahead time.Duration) {
	copy(c[1:], c[:])
	c[0] = ahead
}

// skew returns the sample that is nearest to zero, because a heartbeat that was
// held up makes a clock seem to be behind.
func (c *clockSamples) skew() time.Duration {
	return slices.MinFunc(c[:], func(a, b time.Duration) int { return cmp.Compare(a.Abs(), b.Abs()) })
}

// recordClock notes what a node's clock read as it sent a heartbeat that has arrived now.
func (t *nodeTracker) recordClock(name string, sent, now time.Time) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.track(name, now).clock.add(sent.Sub(now))
}

func (t *nodeTracker) clockSkews() map[string]time.Duration {
	t.mu.Lock()
	defer t.mu.Unlock()
	skews := map[string]time.Duration{}
	for name, node := range t.nodes {
		skew := node.clock.skew()
		if node.session != nil && skew.Abs() > clockTolerance {
			skews[name] = skew
		}
	}
	return skews
}

// ClockSkews returns, by node, how far ahead of the leader's clock each
// connected node's is. It leaves out the clocks that agree with the leader's.
func (d *Dispatcher) ClockSkews() map[string]time.Duration {
	return d.tracker.clockSkews()
}
