package placement

import (
	"cmp"
	"maps"
	"slices"

	"muster/store"
)

// priorityGap is how much lower an alloc's priority must be for it to be evicted.
const priorityGap = 10

// EvictionMode says whether a spot may call for other allocs to be evicted.
type EvictionMode bool

// The modes of eviction.
const (
	WithoutEviction EvictionMode = false
	WithEviction    EvictionMode = true
)

// eviction is what must leave a node for an alloc to fit. The zero value evicts nothing.
//
// Allocs of one size are as good as each other, so it names only their sizes.
// That lets a node be ranked without a look at its allocs.
type eviction struct {
	// portHolders are the allocs that hold static ports which the newcomer needs.
	portHolders []*store.Alloc
	// sizes has one entry for each further alloc.
	sizes []store.SizeClass
	cost  evictionCost
}

// evictionCost orders evictions. Each field counts only where those before it are equal.
type evictionCost struct {
	priority int     // the highest among the evicted allocs
	allocs   int     // how many are evicted
	share    float64 // how much of the node they hold
}

func (c evictionCost) compare(other evictionCost) int {
	return cmp.Or(
		cmp.Compare(c.priority, other.priority),
		cmp.Compare(c.allocs, other.allocs),
		cmp.Compare(c.share, other.share),
	)
}

// add counts one more evicted alloc.
func (c *evictionCost) add(size store.SizeClass, n *store.Node) {
	c.priority = max(c.priority, size.Priority)
	c.allocs++
	c.share += shareOf(size.Usage, n)
}

// maxVictimPriority returns the highest priority that the request may evict.
func (r *Request) maxVictimPriority() int { return r.size.Priority - priorityGap }

// mayEvictAny reports whether preemption is on, and the cluster has any alloc of a priority that
// the request may evict.
func (l *Ledger) mayEvictAny(req *Request) bool { return l.state.MayEvict(req.maxVictimPriority()) }

// mayEvict reports whether the request may evict the alloc. No job evicts its
// own allocs, as that would get around its update policy.
func (l *Ledger) mayEvict(req *Request, a *store.Alloc) bool {
	if req.sparesOthers && a.Job.Key.Namespace != req.Job.Key.Namespace {
		return false
	}
	return a.Wanted() && a.Priority() <= req.maxVictimPriority() && a.Job.Key != req.Job.Key && !l.changed.Has(a)
}

// ProtectsVictims returns a test of whether the plan, as it is at this call, protects an alloc that
// a request could evict once the plan is committed. Such a request is worth trying again then.
func (l *Ledger) ProtectsVictims() func(*Request) bool {
	lowest := l.lowestProtected
	return func(req *Request) bool { return lowest <= req.maxVictimPriority() }
}

// fit returns what must be evicted for an alloc to fit on a node, or false if it
// cannot be made to fit.
func (l *Ledger) fit(req *Request, n *store.Node, mode EvictionMode) (eviction, bool) {
	o := l.obstacle(req, n)
	if o.kind == noObstacle {
		return eviction{}, true
	}
	if mode == WithoutEviction || !o.lacksRoom() || !l.mayEvictAny(req) || !l.hasDynamicPorts(req, n) || !l.hasPrivateAddress(req, n) {
		return eviction{}, false
	}
	return l.planEviction(req, n)
}

// planEviction evicts the holders of the request's static ports, and then whatever else
// it takes to make room.
func (l *Ledger) planEviction(req *Request, n *store.Node) (eviction, bool) {
	portHolders, ok := l.portHoldersToEvict(req, n)
	if !ok {
		return eviction{}, false
	}

	e := eviction{portHolders: portHolders}
	short := shortfall(req.usageOn(n), l.free(n))
	evictable := l.evictableSizes(req, n)
	for _, a := range portHolders {
		short = short.Plus(-1, a.Usage())
		evictable[a.SizeClass()]--
		e.cost.add(a.SizeClass(), n)
	}

	e.sizes, ok = chooseSizes(evictable, short, n)
	if !ok {
		return eviction{}, false
	}
	for _, size := range e.sizes {
		e.cost.add(size, n)
	}
	return e, true
}

// portHoldersToEvict returns the allocs that hold the request's static ports,
// or false if evicting cannot free one of those ports.
func (l *Ledger) portHoldersToEvict(req *Request, n *store.Node) ([]*store.Alloc, bool) {
	var victims []*store.Alloc
	for _, port := range req.Group.Ports {
		if !l.staticPortTaken(n, port) {
			continue
		}
		// A port that is taken and has no holder has been given out by this plan.
		holders := slices.Compact(endpointHolders(n, staticEndpoint(n, port)))
		if len(holders) != 1 || !l.mayEvict(req, holders[0]) {
			return nil, false
		}
		if !slices.Contains(victims, holders[0]) {
			victims = append(victims, holders[0])
		}
	}
	return victims, true
}

