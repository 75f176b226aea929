package job

import (
	"net/netip"
	"slices"
	"strconv"
	"strings"

	"muster/internal/base/textfmt"
	"muster/pb"
)

// This file has the rules for what a group asks of the private network.

const (
	// MaxUpstreams bounds those of one service.
	MaxUpstreams = 100
	maxPeers     = 1000
)

// requirePrivateNetwork reports whether a field is set in a group that can use it. In any other, that is an error.
func (s scope) requirePrivateNetwork(g *pb.Group, field string) bool {
	if s.isZero(field) {
		return false
	}
	if !g.WantsPrivateNetwork() && !slices.ContainsFunc(g.Tasks, func(t *pb.Task) bool { return t.Driver == nil }) {
		s.errorf(field, `%s is for a group on the private network; give it network { mode = "bridge" }, and its containers no network_mode`,
			s.name(field))
	}
	return g.WantsPrivateNetwork()
}

// completeWalls checks whom a group keeps to. Its scope is the group's network.
func (s scope) completeWalls(g *pb.Group) {
	n := g.Network
	if s.isSet("peers") && len(n.Peers) == 0 {
		n.Peers = []string{g.Name}
	}
	for _, field := range []string{"peers", "no_outbound"} {
		i := slices.IndexFunc(g.Tasks, func(t *pb.Task) bool { return !t.JoinsGroupNetwork() })
		if s.requirePrivateNetwork(g, field) && i >= 0 {
			s.errorf(field, "%s would not hold for the task %q, which has a network_mode of its own", s.name(field), g.Tasks[i].Name)
		}
	}

	if len(n.Peers) > maxPeers {
		s.errorf("peers", "a group can name at most %d peers", maxPeers)
		return
	}
	for _, peer := range n.Peers {
		s.checkResolved("peers", peer)
		job, group, isOfAJob := strings.Cut(peer, "/")
		if s.spec.Group(peer) != nil || (isOfAJob && job != "*" && CheckName(job) == nil && CheckName(group) == nil) {
			continue
		}
		var groups []string
		for _, other := range s.spec.Groups {
			groups = append(groups, other.Name)
		}
		hint := textfmt.Suggest(peer, groups, `; name one of another job as "JOB/GROUP", or all of its groups as "JOB/*"`)
		s.errorf("peers", "the job has no group %.100q%s", peer, hint)
	}
	n.Peers = slices.Compact(slices.Sorted(slices.Values(n.Peers)))
}

// completeClusterPorts checks the group's ports that are open on every node. Those lead to the
// healthy instances of a service, so a group that has none is given one. Its scope is the group.
func (s scope) completeClusterPorts(g *pb.Group) {
	for i, p := range g.Ports {
		port := s.element("ports", i, p)
		if !port.requirePrivateNetwork(g, "cluster") {
			continue
		}
		if p.Static == 0 {
			port.errorf("cluster", "a port that is open on every node needs the same number on each; set static")
			continue
		}
		for _, other := range s.spec.Groups {
			hasNumber := func(q *pb.Port) bool { return q != p && q.Static == p.Static }
			if slices.ContainsFunc(other.Ports, hasNumber) {
				port.errorf("static", "port %d is to be open on every node, so the group %q cannot have it for another port", p.Static, other.Name)
			}
		}
		if len(g.Services) == 0 {
			g.Services = []*pb.Service{{Port: p.Name}}
		}
	}
}

// checkOpenTo checks the namespaces that a service is open to.
func (s scope) checkOpenTo(g *pb.Group, svc *pb.Service) {
	s.requirePrivateNetwork(g, "open_to")
	for _, namespace := range svc.OpenTo {
		s.check("open_to", checkNamespace(namespace))
	}
}

// completeConnect completes a service's sidecar, which is the private network itself.
func (s scope) completeConnect(g *pb.Group, svc *pb.Service) {
	if !s.requirePrivateNetwork(g, "connect") {
		return
	}
	if local := svc.Connect.LocalServicePort; local != 0 && svc.Port == "" {
		svc.Port = strconv.Itoa(int(local))
	}
	for i, u := range svc.Connect.Upstreams {
		s.child("connect", svc.Connect).element("upstreams", i, u).completeUpstream(g, u)
	}
}

func (s scope) completeUpstream(g *pb.Group, u *pb.Upstream) {
	if s.require("destination_name") {
		s.check("destination_name", CheckName(u.DestinationName))
	}
	s.checkResolved("destination_name", u.DestinationName)
	s.checkResolved("datacenter", u.Datacenter)
	if u.DestinationNamespace != "" {
		s.check("destination_namespace", checkNamespace(u.DestinationNamespace))
	}
	if u.LocalBindAddress == "" || u.LocalBindAddress == "localhost" {
		u.LocalBindAddress = "127.0.0.1"
	}
	address, _ := netip.ParseAddr(u.LocalBindAddress)
	if isOwn := address.IsLoopback() || address.IsUnspecified(); !isOwn || !address.Is4() {
		s.errorf("local_bind_address", "local_bind_address must be 0.0.0.0, or an IPv4 address of the loopback such as 127.0.0.1")
	}
	if !s.require("local_bind_port") {
		return
	}

	isServed := func(svc *pb.Service) bool {
		return g.InnerPort(svc.Port, nil) == u.LocalBindPort && svc.Connect.GetLocalServicePort() == 0
	}
	if u.LocalBindAddress == "127.0.0.1" && slices.ContainsFunc(g.Services, isServed) {
		s.errorf("local_bind_port", "port %d of the loopback is that of one of the group's own services", u.LocalBindPort)
	}
	all := g.Upstreams()
	isSame := func(other *pb.Upstream) bool {
		return other.LocalBindPort == u.LocalBindPort && other.LocalBindAddress == u.LocalBindAddress
	}
	if slices.ContainsFunc(all[:slices.Index(all, u)], isSame) {
		s.errorf("local_bind_port", "another of the group's upstreams has %s:%d", u.LocalBindAddress, u.LocalBindPort)
	}
}
