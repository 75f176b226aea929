package network

import (
	"cmp"
	"fmt"
	"hash/maphash"
	"maps"
	"net/netip"
	"slices"
	"strings"

	"muster/pb"
)

// plan is what the kernel is to have. Its lists are sorted, so that two plans can be compared.
type plan struct {
	rules routerRules
	// forwards are the ports that the host leads to the router.
	forwards []forward
	// called are the subnets that the node may open connections to, and inspected those whose residents it follows.
	called, inspected []string
}

// routerRules says who may reach what, and where the services' addresses lead.
type routerRules struct {
	all, subnet netip.Prefix
	// tunnelMTU is the largest packet that goes to another node.
	tunnelMTU int
	senders   []sender
	routes    []route
	published []netip.AddrPort
	// unknown pairs the first address of a peer's subnet with each of the node's allocs that the peer cannot know of.
	unknown [][2]netip.Addr

	// services are by a service's address, and keep the port. ports are by the address and the
	// port that a connection goes to, and upstreams by the alloc that it comes from and upstreamPort.
	services, ports, upstreams []balancer
}

// sender is one of the node's allocs. Those that may reach the same others share a class, counted from 1.
type sender struct {
	address    netip.Addr
	class      uint32
	noOutbound bool
}

// route lets a class of senders connect to an address. A port of zero stands for every one.
type route struct {
	class uint32
	to    netip.AddrPort
}

// balancer spreads connections over healthy instances. One with none refuses them.
type balancer struct {
	from netip.AddrPort
	to   []netip.AddrPort
}

type forward struct {
	// from has no address if it is open on all of the host's.
	from, to netip.AddrPort
}

// upstreamPort returns the port of the router's balancing address to which an alloc sends what is for its upstream at an index.
func upstreamPort(index int) uint16 { return uint16(index + 1) }

func upstreamKey(own *pb.Resident, u *pb.Upstream) string {
	return serviceKey(upstreamService(own, u))
}

func upstreamService(own *pb.Resident, u *pb.Upstream) *pb.ServiceAddress {
	return &pb.ServiceAddress{Namespace: cmp.Or(u.DestinationNamespace, own.Namespace), Name: strings.ToLower(u.DestinationName)}
}

func planOf(state *pb.NetworkState, tunnelMTU int) plan {
	p := plan{rules: routerRules{all: prefixOf(state.Subnet.Range), subnet: prefixOf(state.Subnet.Prefix), tunnelMTU: tunnelMTU}}
	var attachments []*pb.Attachment
	for _, id := range slices.Sorted(maps.Keys(state.Attachments)) {
		attachments = append(attachments, state.Attachments[id])
		p.addAttachment(state, state.Attachments[id])
	}
	for _, key := range slices.Sorted(maps.Keys(state.Services)) {
		p.addService(state.Services[key])
	}
	for _, port := range state.ClusterPorts {
		p.addClusterPort(port, state.Peers)
	}
	for _, subnet := range state.IngressSubnets {
		p.call(prefixOf(subnet).Addr())
	}
	p.addWalls(attachments, p.residentsIn(state))

	p.called = slices.Compact(slices.Sorted(slices.Values(p.called)))
	p.inspected = slices.Compact(slices.Sorted(slices.Values(p.inspected)))
	return p
}

func (p *plan) addAttachment(state *pb.NetworkState, a *pb.Attachment) {
	address := addressOf(a.Resident.Address)
	p.inspected = append(p.inspected, a.Subnets...)
	for _, subnet := range a.UnknownTo {
		p.rules.unknown = append(p.rules.unknown, [2]netip.Addr{prefixOf(subnet).Addr(), address})
	}
	for _, port := range a.Ports {
		to := endpoint(a.Resident.Address, port.To)
		p.forwards = append(p.forwards, forward{from: endpoint(port.HostAddress, port.HostPort), to: to})
		if !slices.Contains(p.rules.published, to) {
			p.rules.published = append(p.rules.published, to)
		}
	}

	for i, u := range a.Upstreams {
		target := func(instance *pb.Instance) netip.AddrPort {
			if u.Datacenter != "" && u.Datacenter != instance.Datacenter {
				return netip.AddrPort{}
			}
			return p.endpointOf(instance)
		}
		instances := state.Upstreams[upstreamKey(a.Resident, u)].GetInstances()
		p.rules.upstreams = append(p.rules.upstreams, newBalancer(netip.AddrPortFrom(address, upstreamPort(i)), instances, target))
	}
}

