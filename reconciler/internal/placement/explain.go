package placement

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"

	"muster/internal/base/textfmt"
	"muster/internal/job/constraint"
	"muster/pb"
	"muster/store"
)

// Explain says, in amounts, why none of the nodes can take an alloc.
func (l *Ledger) Explain(ask *Ask, nodes []*store.Node) *pb.Waiting {
	w := &pb.Waiting{Kind: pb.Waiting_no_room, Group: ask.Group.Name, Unsuited: true}
	ruledOut := map[obstacle][]*store.Node{}
	for _, n := range nodes {
		o := l.obstacle(ask, n)
		ruledOut[o] = append(ruledOut[o], n)
		w.Unsuited = w.Unsuited && n.Described() && (!ask.Suits(n) || !covered(shortOf(ask.needs(n), n.Capacity())))
	}
	if len(ruledOut[obstacle{}]) > 0 {
		w.Reason = "there is room now, and it goes by priority and age"
		return w
	}
	var parts []string
	// The nodes that came closest to fitting say most, so they go first.
	for _, o := range slices.SortedFunc(maps.Keys(ruledOut), func(a, b obstacle) int {
		return cmp.Or(cmp.Compare(b.kind, a.kind), cmp.Compare(a.index, b.index))
	}) {
		reason := l.describe(ask, o, ruledOut[o])
		w.Obstacles, parts = append(w.Obstacles, &pb.Obstacle{Nodes: uint32(len(ruledOut[o])), Reason: reason}), append(parts, reason)
	}
	w.Reason = cmp.Or(strings.Join(parts, "; "), "there is no node")
	return w
}

func (l *Ledger) describe(ask *Ask, o obstacle, nodes []*store.Node) string {
	which := textfmt.Count(len(nodes), "node")
	if len(nodes) == 1 {
		which = "node " + nodes[0].Name
	}
	short := func(format string, amount func(store.Usage) int64) string {
		most := slices.MaxFunc(nodes, func(a, b *store.Node) int { return cmp.Compare(amount(l.free(a)), amount(l.free(b))) })
		return fmt.Sprintf(format+", on %s", amount(ask.needs(most)), max(0, amount(l.free(most))), most.Name)
	}
	switch o.kind {
	case lacksMemory:
		return short("needs %d MiB; the most free is %d MiB", func(u store.Usage) int64 { return u.Memory })
	case lacksCPU:
		return short("needs %d MHz; the most free is %d MHz", func(u store.Usage) int64 { return u.CPU })
	case lacksCores:
		return short("needs cores = %d; the most free is %d", func(u store.Usage) int64 { return u.Cores })
	case lacksDisk:
		return short("needs %d MiB of disk; the most free is %d MiB", func(u store.Usage) int64 { return u.Disk })
	case portTaken:
		if port := l.takenPort(ask, nodes[0]); port != 0 {
			return fmt.Sprintf("port %d is taken on %s", port, which)
		}
		return "no dynamic port is free on " + which
	case limited:
		return fmt.Sprintf("%s rules out %s", constraint.Describe(ask.limits[o.index].Constraint), which)
	case filtered:
		return fmt.Sprintf("%s rules out %s", constraint.Describe(ask.filters[o.index].Constraint), which)
	case unequipped:
		return which + " " + ask.required[o.index].without
	case wrongDatacenter:
		return fmt.Sprintf("%s outside the datacenters %s", which, strings.Join(ask.Version.Spec.Datacenters, ", "))
	default:
		return which + map[kind]string{offline: " not connected", draining: " drained", cordoned: " cordoned", diskFull: " short of disk"}[o.kind]
	}
}
