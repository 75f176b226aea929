package reconciler

import (
	"cmp"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"muster/internal/job/constraint"
	"muster/internal/job/specdiff"
	"muster/pb"
	"muster/reconciler/internal/placement"
	"muster/store"
)

// This file checks what must always hold of a testCluster. The checks look at
// the allocs themselves, and trust none of the planner's indexes.

// checkAtRest has a new planner look at everything. It must find nothing to do.
func (tc *testCluster) checkAtRest() {
	tc.t.Helper()
	plan := NewPlanner().Plan(tc.State, tc.FullDelta(), tc.now, tc.rng)
	if len(plan.Changes) > 0 {
		tc.t.Fatalf("a second pass is not empty:\n%s\n%+v", strings.Join(tc.describePlan(plan), "\n"), *plan.Changes[0])
	}
}

// checkCommitted checks the placements and the evictions of a plan that has just been committed.
func (tc *testCluster) checkCommitted(plan Plan) {
	tc.t.Helper()
	for _, c := range plan.Changes {
		for i, p := range c.Place {
			a := tc.Alloc(p.Alloc)
			tc.checkFits(a, c.Place[i+1:])
			tc.checkStaysWithData(a)
			tc.checkNoSecondCopy(a)
			tc.checkPulledFirst(c, a)
		}
		for _, p := range c.Preempt {
			tc.checkEviction(tc.Alloc(p.Alloc.ID), tc.Alloc(p.By))
		}
	}
}

func (tc *testCluster) checkFits(a *store.Alloc, placedLater []store.Placement) {
	tc.t.Helper()
	check := fitCheck{
		cluster:     tc,
		job:         a.Job,
		spec:        a.Job.Versions[a.Version()].Spec,
		group:       a.Group(),
		node:        tc.Node(a.Placed.Node),
		self:        a,
		placedLater: placedLater,
	}
	if why := check.obstacle(); why != "" {
		tc.t.Fatalf("%s was placed on %s, which %s", a.Job.SlotName(a.Slot()), a.Placed.Node, why)
	}
}

func (tc *testCluster) checkStaysWithData(a *store.Alloc) {
	tc.t.Helper()
	last := lastStarted(a.Job.Slots[a.Slot()])
	if last == nil || last.Placed.Node == a.Placed.Node || tc.Node(last.Placed.Node) == nil {
		return
	}
	if a.Group().Anchored() && last.Group().Anchored() && !tc.dataAbandoned(last) && !tc.renamedSince(last) {
		tc.t.Fatalf("%s has left its data on %s", a.Job.SlotName(a.Slot()), last.Placed.Node)
	}
}

// lastStarted returns a slot's newest alloc that was started, or nil.
func lastStarted(slot *store.Slot) *store.Alloc {
	for _, a := range slices.Backward(slot.Allocs) {
		startedUnclaimed := !a.Placed.Claim && a.Status != nil
		if a.Claimed() || startedUnclaimed {
			return a
		}
	}
	return nil
}

// dataAbandoned reports whether an alloc's data was given up, by itself or with its node. Another
// node may have that name now.
func (tc *testCluster) dataAbandoned(a *store.Alloc) bool {
	nodeRemoved := pb.AsTime(tc.NodeRemoval(a.Placed.Node).GetTime()).After(a.Placed.Time.AsTime())
	return nodeRemoved || a.Intent.GetAbandonedIn() != 0 || a.Intent.GetStop() == pb.Intent_node_removed
}

// renamedSince reports whether another group has had the alloc's index in a later change, and
// so perhaps its data.
func (tc *testCluster) renamedSince(a *store.Alloc) bool {
	return slices.ContainsFunc(tc.allocs(), func(later *store.Alloc) bool {
		renamed := later.Job == a.Job && later.Placed.Group != a.Placed.Group && a.Job.Spec().Group(later.Placed.Group) == nil
		return renamed && later.Placed.Index == a.Placed.Index && later.Placed.Change > a.Placed.Change
	})
}

// checkNoSecondCopy checks that a new alloc of a service with replace = false is alone in its slot.
func (tc *testCluster) checkNoSecondCopy(a *store.Alloc) {
	tc.t.Helper()
	if a.Group().GetDisconnect().GetReplace() || a.Placed.Run != "" {
		return
	}
	for _, other := range a.Job.Slots[a.Slot()].Allocs {
		if other != a && other.Assigned() {
			tc.t.Fatalf("%s has a second copy", a.Job.SlotName(a.Slot()))
		}
	}
}

func (tc *testCluster) checkEviction(victim, by *store.Alloc) {
	tc.t.Helper()
	if by == nil || by.Placed.Node != victim.Placed.Node || by.Priority() < victim.Priority()+10 || by.Job == victim.Job {
		tc.t.Fatalf("%s was evicted for %v", victim.Job.SlotName(victim.Slot()), by)
	}
}

