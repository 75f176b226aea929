// Package placement decides where an alloc goes. It knows nothing of why the
// alloc is wanted, and has no clock and no I/O.
//
//	ask.go      what an alloc needs, and which nodes suit it
//	require.go  what such a node must offer
//	ledger.go   whether it fits, as one plan leaves the cluster
//	evict.go    what would have to go for it to fit
//	picker.go   which node is best
//	explain.go  why none will do
package placement

import (
	"fmt"
	"path"
	"slices"
	"strconv"
	"strings"

	"muster/internal/job/constraint"
	"muster/pb"
	"muster/store"
)

// Ask is what one alloc of a group needs from a node.
type Ask struct {
	Job     *store.Job
	Version *pb.Version
	Group   *pb.Group

	size       store.Size
	hasData    bool
	anchored   bool
	required   []requirement
	filters    []filter
	limits     []limit
	affinities []constraint.Test
}

// filter is a constraint on the node alone.
type filter struct {
	*pb.Constraint
	passes constraint.Test
}

// limit is a constraint on how many copies may share a value of the node's.
type limit struct {
	*pb.Constraint
	group string
	most  int
}

// NewAsk returns the needs of the group of that name in a version of job.
func NewAsk(job *store.Job, version *pb.Version, name string) *Ask {
	group := version.Spec.Group(name)
	ask := &Ask{Job: job, Version: version, Group: group}
	needs := group.Needs()
	priority := version.Spec.Priority
	if !version.Spec.Batch() { // or an old version would evict work to make room that the new one cannot keep
		priority = min(priority, job.Spec().GetPriority())
	}
	ask.size = store.Size{Priority: int(priority), Usage: store.Usage{
		CPU: int64(needs.Cpu), Memory: int64(needs.Memory), Disk: int64(group.EphemeralDisk.GetSize()), Cores: int64(needs.Cores),
	}}
	ask.required, ask.hasData, ask.anchored = requirements(group), group.Data() != "", group.Anchored()
	// Values were checked when the file was read, and a test that does not compile passes no node.
	for _, c := range group.Constraints {
		if !constraint.Counts(c) {
			test, _ := constraint.Compile(c)
			ask.filters = append(ask.filters, filter{c, test})
			continue
		}
		l := limit{Constraint: c, group: name}
		if l.most, _ = strconv.Atoi(c.Value); c.JobWide {
			l.group = store.EveryGroup
		}
		ask.limits = append(ask.limits, l)
	}
	for _, a := range group.Affinities {
		test, _ := constraint.Compile(a.When)
		ask.affinities = append(ask.affinities, test)
	}
	return ask
}

// Shape is the same for two asks if one fits wherever the other does.
func (a *Ask) Shape() string {
	var shape strings.Builder
	fmt.Fprintf(&shape, "%v %q %s", a.size, a.Version.Spec.Datacenters, a.Version.Spec.Type)
	for _, r := range a.required {
		shape.WriteString(r.without)
	}
	for _, f := range a.filters {
		fmt.Fprintf(&shape, " %q", constraint.Describe(f.Constraint))
	}
	for _, p := range a.Group.Ports {
		fmt.Fprintf(&shape, " %d%q", p.Static, p.HostNetwork)
	}
	if a.Limited() || a.hasData || a.outranksItself() {
		fmt.Fprintf(&shape, " %s %q", a.Job.Record.Id, a.Group.Name)
	}
	return shape.String()
}

// outranksItself reports whether the job may have allocs that another of the same priority could evict.
func (a *Ask) outranksItself() bool {
	for _, v := range a.Job.Versions {
		if v.Spec.Priority < a.Version.Spec.Priority {
			return true
		}
	}
	return false
}

// Limited reports whether where an alloc fits depends on where the job's others are.
func (a *Ask) Limited() bool { return len(a.limits) > 0 }

// HasData reports whether where an alloc goes depends on where its slot has run before.
func (a *Ask) HasData() bool { return a.hasData }

// Anchored reports whether a slot must then stay on that node.
func (a *Ask) Anchored() bool { return a.anchored }

// obstacle is why a node cannot take an alloc. The later, the nearer it came.
type obstacle struct {
	kind  kind
	index int // of the requirement, the filter or the limit
}

type kind int

const (
	none kind = iota
	wrongDatacenter
	unequipped
	filtered
	offline
	draining
	cordoned
	diskFull
	limited
	// Evicting can mend the rest.
	lacksMemory
	lacksCores
	lacksCPU
	lacksDisk
	portTaken
)

func view(n *store.Node) constraint.Node {
	return constraint.Node{Name: n.Name, ID: n.Record.Id, Info: n.Record.Info}
}

// Suits reports whether the group may run on the node at all, room apart.
func (a *Ask) Suits(n *store.Node) bool { return a.mismatch(n).kind == none }

func (a *Ask) mismatch(n *store.Node) obstacle {
	info, datacenters := n.Record.GetInfo(), a.Version.Spec.Datacenters
	inDatacenter := func(glob string) bool {
		ok, _ := path.Match(glob, info.GetDatacenter()) // globs are checked when the file is read
		return ok
	}
	if len(datacenters) > 0 && !slices.ContainsFunc(datacenters, inDatacenter) {
		return obstacle{kind: wrongDatacenter}
	}
	for i, r := range a.required {
		if !r.met(info) {
			return obstacle{unequipped, i}
		}
	}
	for i, f := range a.filters {
		if !f.passes(view(n)) {
			return obstacle{filtered, i}
		}
	}
	return obstacle{}
}

// closed says why a node that suits the group takes no new alloc of it now.
func (a *Ask) closed(n *store.Node) kind {
	switch r := n.Record; {
	case !n.Ready() || !n.Online:
		return offline
	case r.Drain != nil:
		return draining
	case r.Cordoned && a.Version.Spec.Type != pb.JobSpec_system:
		return cordoned
	case r.DiskPressure != "":
		return diskFull
	}
	return none
}
