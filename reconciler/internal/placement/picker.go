package placement

import (
	"container/heap"
	"fmt"

	"muster/store"
)

// Picker chooses nodes for many allocs of one request. It looks at every node
// once, and then each choice costs a few heap operations.
//
// Nodes that have the same values for the group's spreads share a bucket, which
// is a heap, and the buckets are in a heap too. A placement changes the weight
// of a spread for a whole bucket, and so leaves the order within it alone.
//
// Ranks are updated lazily. A placement only makes ranks worse, so it is enough
// to bring the top of the heaps up to date before it is taken. The exception is
// an eviction that leaves room over, but that is on the node which is on top already.
type Picker struct {
	ledger *Ledger
	req    *Request
	// mode is WithoutEviction until no node has room.
	mode EvictionMode
	// needsRebuild says that a node which is not on top may have gained room.
	needsRebuild bool
	// valueCounts holds, for each of the group's spreads, how many values the nodes
	// in the buckets have.
	valueCounts []int
	buckets     minHeap[*bucket]
}

// bucket holds nodes that the group's spreads cannot tell apart.
type bucket struct {
	// nodes are ranked without the weight of spreads.
	nodes minHeap[rank]
	// top is the best of them, with that weight. Its node is nil if the bucket is empty.
	top rank
}

// Compare puts the bucket with the better node first, and an empty one last.
func (b *bucket) Compare(other *bucket) int {
	switch {
	case b.top.node == nil:
		return 1
	case other.top.node == nil:
		return -1
	}
	return b.top.Compare(other.top)
}

// Picker returns a picker for a request.
func (l *Ledger) Picker(req *Request) *Picker {
	p := &Picker{ledger: l, req: req, mode: WithoutEviction}
	p.rebuild()
	return p
}

// Pick returns the best spot, or false if there is none. It evicts only if no
// node has room, and takes the node named avoid only if every other would cost
// more evictions. The caller reserves the spot.
func (p *Picker) Pick(avoid string) (Spot, bool) {
	if p.needsRebuild {
		p.rebuild()
	}

	best := p.best()
	if best.node == nil && p.mode == WithoutEviction && p.ledger.mayEvictAny(p.req) {
		p.mode = WithEviction
		p.rebuild()
		best = p.best()
	}
	if best.node == nil {
		return Spot{}, false
	}

	if best.node.Name == avoid {
		second := p.secondBest()
		if second.node != nil && second.cost.compare(best.cost) <= 0 {
			best = second
			p.needsRebuild = second.cost.allocs > 0
		}
	}

	e, _ := p.ledger.fit(p.req, best.node, p.mode)
	return Spot{Node: best.node, Evict: p.ledger.victims(p.req, best.node, e), score: best.score()}, true
}

// rebuild ranks every node that can take an alloc, and sorts them into buckets.
func (p *Picker) rebuild() {
	p.needsRebuild = false
	p.buckets = nil
	p.valueCounts = make([]int, len(p.req.Group.Spreads))

	byKey := map[string]*bucket{}
	seenValues := store.Set[string]{}
	for _, n := range p.ledger.state.Nodes() {
		e, ok := p.ledger.fit(p.req, n, p.mode)
		if !ok {
			continue
		}
		key := p.bucketKey(n, seenValues)
		b := byKey[key]
		if b == nil {
			b = &bucket{}
			byKey[key] = b
			p.buckets = append(p.buckets, b)
		}
		b.nodes = append(b.nodes, p.ledger.rank(p.req, n, e.cost))
	}

	for _, b := range p.buckets {
		heap.Init(&b.nodes)
		p.refreshTop(b)
	}
	heap.Init(&p.buckets)
}

// bucketKey returns a node's values for the group's spreads as one string. It
// adds the values that are not yet in seen to that, and to p.valueCounts.
func (p *Picker) bucketKey(n *store.Node, seen store.Set[string]) string {
	var key string
	for i, spread := range p.req.Group.Spreads {
		value, known := attributesOf(n).Resolve(spread.Attribute)
		part := fmt.Sprintf("%d%t%q", i, known, value)
		key += part
		if known && !seen.Has(part) {
			seen.Add(part)
			p.valueCounts[i]++
		}
	}
	return key
}

// best returns the rank of the best node, or the zero rank if no node is left.
func (p *Picker) best() rank {
	for len(p.buckets) > 0 {
		b := p.buckets[0]
		before := b.top
		p.refreshTop(b)
		if b.top == before {
			return b.top
		}
		heap.Fix(&p.buckets, 0)
	}
	return rank{}
}

// secondBest returns the rank of the node after the one that best has just returned.
func (p *Picker) secondBest() rank {
	b := p.buckets[0]
	first := heap.Pop(&b.nodes)
	second := p.best()

	heap.Push(&b.nodes, first)
	p.refreshTop(b)
	heap.Init(&p.buckets)
	return second
}

// refreshTop brings a bucket's top up to date with what has been reserved since it was ranked.
func (p *Picker) refreshTop(b *bucket) {
	for len(b.nodes) > 0 {
		n := b.nodes[0].node
		e, ok := p.ledger.fit(p.req, n, p.mode)
		if !ok {
			heap.Pop(&b.nodes)
			continue
		}

		current := p.ledger.rank(p.req, n, e.cost)
		if current != b.nodes[0] {
			b.nodes[0] = current
			heap.Fix(&b.nodes, 0)
			continue
		}

		b.top = current
		b.top.preference = roundPreference(current.preference + p.ledger.spreadWeight(p.req, n, p.valueCounts))
		return
	}
	b.top = rank{}
}

// minHeap is a [heap.Interface] whose first element is the one that compares lowest.
type minHeap[T interface{ Compare(T) int }] []T

func (h minHeap[T]) Len() int           { return len(h) }
func (h minHeap[T]) Less(i, j int) bool { return h[i].Compare(h[j]) < 0 }
func (h minHeap[T]) Swap(i, j int)      { h[i], h[j] = h[j], h[i] }
func (h *minHeap[T]) Push(v any)        { *h = append(*h, v.(T)) }

func (h *minHeap[T]) Pop() any {
	last := (*h)[len(*h)-1]
	*h = (*h)[:len(*h)-1]
	return last
}