// fitCheck is a naive test of whether a node can hold an alloc of a group beside its
// other wanted allocs.
type fitCheck struct {
	cluster *testCluster
	job     *store.Job
	spec    *pb.JobSpec
	group   *pb.Group
	node    *store.Node
	// self is the alloc, if it has been placed already.
	self *store.Alloc
	// placedLater may be of a version with other constraints, so they count only for room.
	placedLater []store.Placement
}

// obstacle says why the node cannot hold the alloc, or returns "".
func (f fitCheck) obstacle() string {
	r := f.node.Record
	cordoned := r.Cordoned && f.spec.Type != pb.JobSpec_system
	if !f.node.Online || r.Drain != nil || r.DiskPressure != "" || cordoned {
		return "takes no work"
	}

	others := f.cluster.allocsWhere(func(a *store.Alloc) bool {
		return a != f.self && a.Wanted() && f.cluster.Node(a.Placed.Node) != nil
	})
	var neighbours []*pb.Placed
	for _, a := range others {
		if a.Placed.Node == f.node.Name {
			neighbours = append(neighbours, a.Placed)
		}
	}

	switch {
	case slices.ContainsFunc(neighbours, f.sharesCore):
		return "has given out the core"
	case slices.ContainsFunc(neighbours, f.sharesPort):
		return "has given out the port"
	case f.overcommits(neighbours):
		return "is overcommitted"
	}

	earlier := slices.DeleteFunc(others, func(a *store.Alloc) bool {
		return slices.ContainsFunc(f.placedLater, func(p store.Placement) bool { return p.Alloc == a.ID })
	})
	for _, c := range f.group.Constraints {
		if f.breaks(c, earlier) {
			return "breaks " + constraint.Describe(c)
		}
	}
	return ""
}

func (f fitCheck) sharesCore(other *pb.Placed) bool {
	return f.self != nil && intersect(f.self.Placed.Cores, other.Cores)
}

func (f fitCheck) sharesPort(other *pb.Placed) bool {
	if f.self != nil {
		return intersect(f.endpoints(f.self.Placed), f.endpoints(other))
	}

	info := f.node.Record.Info
	var wanted []string
	for _, p := range f.group.Ports {
		wanted = append(wanted, fmt.Sprint(cmp.Or(info.HostNetworks[p.HostNetwork], info.Host()), " ", p.Static))
	}
	return intersect(wanted, f.endpoints(other))
}

// endpoints returns the address and number of each port of an alloc on the node.
func (f fitCheck) endpoints(placed *pb.Placed) []string {
	var endpoints []string
	for name, port := range placed.Ports {
		endpoints = append(endpoints, fmt.Sprint(placed.Host(name, f.node.Record.Info), " ", port))
	}
	return endpoints
}

func intersect[T comparable](a, b []T) bool {
	return slices.ContainsFunc(a, func(v T) bool { return slices.Contains(b, v) })
}

func (f fitCheck) overcommits(neighbours []*pb.Placed) bool {
	info, needs := f.node.Record.Info, f.group.Needs()
	cpu := needs.Cpu + needs.Cores*info.Capacity.Cpu/uint32(max(1, len(info.Cores)))
	memory := needs.Memory
	disk := f.group.EphemeralDisk.GetSize()
	cores := int(needs.Cores)
	for _, placed := range neighbours {
		cpu += placed.Cpu
		memory += placed.Memory
		disk += placed.Disk
		cores += len(placed.Cores)
	}
	return cpu > info.Capacity.Cpu || memory > info.Capacity.Memory || disk > info.Disk || cores > len(info.Cores)
}

// breaks reports whether the alloc breaks a constraint, given the other allocs in the cluster.
func (f fitCheck) breaks(c *pb.Constraint, others []*store.Alloc) bool {
	attributes := func(n *store.Node) constraint.Node { return constraint.Node{Name: n.Name, Info: n.Record.Info} }
	if !constraint.CountsAllocs(c) {
		passes, _ := constraint.Compile(c)
		return !passes(attributes(f.node))
	}

	valueOn := func(n *store.Node) (string, bool) {
		if c.Operator == constraint.DistinctHosts {
			return n.Name, true
		}
		return attributes(n).Resolve(c.Attribute)
	}
	value, known := valueOn(f.node)

	sharing := 0
	for _, a := range others {
		inScope := c.JobWide || a.Placed.Group == f.group.Name
		theirs, ok := valueOn(f.cluster.Node(a.Placed.Node))
		if a.Job == f.job && inScope && ok && theirs == value {
			sharing++
		}
	}
	maxCopies, _ := strconv.Atoi(c.Value)
	return !known || sharing >= max(1, maxCopies)
}