// evictableSizes counts, by size, the allocs on a node that the request may evict.
func (l *Ledger) evictableSizes(req *Request, n *store.Node) map[store.SizeClass]int {
	evictable := map[store.SizeClass]int{}

	// The node's counts by size cannot tell the job's own allocs from the rest, nor one namespace
	// from another. If some that must be spared may have a priority that is low enough, each alloc must be looked at.
	mayHaveOwn := req.Job.CopiesByNode(store.EveryGroup)[n.Name] > 0 && req.Job.HasPriorityAtMost(req.maxVictimPriority())
	if mayHaveOwn || req.sparesOthers {
		for _, a := range n.Assigned {
			if l.mayEvict(req, a) {
				evictable[a.SizeClass()]++
			}
		}
		return evictable
	}

	for size, count := range n.SizeClasses {
		if size.Priority <= req.maxVictimPriority() {
			evictable[size] = max(0, count-l.overlay(n).changed[size])
		}
	}
	return evictable
}

// chooseSizes returns the sizes of allocs whose eviction makes up a shortfall, or false if
// all of them together do not. The sizes reach no higher in priority than they must, and
// none could be left out. To find the very fewest is a knapsack problem, so it is greedy.
// It uses up the counts in evictable.
func chooseSizes(evictable map[store.SizeClass]int, short store.Usage, n *store.Node) ([]store.SizeClass, bool) {
	candidates, ok := lowestPrioritySizes(evictable, short, n)
	if !ok {
		return nil, false
	}

	var chosen []store.SizeClass
	for lacksAny(short) {
		size := mostUsefulSize(candidates, evictable, short, n)
		evictable[size]--
		chosen = append(chosen, size)
		short = short.Plus(-1, size.Usage)
	}

	// A later choice may have made an earlier one needless.
	needed := chosen[:0]
	for _, size := range chosen {
		shortWithout := short.Plus(1, size.Usage)
		if lacksAny(shortWithout) {
			needed = append(needed, size)
		} else {
			short = shortWithout
		}
	}
	return needed, true
}

// lowestPrioritySizes returns all sizes up to the lowest priority at which they make
// up the shortfall, or false if there is no such priority. The least harmful come first.
func lowestPrioritySizes(evictable map[store.SizeClass]int, short store.Usage, n *store.Node) ([]store.SizeClass, bool) {
	sizes := slices.SortedFunc(maps.Keys(evictable), func(a, b store.SizeClass) int {
		return cmp.Or(
			cmp.Compare(a.Priority, b.Priority),
			cmp.Compare(shareOf(a.Usage, n), shareOf(b.Usage, n)),
			cmp.Compare(a.CPU, b.CPU),
			cmp.Compare(a.Memory, b.Memory),
			cmp.Compare(a.Disk, b.Disk),
		)
	})
	for i, size := range sizes {
		startsPriority := i == 0 || size.Priority != sizes[i-1].Priority
		if startsPriority && !lacksAny(short) {
			return sizes[:i], true
		}
		short = short.Plus(-int64(evictable[size]), size.Usage)
	}
	return sizes, !lacksAny(short)
}

// mostUsefulSize returns the first of the candidates that makes up the most of the shortfall, among
// those that have an alloc left.
func mostUsefulSize(candidates []store.SizeClass, evictable map[store.SizeClass]int, short store.Usage, n *store.Node) store.SizeClass {
	var best store.SizeClass
	var bestGain float64
	for _, size := range candidates {
		useful := store.Usage{
			CPU:    min(size.CPU, max(0, short.CPU)),
			Memory: min(size.Memory, max(0, short.Memory)),
			Disk:   min(size.Disk, max(0, short.Disk)),
			Cores:  min(size.Cores, max(0, short.Cores)),
		}
		if gain := shareOf(useful, n); evictable[size] > 0 && gain > bestGain {
			best, bestGain = size, gain
		}
	}
	return best
}

// victims picks the allocs for an eviction. Among those of one size it takes the youngest, which
// have the least to lose.
func (l *Ledger) victims(req *Request, n *store.Node, e eviction) []*store.Alloc {
	victims := e.portHolders
	for _, size := range e.sizes {
		var youngest *store.Alloc
		for _, a := range n.Assigned {
			if a.SizeClass() != size || !l.mayEvict(req, a) || slices.Contains(victims, a) {
				continue
			}
			if youngest == nil || younger(a, youngest) {
				youngest = a
			}
		}
		// A preview keeps its ledger while the state changes, so its counts may be out of date.
		if youngest != nil {
			victims = append(victims, youngest)
		}
	}
	return victims
}

// younger reports whether a was placed after b. Ids break a tie, so that the choice is repeatable.
func younger(a, b *store.Alloc) bool {
	byTime := a.Placed.Time.AsTime().Compare(b.Placed.Time.AsTime())
	return cmp.Or(byTime, cmp.Compare(a.ID, b.ID)) > 0
}
