package store

import (
	"google.golang.org/protobuf/proto"

	"muster/pb"
)

// This file estimates what a change costs, so that a plan can stay within etcd's limits.

const (
	// WeightBytes is the most bytes of values that one unit of weight stands for.
	WeightBytes = 2 << 10
	// mostEscaping is how many bytes of JSON one byte of a record can become, as in \u0001.
	mostEscaping = 6
)

// scale sums the sizes of a change's records. A change only grows, so each is measured once.
type scale struct {
	bytes                                int
	placed, slots, runs, notices, events int // how many of each are in bytes
}

func measure[T any](s *scale, measured *int, items []T, record func(T) proto.Message) {
	for _, item := range items[*measured:] {
		s.bytes += proto.Size(record(item))
	}
	*measured = len(items)
}

// Weight returns about how many keys the change writes, where a large record counts as several.
func (c *Change) Weight() int {
	s := &c.scale
	measure(s, &s.placed, c.Place, func(p Placement) proto.Message { return p.Placed })
	measure(s, &s.slots, c.Slots, func(slot SlotChange) proto.Message { return slot.Record })
	measure(s, &s.runs, c.Runs, func(run RunChange) proto.Message { return run.Record })
	measure(s, &s.notices, c.Notices, func(n *pb.Notice) proto.Message { return n })
	measure(s, &s.events, c.Events, func(e *pb.Event) proto.Message { return e })
	return max(c.Size(), s.bytes*mostEscaping/WeightBytes)
}

// bytes returns about how large the request for the transaction is.
func (t *txn) bytes() (n int) {
	const framing = 16
	for _, g := range t.guards {
		n += len(g.key) + framing
	}
	for _, w := range t.writes {
		n += len(w.key) + len(w.value) + framing
	}
	return n
}
