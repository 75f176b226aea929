package placement

import (
	"fmt"
	"strconv"
	"strings"

	"muster/internal/job/constraint"
	"muster/pb"
	"muster/store"
)

// Request is what one alloc of a group, in one version of its job, needs from a node.
type Request struct {
	Job     *store.Job
	Version *pb.Version
	Group   *pb.Group

	size     store.SizeClass
	hasData  bool
	anchored bool
	// These cache the group's methods for the private network.
	wantsNetwork, needsNetwork bool
	requirements               requirements
	// features holds the names of the features that the node's build must have.
	features    []string
	constraints []nodeConstraint
	distinct    []distinctConstraint
	// affinities holds a test for each of Group.Affinities, in the same order.
	affinities []constraint.Predicate

	namespace    *pb.NamespaceRecord // nil for the defaults
	hasQuota     bool
	withoutQuota *Request // caches the method's result
	// sparesOthers says that it evicts nothing of another namespace, and hidesHost that its exec tasks are confined.
	sparesOthers, hidesHost bool
}

// nodeConstraint is a constraint that depends on the node alone.
type nodeConstraint struct {
	*pb.Constraint
	passes constraint.Predicate
}

// distinctConstraint limits how many copies may share a node, or a value of one of its attributes.
type distinctConstraint struct {
	*pb.Constraint
	// group is the group whose copies are counted, or store.EveryGroup.
	group     string
	maxCopies int
}

// NewRequest returns the request of the named group in a version of job.
func NewRequest(state *store.State, job *store.Job, version *pb.Version, groupName string) *Request {
	group := version.Spec.Group(groupName)
	needs := group.Needs()
	namespace := state.Namespace(job.Key.Namespace)
	req := &Request{
		Job:     job,
		Version: version,
		Group:   group,
		size: store.SizeClass{
			Priority: priorityOf(job, version),
			Usage: store.Usage{
				CPU:    int64(needs.Cpu),
				Memory: int64(needs.Memory),
				Disk:   int64(group.EphemeralDisk.GetSize()),
				Cores:  int64(needs.Cores),
			},
		},
		hasData:      group.Data() != "",
		anchored:     group.Anchored(),
		wantsNetwork: group.WantsPrivateNetwork(),
		needsNetwork: group.NeedsPrivateNetwork(),
		requirements: requirementsOf(group),
		features:     version.FeaturesOf(groupName),

		namespace:    namespace,
		hasQuota:     namespace.HasQuota(),
		sparesOthers: job.Record.Confined && !namespace.Allows(pb.AllowPreemption),
		hidesHost:    job.Record.Confined && !namespace.Allows(pb.AllowHostPaths) && group.SeesHostFiles(),
	}
	if req.hidesHost {
		req.features = append(req.features, pb.Confinement)
	}
	req.compileConstraints()
	return req
}

// priorityOf returns the priority with which a version of a job is placed.
//
// An older version of a service gets no higher a priority than the current one.
// Otherwise it would evict work to make room that the current one cannot keep.
func priorityOf(job *store.Job, version *pb.Version) int {
	if version.Spec.Batch() {
		return int(version.Spec.Priority)
	}
	return int(min(version.Spec.Priority, job.Spec().GetPriority()))
}

// compileConstraints prepares the group's constraints and affinities for testing. It
// ignores errors: the job was validated when it was submitted, and a test that does not
// compile passes no node.
func (r *Request) compileConstraints() {
	for _, c := range r.Group.Constraints {
		if !constraint.CountsAllocs(c) {
			test, _ := constraint.Compile(c)
			r.constraints = append(r.constraints, nodeConstraint{Constraint: c, passes: test})
			continue
		}

		group := r.Group.Name
		if c.JobWide {
			group = store.EveryGroup
		}
		maxCopies, _ := strconv.Atoi(c.Value)
		r.distinct = append(r.distinct, distinctConstraint{Constraint: c, group: group, maxCopies: maxCopies})
	}

	for _, affinity := range r.Group.Affinities {
		test, _ := constraint.Compile(affinity.When)
		r.affinities = append(r.affinities, test)
	}
}

// HasDistinctConstraint reports whether where an alloc fits depends on where the
// job's other allocs are.
func (r *Request) HasDistinctConstraint() bool { return len(r.distinct) > 0 }

// HasData reports whether the group keeps data on its node, so that where an
// alloc goes depends on where its slot has run before.
func (r *Request) HasData() bool { return r.hasData }

// Anchored reports whether a slot must stay on the node that holds its data. If it is false, that
// node is only preferred.
func (r *Request) Anchored() bool { return r.anchored }

// Shape returns a key that two requests share only if each fits wherever the other does.
func (r *Request) Shape() string {
	var shape strings.Builder
	fmt.Fprintf(&shape, "%v %q %s %q %t", r.size, r.Version.Spec.Datacenters, r.Version.Spec.Type, r.features, r.wantsNetwork)
	for _, required := range r.requirements {
		shape.WriteString(required.unmet)
	}
	for _, c := range r.constraints {
		fmt.Fprintf(&shape, " %q", constraint.Describe(c.Constraint))
	}
	for _, port := range r.Group.Ports {
		fmt.Fprintf(&shape, " %d%q%t", port.Static, port.HostNetwork, port.Cluster)
	}

	if r.hasQuota || r.sparesOthers {
		fmt.Fprintf(&shape, " in %q %t", r.Job.Key.Namespace, r.sparesOthers)
	}

	// In these cases the job's own allocs bear on where it fits, so no other
	// job has the same shape.
	if r.HasDistinctConstraint() || r.hasData || r.hasLowerPriorityVersion() {
		fmt.Fprintf(&shape, " %s %q", r.Job.Record.Id, r.Group.Name)
	}
	return shape.String()
}

// hasLowerPriorityVersion reports whether the job may have allocs of a lower priority than
// the request's. The job cannot evict those itself, but another job with the same needs could.
func (r *Request) hasLowerPriorityVersion() bool {
	for _, version := range r.Job.Versions {
		if version.Spec.Priority < r.Version.Spec.Priority {
			return true
		}
	}
	return false
}

// usageOn returns what an alloc takes from a node. Each reserved core also counts as its
// share of the node's MHz.
func (r *Request) usageOn(n *store.Node) store.Usage {
	usage := r.size.Usage
	if usage.Cores > 0 {
		capacity := n.Capacity()
		usage.CPU += usage.Cores * capacity.CPU / max(1, capacity.Cores)
	}
	return usage
}
