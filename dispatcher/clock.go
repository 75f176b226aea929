package dispatcher

import (
	"cmp"
	"slices"
	"time"
)

// This file compares the nodes' clocks with the leader's.

// clockTolerance is the most by which a node's clock may differ from the leader's and go unmentioned.
const clockTolerance = 2 * time.Second

// clockSamples holds how far ahead a node's clock seemed at its last few heartbeats.
type clockSamples [3]time.Duration

func (c *clockSamples) add(ahead time.Duration) {
	copy(c[1:], c[:])
	c[0] = ahead
}

// offset returns the sample that is nearest to zero, since a heartbeat that was held up makes a clock seem behind.
func (c *clockSamples) offset() time.Duration {
	return slices.MinFunc(c[:], func(a, b time.Duration) int { return cmp.Compare(a.Abs(), b.Abs()) })
}

// readClock takes note of what a node's clock read as it sent a heartbeat.
func (r *roster) readClock(l *link, read, now time.Time) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.contact(l.node, now).clock.add(read.Sub(now))
}

// WrongClocks returns how far ahead of the leader's the clocks of connected
// nodes are, by node, for those that differ by more than a moment.
func (d *Dispatcher) WrongClocks() map[string]time.Duration {
	r := d.roster
	r.mu.Lock()
	defer r.mu.Unlock()
	wrong := map[string]time.Duration{}
	for node, c := range r.contacts {
		if offset := c.clock.offset(); c.link != nil && offset.Abs() > clockTolerance {
			wrong[node] = offset
		}
	}
	return wrong
}