// endpointOf returns where an instance's port is reached, or the zero AddrPort if that is out of the router's reach.
func (p *plan) endpointOf(instance *pb.Instance) netip.AddrPort {
	if instance.PrivatePort == 0 {
		return netip.AddrPort{}
	}
	if instance.PrivateAddress != "" {
		return endpoint(instance.PrivateAddress, instance.PrivatePort)
	}
	if host := addressOf(instance.Address); !host.IsGlobalUnicast() || p.rules.all.Contains(host) {
		return netip.AddrPort{}
	}
	return endpoint(instance.Address, instance.Port)
}

// newBalancer leads to the healthy instances for which target returns an IPv4 address.
func newBalancer(from netip.AddrPort, instances []*pb.Instance, target func(*pb.Instance) netip.AddrPort) balancer {
	b := balancer{from: from}
	for _, instance := range instances {
		if to := target(instance); instance.Healthy && to.Addr().Is4() {
			b.to = append(b.to, to)
		}
	}
	slices.SortFunc(b.to, netip.AddrPort.Compare)
	b.to = slices.Compact(b.to)
	return b
}

// addService leads every port of a service's address to its instances on the private
// network. One that is not on that is reached at its node, and only through the service's own port.
func (p *plan) addService(s *pb.FollowedService) {
	whole := func(instance *pb.Instance) netip.AddrPort { return endpoint(instance.PrivateAddress, 0) }
	p.rules.services = append(p.rules.services, newBalancer(endpoint(s.Service.Address, 0), s.Instances, whole))

	byPort := map[uint32][]*pb.Instance{}
	for _, instance := range s.Instances {
		byPort[instance.PrivatePort] = append(byPort[instance.PrivatePort], instance)
	}
	isAtNode := func(instance *pb.Instance) bool {
		return instance.PrivateAddress == "" && p.endpointOf(instance).IsValid()
	}
	for _, port := range slices.Sorted(maps.Keys(byPort)) {
		if slices.ContainsFunc(byPort[port], isAtNode) {
			p.rules.ports = append(p.rules.ports, newBalancer(endpoint(s.Service.Address, port), byPort[port], p.endpointOf))
		}
	}
}

// These bound the other nodes' instances that one node leads a cluster port to, and that it keeps tunnels to while it has one of its own.
const (
	maxRemoteInstances = 16
	standbyInstances   = 2
)

var rankSeed = maphash.MakeSeed()

// addClusterPort leads a port of the host to the node's own healthy instances, or if it has none to some of other nodes.
func (p *plan) addClusterPort(port *pb.FollowedPort, peers map[string]*pb.Peer) {
	if port.Held {
		return
	}
	target := func(instance *pb.Instance) netip.AddrPort {
		return endpoint(instance.PrivateAddress, instance.ClusterPorts[port.Port.Number])
	}
	b := newBalancer(netip.AddrPortFrom(balancingAddressOf(p.rules.subnet), uint16(port.Port.Number)), port.Instances, target)
	var local, remote, linked []netip.AddrPort
	for _, to := range b.to {
		if p.rules.subnet.Contains(to.Addr()) {
			local = append(local, to)
		} else {
			remote = append(remote, to)
		}
	}

	// Each node ranks them in an order of its own, which spreads the nodes over them.
	rank := func(to netip.AddrPort) uint64 { return maphash.Comparable(rankSeed, to) }
	slices.SortFunc(remote, func(a, b netip.AddrPort) int { return cmp.Compare(rank(a), rank(b)) })
	limit := maxRemoteInstances
	if len(local) > 0 {
		limit = standbyInstances
	}
	remote = remote[:min(len(remote), limit)]
	for _, to := range remote {
		p.call(to.Addr())
		if peers[pb.SubnetOf(to.Addr()).String()] != nil {
			linked = append(linked, to)
		}
	}

	for _, choice := range [][]netip.AddrPort{remote, linked, local} {
		if len(choice) > 0 {
			b.to = slices.SortedFunc(slices.Values(choice), netip.AddrPort.Compare)
		}
	}
	p.rules.ports = append(p.rules.ports, b)
	p.forwards = append(p.forwards, forward{from: endpoint(port.HostAddress, port.Port.Number), to: b.from})
}

