package network

import (
	"cmp"
	"maps"
	"net/netip"
	"slices"

	"muster/pb"
)

// plan is what the kernel is to have. Its lists are sorted, so that two plans can be compared.
type plan struct {
	rules routerRules
	// forwards are the ports that the host leads to allocs.
	forwards []forward
	// called are the subnets that the node's tasks may connect to, and inspected those whose residents it follows.
	called, inspected []string
}

// routerRules says who may reach what, and where the services' addresses lead.
type routerRules struct {
	all, subnet netip.Prefix
	// tenants gives each of the node's allocs the number of its namespace, counted from 1.
	tenants   []tenant
	routes    []route
	services  []balancer
	published []netip.AddrPort
}

type tenant struct {
	address netip.Addr
	number  uint32
}

// route lets a tenant connect to an address. A port of zero stands for every one.
type route struct {
	tenant uint32
	to     netip.AddrPort
}

// balancer spreads the connections to a service's address over its healthy instances.
type balancer struct {
	address   netip.Addr
	instances []netip.Addr
}

type forward struct {
	// from has no address if it is open on all of the host's.
	from, to netip.AddrPort
}

func planOf(state *pb.NetworkState) plan {
	p := plan{rules: routerRules{all: prefixOf(state.Subnet.Range), subnet: prefixOf(state.Subnet.Prefix)}}
	tenants := map[string]uint32{}
	var residents []*pb.Resident
	for _, id := range slices.Sorted(maps.Keys(state.Attachments)) {
		a := state.Attachments[id]
		namespace := a.Resident.Namespace
		tenants[namespace] = cmp.Or(tenants[namespace], uint32(len(tenants)+1))
		p.addAttachment(a, tenants[namespace])
		residents = append(residents, a.Resident)
	}
	for _, key := range slices.Sorted(maps.Keys(state.Services)) {
		p.addService(state.Services[key])
		for _, instance := range state.Services[key].Instances {
			// The node knows best who has its own addresses.
			if !p.rules.subnet.Contains(addressOf(instance.PrivateAddress)) {
				residents = append(residents, instance.Resident())
			}
		}
	}
	for _, peer := range state.Peers {
		residents = append(residents, peer.Residents...)
	}
	for _, r := range residents {
		p.addRoutesTo(r, tenants)
	}

	slices.SortFunc(p.rules.routes, func(a, b route) int { return cmp.Or(cmp.Compare(a.tenant, b.tenant), a.to.Compare(b.to)) })
	p.rules.routes = slices.Compact(p.rules.routes)
	p.called = slices.Compact(slices.Sorted(slices.Values(p.called)))
	p.inspected = slices.Compact(slices.Sorted(slices.Values(p.inspected)))
	return p
}

func (p *plan) addAttachment(a *pb.Attachment, number uint32) {
	address := addressOf(a.Resident.Address)
	p.rules.tenants = append(p.rules.tenants, tenant{address: address, number: number})
	p.inspected = append(p.inspected, a.Subnets...)
	for _, port := range a.Ports {
		to := netip.AddrPortFrom(address, uint16(port.To))
		p.forwards = append(p.forwards, forward{from: netip.AddrPortFrom(addressOf(port.HostAddress), uint16(port.HostPort)), to: to})
		if !slices.Contains(p.rules.published, to) {
			p.rules.published = append(p.rules.published, to)
		}
	}
}

func (p *plan) addService(s *pb.FollowedService) {
	b := balancer{address: addressOf(s.Service.Address)}
	for _, instance := range s.Instances {
		if instance.Healthy {
			b.instances = append(b.instances, addressOf(instance.PrivateAddress))
		}
	}
	slices.SortFunc(b.instances, netip.Addr.Compare)
	b.instances = slices.Compact(b.instances)
	p.rules.services = append(p.rules.services, b)
}

// addRoutesTo lets the tenants connect to an alloc as far as it admits them.
func (p *plan) addRoutesTo(r *pb.Resident, tenants map[string]uint32) {
	address := addressOf(r.Address)
	allow := func(namespace string, port uint32) {
		if tenants[namespace] == 0 || !p.rules.all.Contains(address) {
			return
		}
		p.rules.routes = append(p.rules.routes, route{tenant: tenants[namespace], to: netip.AddrPortFrom(address, uint16(port))})
		if !p.rules.subnet.Contains(address) {
			p.called = append(p.called, pb.SubnetOf(address).String())
		}
	}

	allow(r.Namespace, 0)
	for _, opening := range r.Openings {
		for _, namespace := range opening.Namespaces {
			allow(namespace, opening.Port)
		}
	}
}

// withdrawnSince returns the instances that a service led to under earlier rules, and no longer does.
func (r routerRules) withdrawnSince(old routerRules) []netip.Addr {
	current := map[netip.Addr][]netip.Addr{}
	for _, b := range r.services {
		current[b.address] = b.instances
	}
	var gone []netip.Addr
	for _, b := range old.services {
		for _, instance := range b.instances {
			if _, stays := slices.BinarySearchFunc(current[b.address], instance, netip.Addr.Compare); !stays {
				gone = append(gone, instance)
			}
		}
	}
	return gone
}
