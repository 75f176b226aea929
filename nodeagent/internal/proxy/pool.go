package proxy

import (
	"context"
	"errors"
	"math/rand/v2"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"muster/pb"
)

// This file chooses the instance that a request goes to.

const (
	// holdTime is how long after a route's last instance has gone, and ended its last request, new requests wait for the next.
	holdTime = 15 * time.Second
	// maxHold bounds the wait of one request, since that last request may take long.
	maxHold = time.Minute
	// suspension is how long an instance that could not be connected to is passed over, if there is another.
	suspension = 3 * time.Second
)

var errNoInstance = errors.New("the route has no healthy instance")

// backend is an instance.
type backend struct {
	id        string
	given     *pb.Backend // nil once it has gone
	target    string
	idleSince time.Time // when it had gone and had no request left

	isGone   atomic.Bool
	requests atomic.Int64
	failedAt atomic.Int64 // in Unix nanoseconds, or zero
}

func (b *backend) isSuspended() bool {
	failedAt := b.failedAt.Load()
	if failedAt != 0 && time.Since(time.Unix(0, failedAt)).Abs() > suspension {
		b.failedAt.CompareAndSwap(failedAt, 0)
	}
	return b.failedAt.Load() != 0
}

// poolKey has the namespace, so that an instance which is left over from a host's last owner gets none of the next one's requests.
type poolKey struct{ namespace, host, path string }

// pool is the instances of one route.
type pool struct {
	key     poolKey
	route   *pb.Route // nil while no site has it
	members map[*backend]*pb.Ingress
	// stable and canaries are those that may be sent requests.
	stable, canaries []*backend
	canaryPercent    uint32
	// last is the last of those to have gone, while there is no other.
	last    *backend
	traffic counters

	hasStable atomic.Bool
	requests  atomic.Int64 // those that are being passed on
}

func (p *pool) add(b *backend, block *pb.Ingress) {
	if p.members == nil {
		p.members = map[*backend]*pb.Ingress{}
	}
	p.members[b] = block
}

func (p *pool) remove(b *backend, hasGone bool) {
	delete(p.members, b)
	if hasGone && b.given.Healthy {
		p.last = b
	}
}

// sort brings the lists up to the members.
func (p *pool) sort() {
	p.stable, p.canaries, p.canaryPercent = nil, nil, 0
	for b, block := range p.members {
		switch {
		case !b.given.Healthy || b.target == "":
		case !b.given.Canary:
			p.stable = append(p.stable, b)
		case block.CanaryPercent > 0:
			p.canaries = append(p.canaries, b)
			p.canaryPercent = max(p.canaryPercent, block.CanaryPercent)
		}
	}
	p.hasStable.Store(len(p.stable) > 0)
	if len(p.stable)+len(p.canaries) > 0 {
		p.last = nil
	}
}

// pick returns the less busy of two that are drawn at random, or nil if there is none.
func (p *pool) pick() *backend {
	first, second := p.stable, p.canaries
	if len(second) > 0 && rand.Uint32N(100) < p.canaryPercent {
		first, second = second, first
	}
	if len(first) > 0 {
		a, b := first[rand.IntN(len(first))], first[rand.IntN(len(first))]
		if b.requests.Load() < a.requests.Load() {
			a = b
		}
		if !a.isSuspended() {
			return a
		}
	}

	// Failing that it is any that is not suspended, or else the one that has been so for longest.
	var oldest *backend
	for _, list := range [][]*backend{first, second} {
		offset := rand.Int()
		for i := range list {
			b := list[(offset%len(list)+i)%len(list)]
			if !b.isSuspended() {
				return b
			}
			if oldest == nil || b.failedAt.Load() < oldest.failedAt.Load() {
				oldest = b
			}
		}
	}
	return oldest
}

// holdsFor returns how much longer a request may wait for an instance.
func (p *pool) holdsFor() time.Duration {
	switch {
	case p.last == nil || !p.route.GetWanted():
		return 0
	case p.last.isGone.Load() && p.last.idleSince.IsZero():
		return holdTime
	}
	return holdTime - time.Since(p.last.idleSince)
}

// choose returns an instance for a request that began at some time, and the host of its URLs. The caller must release it.
func (t *table) choose(ctx context.Context, p *pool, began time.Time) (b *backend, target string, err error) {
	for {
		// Once the table has lost a backend, its count of requests only falls.
		t.mu.RLock()
		var wait time.Duration
		if b = p.pick(); b != nil {
			b.requests.Add(1)
			target = b.target
		} else {
			wait = min(p.holdsFor(), maxHold-time.Since(began))
		}
		changed := t.changed
		t.mu.RUnlock()

		if b != nil {
			return b, target, nil
		}
		if wait <= 0 {
			return nil, "", errNoInstance
		}
		select {
		case <-changed:
		case <-time.After(wait):
		case <-ctx.Done():
			return nil, "", ctx.Err()
		}
	}
}

// counters count a route's requests.
type counters struct {
	mu      sync.Mutex // guards pending
	pending *pb.Traffic
}

func (c *counters) add(status int, latency time.Duration) {
	bucket, _ := slices.BinarySearch(pb.LatencyBounds[:], latency)
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.pending == nil {
		c.pending = &pb.Traffic{Statuses: make([]uint64, 5), Latencies: make([]uint64, len(pb.LatencyBounds)+1)}
	}
	c.pending.Statuses[min(max(status/100, 1), 5)-1]++
	c.pending.Latencies[bucket]++
	c.pending.LatencySeconds += latency.Seconds()
}

// take returns nil if there has been no request since the last call.
func (c *counters) take() *pb.Traffic {
	c.mu.Lock()
	defer c.mu.Unlock()
	taken := c.pending
	c.pending = nil
	return taken
}
