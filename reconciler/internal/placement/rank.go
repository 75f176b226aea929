package placement

import (
	"cmp"
	"math"

	"muster/pb"
	"muster/store"
)

// rank orders the nodes that can take an alloc. Each field counts only where
// those before it are equal.
type rank struct {
	cost       evictionCost // Evict as little as possible.
	offNetwork bool         // Keep a bridge group on the private network.
	flapping   bool         // Keep off a node that keeps falling silent.
	preference float64      // Follow the weights of affinities and spreads.
	copies     int          // Keep the group's copies apart.
	freeShare  float64      // Fill the fullest node, which keeps whole nodes free for large work.
	node       *store.Node
}

// Compare puts the better node first.
func (r rank) Compare(other rank) int {
	if r.cost != other.cost {
		return r.cost.compare(other.cost)
	}

	order := cmp.Or(
		falseFirst(r.offNetwork, other.offNetwork),
		falseFirst(r.flapping, other.flapping),
		cmp.Compare(other.preference, r.preference),
		cmp.Compare(r.copies, other.copies),
		cmp.Compare(r.freeShare, other.freeShare),
	)
	if order != 0 {
		return order
	}
	return cmp.Compare(r.node.Name, other.node.Name)
}

func falseFirst(a, b bool) int {
	switch {
	case a == b:
		return 0
	case a:
		return 1
	}
	return -1
}

// score is a rank as one number, for an alloc to keep: 100 for each point of weight
// that the node earned, up to 90 for being apart from other copies, and up to 10 for packing.
func (r rank) score() int32 {
	preference := max(-1e9, 100*r.preference) // The bound keeps the sum within an int32.
	apart := 90 / float64(1+r.copies)
	packing := 5 * (2 - min(2, max(0, r.freeShare)))
	return int32(math.Round(preference + apart + packing))
}

// roundPreference makes preferences equal that differ only by the error of
// their arithmetic, so that the next field of the rank decides between them.
func roundPreference(preference float64) float64 {
	const steps = 1 << 24
	return math.Round(preference*steps) / steps
}

// rank returns a node's rank without the weight of spreads, which one placement changes
// for many nodes at once.
func (l *Ledger) rank(req *Request, n *store.Node, cost evictionCost) rank {
	free := l.free(n)
	r := rank{
		cost:       cost,
		offNetwork: req.wantsNetwork && !l.isPrivateOn(req, n),
		flapping:   n.Record.Flapping,
		copies:     l.copiesOn(req.Job, req.Group.Name, n),
		freeShare:  shareOf(store.Usage{CPU: free.CPU, Memory: free.Memory}, n),
		node:       n,
	}
	for i, matches := range req.affinities {
		if matches(attributesOf(n)) {
			r.preference += float64(req.Group.Affinities[i].Weight)
		}
	}
	return r
}

// spreadWeight returns the weight that a node earns from the group's spreads. It is the higher the
// further the node's values are below their targets, and falls with each copy that they get.
//
// valueCounts says how many values each spread has to choose from. If it is
// nil, the values that have had a copy are taken to be all that there are.
func (l *Ledger) spreadWeight(req *Request, n *store.Node, valueCounts []int) float64 {
	const (
		// A target below this is zero, but for the error of its arithmetic.
		minTarget = 1e-9
		// A node that is to get no copy loses this many times the weight, so it is taken only
		// when no other is left.
		lastResort = 1e4
	)

	var weight float64
	for i, spread := range req.Group.Spreads {
		copies := l.copiesByValue(req.Job, req.Group.Name, spread.Attribute)
		values := len(copies)
		if valueCounts != nil {
			values = valueCounts[i]
		}

		value, known := attributesOf(n).Resolve(spread.Attribute)
		actual, target := spreadTarget(spread, req.Group.Count, copies, values, value)
		if !known || target < minTarget {
			weight -= float64(spread.Weight) * lastResort
		} else {
			weight += float64(spread.Weight) * (target - actual) / target
		}
	}
	return weight
}

// spreadTarget returns how many of a group's copies the nodes with a value have, and how
// many they should have.
func spreadTarget(spread *pb.Spread, count uint32, copies counts[string], values int, value string) (actual, target float64) {
	total := float64(max(1, count))
	if len(spread.Targets) == 0 {
		return float64(copies[value]), total / float64(max(1, values))
	}
	if percent, named := spread.Targets[value]; named {
		return float64(copies[value]), total * float64(percent) / 100
	}

	// The values that the spread does not name count as one, and share what is left.
	target = total
	for _, percent := range spread.Targets {
		target -= total * float64(percent) / 100
	}
	for other, n := range copies {
		if _, named := spread.Targets[other]; !named {
			actual += float64(n)
		}
	}
	return actual, target
}
