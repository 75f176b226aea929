package placement

import (
	"cmp"
	"math"

	"muster/store"
)

// rank orders the nodes that can take an alloc. Each field counts only where
// those before it are equal.
type rank struct {
	cost       cost    // evict as little as possible
	flapping   bool    // keep off a node that keeps falling silent
	preference float64 // do as affinity and spread ask
	copies     int     // keep replicas apart
	spare      float64 // pack, which keeps whole nodes free for large work
	node       *store.Node
}

func (a rank) Compare(b rank) int {
	if a.cost != b.cost {
		return a.cost.compare(b.cost)
	}
	if a.flapping && !b.flapping {
		return 1
	} else if b.flapping && !a.flapping {
		return -1
	}
	if order := cmp.Or(cmp.Compare(b.preference, a.preference), cmp.Compare(a.copies, b.copies), cmp.Compare(a.spare, b.spare)); order != 0 {
		return order
	}
	return cmp.Compare(a.node.Name, b.node.Name)
}

// rounded makes preferences equal that differ only by the error of their
// arithmetic, so that the next field decides between them.
func rounded(preference float64) float64 {
	const steps = 1 << 24
	return math.Round(preference*steps) / steps
}

// score is a rank as one number, for an alloc to keep: 100 for each point of
// weight that the node earned, up to 90 for being apart, and up to 10 for packing.
func (a rank) score() int32 {
	return int32(math.Round(max(-1e9, 100*a.preference) + 90/float64(1+a.copies) + 5*(2-min(2, max(0, a.spare)))))
}

// rank leaves spread out of the preference, as that changes for many nodes at once.
func (l *Ledger) rank(ask *Ask, n *store.Node, c cost) rank {
	free := l.free(n)
	r := rank{cost: c, copies: l.copiesOn(ask.Job, ask.Group.Name, n), spare: share(store.Usage{CPU: free.CPU, Memory: free.Memory}, n), node: n}
	r.flapping = n.Record.Flapping
	for i, holds := range ask.affinities {
		if holds(view(n)) {
			r.preference += float64(ask.Group.Affinities[i].Weight)
		}
	}
	return r
}

// spread returns the weight that a node earns by how far its values are below
// their shares. It falls with each copy that those values get. variety says how
// many values each spread has to choose from, if that is known.
func (l *Ledger) spread(ask *Ask, n *store.Node, variety []int) (earned float64) {
	count := float64(max(1, ask.Group.Count))
	for i, s := range ask.Group.Spreads {
		counts := l.tally(ask.Job, ask.Group.Name, s.Attribute)
		value, known := view(n).Value(s.Attribute)
		has, due := float64(counts[value]), count/float64(max(1, len(counts)))
		if variety != nil {
			due = count / float64(max(1, variety[i]))
		}
		if percent, named := s.Targets[value]; named {
			due = count * float64(percent) / 100
		} else if len(s.Targets) > 0 { // the other values share what is left
			has, due = 0, count
			for _, percent := range s.Targets {
				due -= count * float64(percent) / 100
			}
			for other, copies := range counts {
				if _, named := s.Targets[other]; !named {
					has += float64(copies)
				}
			}
		}
		if !known || due < 1e-9 {
			earned -= float64(s.Weight) * 1e4 // only when nothing else is left
		} else {
			earned += float64(s.Weight) * (due - has) / due
		}
	}
	return earned
}
