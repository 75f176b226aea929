package store

import (
	"cmp"
	"maps"
	"slices"

	"muster/pb"
)

// This file knows the ports that are open on every node, and keeps each to one job.

// maxClusterPorts bounds those of all jobs together, since every node follows each.
const maxClusterPorts = 1000

// activeSpecs returns the job's current spec and those that its allocs run, or none if it is stopped.
func (j *Job) activeSpecs() []*pb.JobSpec {
	if !j.exists() || j.Stopped() {
		return nil
	}
	specs := []*pb.JobSpec{j.Spec()}
	for _, n := range sortedKeys(j.liveVersions) {
		if n != j.Record.Version {
			specs = append(specs, j.Versions[n].GetSpec())
		}
	}
	return specs
}

// indexClusterPorts notes whether any of a job's versions has a cluster port, after one has come or gone.
func (s *State) indexClusterPorts(j *Job, added *pb.Version) {
	if len(added.GetSpec().ClusterPorts()) > 0 {
		s.clusterPortJobs.Add(j.Key)
	}
	if added != nil || !s.clusterPortJobs.Has(j.Key) {
		return
	}
	for _, v := range j.Versions {
		if len(v.Spec.ClusterPorts()) > 0 {
			return
		}
	}
	delete(s.clusterPortJobs, j.Key)
}

// MayHaveClusterPorts reports whether some version of a job has a cluster port.
func (s *State) MayHaveClusterPorts(job JobKey) bool { return s.clusterPortJobs.Has(job) }

// ServesOthers reports whether a node may lead clients to other nodes' allocs.
func (s *State) ServesOthers(n *Node) bool {
	return n.Record.Info.HasPrivateNetwork() && (len(s.clusterPortJobs) > 0 || s.ingressNodes.Has(n.Name))
}

// ClusterPorts returns the ports that are to be open on every node, in order. One stays open while a rollout takes it away.
func (s *State) ClusterPorts() []*pb.ClusterPort {
	var ports []*pb.ClusterPort
	for _, key := range slices.SortedFunc(maps.Keys(s.clusterPortJobs), JobKey.Compare) {
		for _, spec := range s.jobs[key].activeSpecs() {
			for _, p := range spec.ClusterPorts() {
				ports = append(ports, &pb.ClusterPort{Number: p.Static, HostNetwork: p.HostNetwork, Namespace: key.Namespace, Job: key.Name})
			}
		}
	}
	slices.SortStableFunc(ports, func(a, b *pb.ClusterPort) int { return cmp.Compare(a.Number, b.Number) })
	return slices.CompactFunc(ports, func(a, b *pb.ClusterPort) bool { return a.Number == b.Number })
}

// checkClusterPorts refuses a spec that has another job's cluster port, or would make one of a port that another job has.
func (c *Change) checkClusterPorts(spec *pb.JobSpec) error {
	if len(spec.ClusterPorts()) > 0 {
		c.claimLocks = append(c.claimLocks, networkLock)
	}
	static, wanted := staticPortsOf(spec), spec.ClusterPorts()
	if len(static) == 0 {
		return nil
	}

	count := len(wanted)
	for _, p := range c.state.ClusterPorts() {
		owner := JobKey{Namespace: p.Namespace, Name: p.Job}
		if owner == c.Key {
			continue
		}
		if static.Has(p.Number) {
			return refusef("port %d is open on every node for %s; choose another", p.Number, c.nameOther(owner))
		}
		count++
	}
	if len(wanted) > 0 && count > maxClusterPorts {
		return refusef(`the cluster can have at most %d ports with publish = "cluster"`, maxClusterPorts)
	}

	for _, p := range wanted {
		if holder := c.state.jobWithPort(p.Static, c.Key); holder != nil {
			return refusef("port %d cannot be opened on every node, since %s has it; choose another", p.Static, c.nameOther(holder.Key))
		}
	}
	return nil
}

// nameOther names a job, unless it is another namespace's.
func (c *Change) nameOther(job JobKey) string {
	if job.Namespace != c.Key.Namespace {
		return "a job of another namespace"
	}
	return "job " + job.Name
}

func staticPortsOf(spec *pb.JobSpec) Set[uint32] {
	ports := Set[uint32]{}
	for _, g := range spec.GetGroups() {
		for _, p := range g.Ports {
			if p.Static != 0 {
				ports.Add(p.Static)
			}
		}
	}
	return ports
}

// jobWithPort returns a job, apart from one, that asks for a port or has an alloc with it. It returns nil if there is none.
func (s *State) jobWithPort(port uint32, except JobKey) *Job {
	if s.PortTaken(port) {
		for _, n := range s.Nodes() {
			for _, a := range n.PortHolders(port) {
				if a.Job.Key != except {
					return a.Job
				}
			}
		}
	}
	asksForIt := func(g *pb.Group) bool {
		return slices.ContainsFunc(g.Ports, func(p *pb.Port) bool { return p.Static == port })
	}
	for j := range s.Jobs() {
		if j.Key != except && !j.Stopped() && slices.ContainsFunc(j.Spec().Groups, asksForIt) {
			return j
		}
	}
	return nil
}