// call asks for a tunnel to the node that has an address, unless that is this one.
func (p *plan) call(address netip.Addr) {
	if p.rules.all.Contains(address) && !p.rules.subnet.Contains(address) {
		p.called = append(p.called, pb.SubnetOf(address).String())
	}
}

// residentsIn returns all the allocs that the node knows of. One may be there several times, with some of its openings each.
func (p *plan) residentsIn(state *pb.NetworkState) []*pb.Resident {
	var residents []*pb.Resident
	for _, a := range state.Attachments {
		residents = append(residents, a.Resident)
	}
	for _, peer := range state.Peers {
		residents = append(residents, peer.Residents...)
	}
	for _, followed := range []map[string]*pb.FollowedService{state.Services, state.Upstreams} {
		for _, service := range followed {
			for _, instance := range service.Instances {
				// The node knows best who has its own addresses.
				if address := addressOf(instance.PrivateAddress); p.rules.all.Contains(address) && !p.rules.subnet.Contains(address) {
					residents = append(residents, instance.Resident())
				}
			}
		}
	}
	return residents
}

// addWalls lets each of the node's allocs connect to the residents as far as those admit it.
func (p *plan) addWalls(attachments []*pb.Attachment, residents []*pb.Resident) {
	hasPeers := map[string]bool{} // by namespace
	for _, r := range residents {
		hasPeers[r.Namespace] = hasPeers[r.Namespace] || len(r.Peers) > 0
	}

	classes := map[string]uint32{}
	for _, a := range attachments {
		own := a.Resident
		kind := own.Namespace
		if hasPeers[own.Namespace] {
			kind = fmt.Sprintf("%q %q %q %q", own.Namespace, own.Job, own.Group, own.Peers)
		}
		if classes[kind] == 0 {
			classes[kind] = uint32(len(classes) + 1)
			p.addRoutesFrom(own, classes[kind], residents)
		}
		p.rules.senders = append(p.rules.senders, sender{address: addressOf(own.Address), class: classes[kind], noOutbound: a.NoOutbound})
	}
	slices.SortFunc(p.rules.routes, func(a, b route) int { return cmp.Or(cmp.Compare(a.class, b.class), a.to.Compare(b.to)) })
	p.rules.routes = slices.Compact(p.rules.routes)
}

func (p *plan) addRoutesFrom(own *pb.Resident, class uint32, residents []*pb.Resident) {
	for _, r := range residents {
		for _, port := range r.PortsOpenTo(own) {
			to := endpoint(r.Address, port)
			p.rules.routes = append(p.rules.routes, route{class: class, to: to})
			p.call(to.Addr())
		}
	}
}

// withdrawnSince returns the instances that a balancer led to under earlier rules, and no longer does.
func (r routerRules) withdrawnSince(old routerRules) []netip.Addr {
	current := map[netip.AddrPort][]netip.AddrPort{}
	for _, b := range slices.Concat(r.services, r.ports, r.upstreams) {
		current[b.from] = b.to
	}
	var gone []netip.Addr
	for _, b := range slices.Concat(old.services, old.ports, old.upstreams) {
		for _, to := range b.to {
			if _, stays := slices.BinarySearchFunc(current[b.from], to, netip.AddrPort.Compare); !stays {
				gone = append(gone, to.Addr())
			}
		}
	}
	return gone
}
