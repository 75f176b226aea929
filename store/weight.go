package store

import (
	"google.golang.org/protobuf/proto"

	"muster/pb"
)

// This file estimates what a change costs, so that a plan can stay within etcd's limits.

const (
	// WeightBytes is the most bytes of values that one unit of weight stands for.
	WeightBytes = 2 << 10
	// maxJSONExpansion is how many bytes of JSON one byte of a record can become, as in \u0001.
	maxJSONExpansion = 6
)

// KeyCount returns about how many keys the change writes.
func (c *Change) KeyCount() int {
	intents := len(c.Stop) + len(c.Preempt) + len(c.Move) + len(c.Unknown) + len(c.Reconnect) + len(c.GrantRestart) + len(c.abandoned)
	remnants := len(c.newRemnants) + len(c.releasedRemnants)
	n := intents + remnants + len(c.Place) + len(c.Slots) + len(c.Homes) +
		len(c.Collect) + len(c.Prune) + len(c.Runs) + len(c.Notices) + len(c.Events) + len(c.audits)
	for _, written := range []bool{c.Schedule != nil, c.Record != nil, c.Version != nil, c.Deployment != nil, c.Purge} {
		if written {
			n++
		}
	}
	return n
}

// Weight returns about how many keys the change writes, where a large record counts as several.
func (c *Change) Weight() int {
	s := &c.sizes
	s.bytes += measureNew(&s.placed, c.Place, func(p Placement) proto.Message { return p.Placed })
	s.bytes += measureNew(&s.slots, c.Slots, func(slot SlotChange) proto.Message { return slot.Record })
	s.bytes += measureNew(&s.runs, c.Runs, func(run RunChange) proto.Message { return run.Record })
	s.bytes += measureNew(&s.notices, c.Notices, func(n *pb.Notice) proto.Message { return n })
	s.bytes += measureNew(&s.events, c.Events, func(e *pb.Event) proto.Message { return e })
	return max(c.KeyCount(), s.bytes*maxJSONExpansion/WeightBytes)
}

// recordSizes sums the sizes of a change's records. A change only grows, so each is measured once.
type recordSizes struct {
	bytes int
	// These say how many of each list have been measured.
	placed, slots, runs, notices, events int
}

// measureNew returns the size of the items that have yet to be measured, and counts them as measured.
func measureNew[T any](measured *int, items []T, record func(T) proto.Message) int {
	size := 0
	for _, item := range items[*measured:] {
		size += proto.Size(record(item))
	}
	*measured = len(items)
	return size
}
