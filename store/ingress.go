package store

import (
	"cmp"
	"maps"
	"slices"

	"muster/pb"
)

// This file knows which jobs have routes for which hosts, and keeps each host to one namespace.

const (
	// ingressLock is the key lock of all who may give a job a route.
	ingressLock = "ingress"
	// maxHostsOfJob bounds the hosts in one job's ingress blocks.
	maxHostsOfJob = 10_000
)

// hostIndex holds the hosts that any kept version of a job names.
type hostIndex struct {
	jobs map[string]Set[JobKey]
	// covered has those hosts by their wildcard.
	covered map[string]Set[string]
	// rules has each such version's rules, by their host.
	rules map[*pb.Version]map[string][]pb.IngressRule
	// troubles says what is wrong with hosts' certificates. Only the leader knows.
	troubles map[string]*pb.CertificateStatus
}

func newHostIndex() hostIndex {
	return hostIndex{
		jobs:     map[string]Set[JobKey]{},
		covered:  map[string]Set[string]{},
		rules:    map[*pb.Version]map[string][]pb.IngressRule{},
		troubles: map[string]*pb.CertificateStatus{},
	}
}

// indexHosts follows a change to one of a job's versions, which the job already shows. Either may be nil.
func (s *State) indexHosts(j *Job, old, added *pb.Version) {
	ix := &s.hosts
	for _, rule := range added.GetSpec().IngressRules() {
		if ix.rules[added] == nil {
			ix.rules[added] = map[string][]pb.IngressRule{}
		}
		ix.rules[added][rule.Host] = append(ix.rules[added][rule.Host], rule)
		addMember(ix.jobs, rule.Host, j.Key)
		addMember(ix.covered, pb.WildcardOf(rule.Host), rule.Host)
	}

	dropped := ix.rules[old]
	delete(ix.rules, old)
	for host := range dropped {
		hasHost := func(v *pb.Version) bool { return ix.rules[v][host] != nil }
		if slices.ContainsFunc(slices.Collect(maps.Values(j.Versions)), hasHost) {
			continue
		}
		if deleteMember(ix.jobs, host, j.Key); ix.jobs[host] == nil {
			deleteMember(ix.covered, pb.WildcardOf(host), host)
		}
	}
}

// RoutedVersions returns those of a job's versions whose routes hold: the current
// one, and then those that its allocs run, newest first. It leaves out any that has none.
func (s *State) RoutedVersions(j *Job) []*pb.Version {
	if j == nil || len(s.hosts.rules) == 0 {
		return nil
	}
	versions := []*pb.Version{j.Current()}
	for _, n := range slices.Backward(sortedKeys(j.liveVersions)) {
		if n != j.Record.Version {
			versions = append(versions, j.Versions[n])
		}
	}
	return slices.DeleteFunc(versions, func(v *pb.Version) bool { return s.hosts.rules[v] == nil })
}

// RoutedJobs returns the jobs that may have routes, in no order.
func (s *State) RoutedJobs() []JobKey {
	jobs := Set[JobKey]{}
	for _, keys := range s.hosts.jobs {
		maps.Copy(jobs, keys)
	}
	return slices.Collect(maps.Keys(jobs))
}

// IngressNodes returns the nodes that serve routes, in order.
func (s *State) IngressNodes() []*Node {
	var nodes []*Node
	for _, name := range sortedKeys(s.ingressNodes) {
		nodes = append(nodes, s.Node(name))
	}
	return nodes
}

// UsesIngress reports whether the ingress has anything to do.
func (s *State) UsesIngress() bool {
	return len(s.ingressNodes)+len(s.hosts.jobs)+len(s.certificates) > 0
}

// HostsOf returns the hosts that a version has routes for, in order.
func (s *State) HostsOf(v *pb.Version) []string { return slices.Sorted(maps.Keys(s.hosts.rules[v])) }

// HasRoute reports whether a version, which may be nil, has a rule for a host and a path.
func (s *State) HasRoute(v *pb.Version, host, path string) bool {
	return slices.ContainsFunc(s.hosts.rules[v][host], func(rule pb.IngressRule) bool { return rule.Path == path })
}

// JobRule is an ingress rule that holds.
type JobRule struct {
	pb.IngressRule
	Job *Job
}

// RulesFor returns a host's rules. Those of jobs that are not stopped come first, and of each job those of newer versions.
func (s *State) RulesFor(host string) []JobRule {
	var running, stopped []JobRule
	for _, key := range slices.SortedFunc(maps.Keys(s.hosts.jobs[host]), JobKey.Compare) {
		j, list := s.Job(key), &running
		if j != nil && j.Stopped() {
			list = &stopped
		}
		for _, v := range s.RoutedVersions(j) {
			for _, rule := range s.hosts.rules[v][host] {
				*list = append(*list, JobRule{IngressRule: rule, Job: j})
			}
		}
	}
	return append(running, stopped...)
}

// checkRoutes refuses a spec that would take requests from another job.
func (c *Change) checkRoutes(spec *pb.JobSpec) error {
	rules := spec.IngressRules()
	if len(rules) > maxHostsOfJob {
		return refusef("a job's ingress blocks can have at most %d hosts in all", maxHostsOfJob)
	}
	if len(rules) > 0 {
		c.claimLocks = append(c.claimLocks, ingressLock)
	}
	for _, rule := range rules {
		overlapping := []string{rule.Host, pb.WildcardOf(rule.Host)}
		if pb.IsWildcard(rule.Host) {
			overlapping = slices.Sorted(maps.Keys(c.state.hosts.covered[rule.Host]))
		}
		for _, host := range overlapping {
			for _, other := range c.state.RulesFor(host) {
				if err := c.checkClash(rule, other); err != nil {
					return err
				}
			}
		}
	}
	return nil
}

func (c *Change) checkClash(rule pb.IngressRule, other JobRule) error {
	key := other.Job.Key
	switch {
	case key.Namespace != c.Key.Namespace && c.KeptToNamespace:
		return refusef("the host %s belongs to another namespace", rule.Host)
	case key.Namespace != c.Key.Namespace:
		return refusef("the host %s belongs to the namespace %s, whose job %s has the route %s%s; a host is free once no job there names it",
			rule.Host, key.Namespace, key.Name, other.Host, other.Path)
	case key == c.Key || other.Job.Stopped() || other.Host != rule.Host || other.Path != rule.Path || other.Service.Name == rule.Service.Name:
		return nil
	}
	return refusef("%s%s already leads to the service %q of job %s; stop that job, or to share the route give both services one name",
		rule.Host, rule.Path, other.Service.Name, key.Name)
}

// checkClaims refuses a spec that asks for a port or a route which another job has.
func (c *Change) checkClaims(spec *pb.JobSpec) error {
	return cmp.Or(c.checkClusterPorts(spec), c.checkRoutes(spec))
}

// NoteCertificateTrouble says what is wrong with a host's certificate, or with nil that nothing is.
func NoteCertificateTrouble(host string, status *pb.CertificateStatus) Note {
	return func(s *State, d *Delta) {
		setOrDelete(s.hosts.troubles, host, status)
		for job := range s.hosts.jobs[host] {
			d.markJob(job)
		}
	}
}

// CertificateTroubles returns what is wrong with the certificates of a job's hosts.
func (s *State) CertificateTroubles(j *Job) map[string]*pb.CertificateStatus {
	if len(s.hosts.troubles) == 0 {
		return nil
	}
	troubles := map[string]*pb.CertificateStatus{}
	for host := range s.hosts.rules[j.Current()] {
		setOrDelete(troubles, host, s.hosts.troubles[host])
	}
	return troubles
}
