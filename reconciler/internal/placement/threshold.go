package placement

import (
	"math"

	"muster/store"
)

// Threshold is what must change on one node before any of a number of requests
// can fit there. Testing it costs the same however many requests it stands for.
//
// The zero value stands for none. A Threshold is valid for as long as the
// node's record and the cluster's settings do not change.
type Threshold struct {
	// minNeeds holds, by priority, the smallest need for each resource among the requests
	// that lack that resource.
	minNeeds map[int]store.Usage
	// portHolders holds the allocs whose static ports are wanted, each with the
	// priority that it had.
	portHolders map[*store.Alloc]int
}

// Add makes the threshold stand for one more request that does not fit on the
// node. It reports false if it cannot tell what the request waits for, in which
// case the caller must go on testing that request by itself.
func (t *Threshold) Add(l *Ledger, req *Request, n *store.Node) bool {
	if !l.obstacle(req, n).lacksRoom() {
		return true // No alloc of another job is in the way, so no room that comes free can help.
	}

	priority := req.size.Priority
	minNeeds, ok := t.minNeeds[priority]
	if !ok {
		minNeeds = store.Usage{CPU: math.MaxInt64, Memory: math.MaxInt64, Disk: math.MaxInt64, Cores: math.MaxInt64}
	}

	// The request cannot fit until it has all that it lacks, so it is enough to watch one resource.
	needs := req.usageOn(n)
	short := shortfall(needs, l.obtainable(priority, n))
	switch {
	case short.Memory > 0:
		minNeeds.Memory = min(minNeeds.Memory, needs.Memory)
	case short.CPU > 0:
		minNeeds.CPU = min(minNeeds.CPU, needs.CPU)
	case short.Disk > 0:
		minNeeds.Disk = min(minNeeds.Disk, needs.Disk)
	case short.Cores > 0:
		minNeeds.Cores = min(minNeeds.Cores, needs.Cores)
	case req.sparesOthers:
		return false // It may lack room that work of its priority could evict, and that it may not.
	default:
		return t.addPortHolder(l, req, n)
	}

	if t.minNeeds == nil {
		t.minNeeds = map[int]store.Usage{}
	}
	t.minNeeds[priority] = minNeeds
	return true
}

// addPortHolder watches an alloc that holds one of the request's static ports
// and cannot be evicted. It reports false if there is none.
func (t *Threshold) addPortHolder(l *Ledger, req *Request, n *store.Node) bool {
	for _, port := range req.Group.Ports {
		if port.Static == 0 || port.Cluster {
			continue
		}
		for _, a := range endpointHolders(n, staticEndpoint(n, port)) {
			if l.mayEvictAny(req) && l.mayEvict(req, a) {
				continue
			}
			if t.portHolders == nil {
				t.portHolders = map[*store.Alloc]int{}
			}
			t.portHolders[a] = a.Priority()
			return true
		}
	}
	return false
}

// Reached reports whether one of the requests may fit on the node now.
func (t *Threshold) Reached(l *Ledger, n *store.Node) bool {
	for priority, needs := range t.minNeeds {
		room := l.obtainable(priority, n)
		if room.Memory >= needs.Memory || room.CPU >= needs.CPU || room.Disk >= needs.Disk || room.Cores >= needs.Cores {
			return true
		}
	}
	for a, priority := range t.portHolders {
		gone := n.Assigned[a.ID] != a || !a.Wanted()
		if gone || a.Priority() < priority {
			return true
		}
	}
	return false
}

// obtainable returns the most room that work of a priority could have on a node, by
// evicting all that it may.
func (l *Ledger) obtainable(priority int, n *store.Node) store.Usage {
	room := l.free(n)
	maxVictimPriority := priority - priorityGap
	if !l.state.MayEvict(maxVictimPriority) {
		return room
	}

	for size, count := range n.SizeClasses {
		if size.Priority <= maxVictimPriority {
			room = room.Plus(int64(count), size.Usage)
		}
	}
	return room
}
