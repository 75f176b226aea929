package placement

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"

	"muster/internal/base/textfmt"
	"muster/internal/job/constraint"
	"muster/internal/job/redact"
	"muster/pb"
	"muster/store"
)

// Explain says, in amounts, why none of the nodes can take an alloc.
func (l *Ledger) Explain(req *Request, nodes []*store.Node) *pb.Waiting {
	w := &pb.Waiting{
		Kind:     pb.Waiting_no_room,
		Group:    req.Group.Name,
		Unsuited: req.Unsuited(nodes),
	}

	byObstacle := map[obstacle][]*store.Node{}
	for _, n := range nodes {
		o := l.obstacle(req, n)
		byObstacle[o] = append(byObstacle[o], n)
	}
	if len(byObstacle[obstacle{kind: noObstacle}]) > 0 {
		w.Reason = "there is room now, and it goes by priority and age"
		return w
	}

	// The nodes that came nearest to fitting say the most, so they go first.
	obstacles := slices.SortedFunc(maps.Keys(byObstacle), func(a, b obstacle) int {
		return cmp.Or(cmp.Compare(b.kind, a.kind), cmp.Compare(a.index, b.index))
	})
	var reasons []string
	secrets := redact.Of(req.Version) // A reason may quote a constraint.
	for _, o := range obstacles {
		reason := secrets.Text(l.describeObstacle(req, o, byObstacle[o]))
		reasons = append(reasons, reason)
		w.OverQuota = w.OverQuota || o.kind == overQuota
		w.Obstacles = append(w.Obstacles, &pb.Obstacle{Nodes: uint32(len(byObstacle[o])), Reason: reason})
	}
	w.Reason = cmp.Or(strings.Join(reasons, "; "), "there is no node")
	return w
}

// couldEverFit reports whether the node could take an alloc if it were empty
// and open for work. A node that has yet to say what it offers might.
func (r *Request) couldEverFit(n *store.Node) bool {
	if !n.HasInfo() {
		return true
	}
	return r.Suits(n) && !lacksAny(shortfall(r.usageOn(n), n.Capacity()))
}

// Unsuited reports whether none of the nodes could take the alloc, even if it ran nothing else.
func (r *Request) Unsuited(nodes []*store.Node) bool {
	return !slices.ContainsFunc(nodes, r.couldEverFit)
}

// describeObstacle puts into words an obstacle that one or more nodes share.
func (l *Ledger) describeObstacle(req *Request, o obstacle, nodes []*store.Node) string {
	which := textfmt.Count(len(nodes), "node")
	if len(nodes) == 1 {
		which = "node " + nodes[0].Name
	}

	// lack fills in a format with the amount that is needed, and the most that one
	// of the nodes has free.
	lack := func(format string, amount func(store.Usage) int64) string {
		free := func(n *store.Node) int64 { return amount(l.free(n)) }
		roomiest := slices.MaxFunc(nodes, func(a, b *store.Node) int { return cmp.Compare(free(a), free(b)) })
		return fmt.Sprintf(format+", on %s", amount(req.usageOn(roomiest)), max(0, free(roomiest)), roomiest.Name)
	}

	switch o.kind {
	case wrongDatacenter:
		return fmt.Sprintf("%s outside the datacenters %s", which, strings.Join(req.Version.Spec.Datacenters, ", "))
	case unmetRequirement:
		return which + " " + req.requirements[o.index].unmet
	case failedConstraint:
		return fmt.Sprintf("%s rules out %s", constraint.Describe(req.constraints[o.index].Constraint), which)
	case nodeOffline:
		return which + " not connected"
	case nodeStalled:
		return which + " with a disk that does not answer"
	case nodeDraining:
		return which + " drained"
	case nodeCordoned:
		return which + " cordoned"
	case nodeDiskPressure:
		return which + " short of disk"
	case lacksFeature:
		return describeMissingFeature(req.features[o.index], nodes)
	case volumeAbsent:
		return fmt.Sprintf("%s waiting for the host volume %s, which is missing or not mounted (`muster node status` says why)",
			which, req.Group.Volumes[o.index].Source)
	case routeClash:
		return fmt.Sprintf("the network_range %s clashes with a route to %s on %s (`muster cluster set network_range=CIDR` changes it)",
			l.state.NetworkRange(), l.state.RouteClashes(nodes[0])[0], which)
	case tooManyCopies:
		return fmt.Sprintf("%s rules out %s", constraint.Describe(req.distinct[o.index].Constraint), which)
	case overQuota:
		return l.describeQuota(req, quotas[o.index], nodes[0])
	case lacksMemory:
		return lack("needs %d MiB; the most free is %d MiB", func(u store.Usage) int64 { return u.Memory })
	case lacksCores:
		return lack("needs cores = %d; the most free is %d", func(u store.Usage) int64 { return u.Cores })
	case lacksCPU:
		return lack("needs %d MHz; the most free is %d MHz", func(u store.Usage) int64 { return u.CPU })
	case lacksDisk:
		return lack("needs %d MiB of disk; the most free is %d MiB", func(u store.Usage) int64 { return u.Disk })
	case lacksPort:
		if port := l.takenStaticPort(req, nodes[0]); port != 0 {
			return fmt.Sprintf("port %d is taken on %s", port, which)
		}
		return "no dynamic port is free on " + which
	case lacksAddress:
		return fmt.Sprintf("%s with %d allocs on the private network, which is the limit", which, pb.MaxPrivateAllocs)
	}
	return which
}

// describeMissingFeature names the nodes, since each of them has to be upgraded.
func describeMissingFeature(name string, nodes []*store.Node) string {
	use := "the feature " + name // A newer leader may have accepted the job.
	if f := pb.FindFeature(name); f != nil {
		use = f.Use
	}
	names := make([]string, len(nodes))
	for i, n := range nodes {
		names[i] = n.Name
	}
	return fmt.Sprintf("%s needs a newer muster; upgrade %s", use, textfmt.JoinFirst(names, 5))
}