// checkNothingWaitsThatFits checks that fitCheck agrees with each note of a lack of room.
func (tc *testCluster) checkNothingWaitsThatFits() {
	for job := range tc.Jobs() {
		for _, note := range job.Waiting {
			if note.Kind != pb.Waiting_no_room {
				continue
			}
			spec := tc.specThatWaits(job, note)
			for _, n := range tc.nodesWaitedFor(job, spec, note) {
				check := fitCheck{cluster: tc, job: job, spec: spec, group: spec.Group(note.Group), node: n}
				if check.obstacle() == "" && !tc.exceedsQuota(job, check.group) {
					tc.t.Fatalf("%s waits, and fits on %s", job.GroupName(note.Group), n.Name)
				}
			}
		}
	}
}

// exceedsQuota reports whether one more alloc of a group would exceed a quota for allocs or for memory.
func (tc *testCluster) exceedsQuota(job *store.Job, group *pb.Group) bool {
	quota := tc.Namespace(job.Key.Namespace)
	if quota == nil {
		return false
	}
	allocs, memory := uint32(1), group.Needs().Memory
	for _, a := range tc.allocs() {
		if a.Job.Key.Namespace == job.Key.Namespace && a.Wanted() && a.State() != pb.Alloc_unknown {
			allocs++
			memory += a.Placed.Memory
		}
	}
	tooMany := quota.Allocs != nil && allocs > *quota.Allocs
	tooLarge := quota.Memory != nil && memory > *quota.Memory
	return tooMany || tooLarge
}

// specThatWaits returns the version that a note says fits nowhere.
func (tc *testCluster) specThatWaits(job *store.Job, note *pb.Waiting) *pb.JobSpec {
	if note.KeptVersion != nil {
		return job.Versions[*note.KeptVersion].Spec
	}
	if run := tc.Run(note.Run); run != nil {
		launchedBy := job.Versions[run.Version].Spec
		if specdiff.NeedsReplacement(launchedBy.Group(note.Group), job.Spec().Group(note.Group)) {
			return launchedBy
		}
	}
	return job.Spec()
}

// nodesWaitedFor returns the nodes on which room would end the wait of one of a note's slots.
func (tc *testCluster) nodesWaitedFor(job *store.Job, spec *pb.JobSpec, note *pb.Waiting) []*store.Node {
	var nodes []*store.Node
	if spec.PerNode() {
		for _, n := range tc.Nodes() {
			if !slotWaits(job, store.SlotID{Run: note.Run, Group: note.Group, Node: n.Name}, note) {
				continue
			}
			if note.Run != "" || placement.NewRequest(tc.State, job, job.Current(), note.Group).Suits(n) {
				nodes = append(nodes, n)
			}
		}
		return nodes
	}

	count := job.Spec().Group(note.Group).GetCount()
	if run := tc.Run(note.Run); run != nil {
		count = job.Versions[run.Version].Spec.Group(note.Group).Count
	}
	for index := range count {
		id := store.SlotID{Run: note.Run, Group: note.Group, Index: index}
		if !slotWaits(job, id, note) {
			continue
		}
		home := tc.Home(job, id)
		if home == nil || !spec.Group(note.Group).Anchored() {
			return tc.Nodes()
		}
		if n := tc.HomeNode(home); n != nil {
			nodes = append(nodes, n)
		}
	}
	return nodes
}

// slotWaits reports whether a slot is surely one of those that a note of a lack of room is about.
func slotWaits(job *store.Job, id store.SlotID, note *pb.Waiting) bool {
	// A slot with a record may have failed and wait for its next attempt, or be
	// a run's and be done.
	slot := job.Slots[id]
	if slot != nil {
		if slot.Record != nil || slices.ContainsFunc(slot.Allocs, (*store.Alloc).Assigned) {
			return false
		}
	}
	if !hasTwoVersions(job, id.Group) {
		return true
	}

	// A slot that the new version has had waits with that one, and any other with the fallback.
	last := slot.Last()
	hadNewVersion := last != nil &&
		!specdiff.NeedsReplacement(last.Group(), job.Spec().Group(id.Group)) &&
		last.Intent.GetStop() != pb.Intent_scaled_down
	return hadNewVersion == (note.KeptVersion == nil)
}

// hasTwoVersions reports whether a group's slots may be given either the current version or a
// fallback with other tasks.
func hasTwoVersions(job *store.Job, group string) bool {
	progress := job.Deployment.Group(group)
	if progress == nil || progress.FallbackVersion == nil {
		return false
	}
	trusted := progress.Proof == pb.GroupProgress_proven && job.Deployment.State != pb.Deployment_failed
	return !trusted && specdiff.NeedsReplacement(job.Versions[*progress.FallbackVersion].Spec.Group(group), job.Spec().Group(group))
}
