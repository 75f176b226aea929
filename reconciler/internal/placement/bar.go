package placement

import (
	"math"
	"slices"

	"muster/store"
)

// Bar is what must change on one node before any of a number of asks can fit
// there. Testing it costs the same however many asks it stands for. It holds
// for as long as the node's record and the cluster's settings do.
type Bar struct {
	// least holds, by priority, the smallest need for each resource among the asks that lack it.
	least map[int]store.Usage
	// holders holds the allocs whose ports are wanted, each with the priority that it had.
	holders map[*store.Alloc]int
}

// Raise adds an ask that does not fit on the node. It reports false if it cannot say what the ask waits for.
func (b *Bar) Raise(l *Ledger, ask *Ask, n *store.Node) bool {
	if l.obstacle(ask, n).kind < lacksMemory {
		return true // no alloc of another job is in the way
	}
	priority, needs := ask.size.Priority, ask.needs(n)
	least, known := b.least[priority]
	if !known {
		least = store.Usage{CPU: math.MaxInt64, Memory: math.MaxInt64, Disk: math.MaxInt64, Cores: math.MaxInt64}
	}
	switch short := shortOf(needs, l.obtainable(priority, n)); {
	case short.Memory > 0:
		least.Memory = min(least.Memory, needs.Memory)
	case short.CPU > 0:
		least.CPU = min(least.CPU, needs.CPU)
	case short.Disk > 0:
		least.Disk = min(least.Disk, needs.Disk)
	case short.Cores > 0:
		least.Cores = min(least.Cores, needs.Cores)
	default:
		return b.awaitPort(l, ask, n)
	}
	if b.least == nil {
		b.least = map[int]store.Usage{}
	}
	b.least[priority] = least
	return true
}

// awaitPort notes an alloc that holds one of the ask's ports and cannot be evicted, if there is one.
func (b *Bar) awaitPort(l *Ledger, ask *Ask, n *store.Node) bool {
	stays := func(a *store.Alloc) bool {
		return !l.state.MayEvict(ask.size.Priority-priorityGap) || !l.mayEvict(ask, a)
	}
	for _, p := range ask.Group.Ports {
		found := holders(n, staticOn(n, p))
		if i := slices.IndexFunc(found, stays); p.Static != 0 && i >= 0 {
			if b.holders == nil {
				b.holders = map[*store.Alloc]int{}
			}
			b.holders[found[i]] = found[i].Priority()
			return true
		}
	}
	return false
}

// Cleared reports whether one of the asks may fit on the node now.
func (b *Bar) Cleared(l *Ledger, n *store.Node) bool {
	for priority, least := range b.least {
		has := l.obtainable(priority, n)
		if has.Memory >= least.Memory || has.CPU >= least.CPU || has.Disk >= least.Disk || has.Cores >= least.Cores {
			return true
		}
	}
	for a, priority := range b.holders {
		if n.Live[a.ID] != a || !a.Wanted() || a.Priority() < priority {
			return true
		}
	}
	return false
}

// obtainable returns the most that work of a priority could have of a node, by evicting all that it may.
func (l *Ledger) obtainable(priority int, n *store.Node) store.Usage {
	room := l.free(n)
	if !l.state.MayEvict(priority - priorityGap) {
		return room
	}
	for size, count := range n.Sizes {
		if size.Priority <= priority-priorityGap {
			room = room.Plus(int64(count), size.Usage)
		}
	}
	return room
}
