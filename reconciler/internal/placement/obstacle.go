package placement

import (
	"path"
	"slices"

	"muster/internal/job/constraint"
	"muster/pb"
	"muster/store"
)

// obstacle is why a node cannot take an alloc. The zero value says that it can.
type obstacle struct {
	kind obstacleKind
	// index says which of the request's requirements, features, volumes, constraints or
	// distinct constraints is in the way, or which of the quotas.
	index int
}

// obstacleKind is ordered: the higher the kind, the nearer the node came to fitting.
type obstacleKind int

const (
	noObstacle obstacleKind = iota

	// The node does not suit the group.
	wrongDatacenter
	unmetRequirement
	failedConstraint

	// The node is not open for work.
	nodeOffline
	nodeStalled
	nodeDraining
	nodeCordoned
	nodeDiskPressure

	// The node's build lacks a feature. Unlike a node that does not suit, it keeps the allocs that it has.
	lacksFeature

	// A host volume is not there yet. The node keeps its allocs, and its per-node slots wait.
	volumeAbsent

	// The private network would hide a route of the host's. The node keeps its allocs, as above.
	routeClash

	// One more copy would break a distinct constraint.
	tooManyCopies

	// One more alloc would exceed a quota of the namespace.
	overQuota

	// The node has no room.
	lacksMemory
	lacksCores
	lacksCPU
	lacksDisk
	lacksPort
	lacksAddress
)

// lacksRoom reports whether other allocs are in the way. No other obstacle can be
// cleared by evicting.
func (o obstacle) lacksRoom() bool { return o.kind >= lacksMemory }

// obstacle is the one test of whether a node can take an alloc now, with no eviction.
func (l *Ledger) obstacle(req *Request, n *store.Node) obstacle {
	if !n.HasInfo() {
		return obstacle{kind: nodeOffline}
	}
	if o := req.whyUnsuited(n); o.kind != noObstacle {
		return o
	}
	if kind := req.whyClosed(n); kind != noObstacle {
		return obstacle{kind: kind}
	}
	if i := req.missingFeature(n); i >= 0 {
		return obstacle{kind: lacksFeature, index: i}
	}
	if i := req.absentVolume(n); i >= 0 {
		return obstacle{kind: volumeAbsent, index: i}
	}
	if req.needsNetwork && len(l.state.RouteClashes(n)) > 0 {
		return obstacle{kind: routeClash}
	}
	for i, c := range req.distinct {
		if l.breaksDistinct(req, c, n) {
			return obstacle{kind: tooManyCopies, index: i}
		}
	}
	if i := l.exceededQuota(req, n); i >= 0 {
		return obstacle{kind: overQuota, index: i}
	}
	return obstacle{kind: l.whyNoRoom(req, n)}
}

// Suits reports whether the group may run on the node at all, whatever room it has and whether or
// not it is open for work.
func (r *Request) Suits(n *store.Node) bool { return r.whyUnsuited(n).kind == noObstacle }

func (r *Request) whyUnsuited(n *store.Node) obstacle {
	info := n.Record.GetInfo()
	if !r.allowsDatacenter(info.GetDatacenter()) {
		return obstacle{kind: wrongDatacenter}
	}
	for i, required := range r.requirements {
		if !required.metBy(info) {
			return obstacle{kind: unmetRequirement, index: i}
		}
	}
	for i, c := range r.constraints {
		if !c.passes(attributesOf(n)) {
			return obstacle{kind: failedConstraint, index: i}
		}
	}
	return obstacle{}
}

// AsksMoreOf reports whether the request requires a feature that the node lacks, and that an older version did not require.
func (r *Request) AsksMoreOf(n *store.Node, older *pb.Version) bool {
	return slices.ContainsFunc(r.features, func(name string) bool {
		// Confinement is for new allocs alone.
		return name != pb.Confinement && !n.Record.GetInfo().HasFeature(name) && !slices.Contains(older.FeaturesOf(r.Group.Name), name)
	})
}

// AfterUpgrade returns the request as it would be if every node had every feature.
func (r *Request) AfterUpgrade() *Request {
	upgraded := *r
	upgraded.features = nil
	return &upgraded
}

// missingFeature returns the index of the first required feature that the node lacks, or -1.
func (r *Request) missingFeature(n *store.Node) int {
	return slices.IndexFunc(r.features, func(name string) bool { return !n.Record.GetInfo().HasFeature(name) })
}

// absentVolume returns the index of the group's first volume that is absent on the node, or -1.
func (r *Request) absentVolume(n *store.Node) int {
	return slices.IndexFunc(r.Group.Volumes, func(v *pb.Volume) bool {
		return n.Record.GetInfo().GetAttributes()[pb.AbsentVolumeAttribute(v.Source)] != ""
	})
}

func (r *Request) allowsDatacenter(datacenter string) bool {
	globs := r.Version.Spec.Datacenters
	return len(globs) == 0 || slices.ContainsFunc(globs, func(glob string) bool {
		matches, _ := path.Match(glob, datacenter) // The globs were validated when the job was submitted.
		return matches
	})
}

// attributesOf returns a node as constraints, affinities and spreads see it.
func attributesOf(n *store.Node) constraint.Node {
	return constraint.Node{Name: n.Name, ID: n.Record.Id, Info: n.Record.Info}
}

// whyClosed says why a node that suits the group takes no new alloc of it now.
func (r *Request) whyClosed(n *store.Node) obstacleKind {
	switch {
	case n.Stalled():
		return nodeStalled
	case !n.Ready() || !n.Online:
		return nodeOffline
	case n.Record.Drain != nil:
		return nodeDraining
	case n.Record.Cordoned && r.Version.Spec.Type != pb.JobSpec_system:
		return nodeCordoned
	case n.Record.DiskPressure != "":
		return nodeDiskPressure
	}
	return noObstacle
}

// breaksDistinct reports whether one more copy on the node would break the
// constraint. A node that lacks the constraint's attribute always does.
func (l *Ledger) breaksDistinct(req *Request, c distinctConstraint, n *store.Node) bool {
	if c.Operator == constraint.DistinctHosts {
		return l.copiesOn(req.Job, c.group, n) > 0
	}
	value, ok := attributesOf(n).Resolve(c.Attribute)
	return !ok || l.copiesByValue(req.Job, c.group, c.Attribute)[value] >= c.maxCopies
}

// whyNoRoom returns the first resource that the node has too little of.
func (l *Ledger) whyNoRoom(req *Request, n *store.Node) obstacleKind {
	free, needs := l.free(n), req.usageOn(n)
	switch {
	case free.Memory < needs.Memory:
		return lacksMemory
	case needs.Cores > 0 && free.Cores < needs.Cores:
		return lacksCores
	case free.CPU < needs.CPU:
		return lacksCPU
	case needs.Disk > 0 && free.Disk < needs.Disk:
		return lacksDisk
	case l.takenStaticPort(req, n) != 0 || !l.hasDynamicPorts(req, n):
		return lacksPort
	case !l.hasPrivateAddress(req, n):
		return lacksAddress
	}
	return noObstacle
}
