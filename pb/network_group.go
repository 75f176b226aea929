package pb

import (
	"cmp"
	"slices"
	"strconv"
)

// This file says what a group asks of the private network.

// JoinsGroupNetwork reports whether the task uses the namespace of a bridge group. t may be nil, for the group as a whole.
func (t *Task) JoinsGroupNetwork() bool {
	driver, ok := t.GetDriver().(choosesNetwork)
	return !ok || !driver.hasOwnNetwork()
}

// WantsPrivateNetwork reports whether the group's allocs are on the private network wherever their node has it.
func (g *Group) WantsPrivateNetwork() bool {
	return g.GetNetwork().GetBridge() && slices.ContainsFunc(g.Tasks, (*Task).JoinsGroupNetwork)
}

// NeedsPrivateNetwork reports whether they can run nowhere else. Other bridge groups can do with a container engine's bridge.
func (g *Group) NeedsPrivateNetwork() bool {
	if !g.WantsPrivateNetwork() {
		return false
	}
	isProcess := func(t *Task) bool {
		_, hasBridge := t.Driver.(choosesNetwork)
		return t.Driver != nil && !hasBridge
	}
	usesIt := func(s *Service) bool { return len(s.OpenTo) > 0 || s.Connect != nil }
	return slices.ContainsFunc(g.Tasks, isProcess) || slices.ContainsFunc(g.Services, usesIt) ||
		slices.ContainsFunc(g.Ports, (*Port).GetCluster) || len(g.Network.Peers) > 0 || g.Network.NoOutbound
}

// Port returns the group's port of that name, or nil.
func (g *Group) Port(name string) *Port {
	for _, p := range g.GetPorts() {
		if p.Name == name {
			return p
		}
	}
	return nil
}

// HasOwnPort reports whether a port, given by its name or its number, is one that only a bridge group's own address has.
func (g *Group) HasOwnPort(port string) bool {
	isPublished := func(p *Port) bool { return p.Name == port || strconv.Itoa(int(p.Static)) == port }
	return g.WantsPrivateNetwork() && !slices.ContainsFunc(g.Ports, isPublished)
}

// HostNumber returns the number that the port has on the node of an alloc. p may be nil.
func (p *Port) HostNumber(placed *Placed) uint32 {
	return cmp.Or(placed.GetPorts()[p.GetName()], p.GetStatic())
}

// InnerPort returns the number that a port, given by its name or its number, has within an alloc's own network. It is zero for none.
func (g *Group) InnerPort(port string, placed *Placed) uint32 {
	if p := g.Port(port); p != nil {
		return cmp.Or(p.To, p.HostNumber(placed))
	}
	number, _ := strconv.ParseUint(port, 10, 16)
	return uint32(number)
}

// Openings returns what the group's services open to other namespaces.
func (g *Group) Openings(placed *Placed) []*Opening {
	var openings []*Opening
	for _, s := range g.GetServices() {
		if len(s.OpenTo) > 0 {
			openings = append(openings, &Opening{Port: g.InnerPort(s.Port, placed), Namespaces: s.OpenTo})
		}
	}
	return openings
}

// Upstreams returns those of all the group's services.
func (g *Group) Upstreams() []*Upstream {
	var upstreams []*Upstream
	for _, s := range g.GetServices() {
		upstreams = append(upstreams, s.Connect.GetUpstreams()...)
	}
	return upstreams
}

// LoopbackPorts maps each of an alloc's ports that is led to its loopback to the port there.
func (g *Group) LoopbackPorts(placed *Placed) map[uint32]uint32 {
	ports := map[uint32]uint32{}
	for _, s := range g.GetServices() {
		if port := g.InnerPort(s.Port, placed); s.Connect != nil && port != 0 {
			ports[port] = cmp.Or(s.Connect.LocalServicePort, port)
		}
	}
	return ports
}

// ClusterPortsOf maps each cluster port that follows the health of the group's service at
// an index to the port within the alloc. One follows the first service on it, or else the first of all.
func (g *Group) ClusterPortsOf(service int) map[uint32]uint32 {
	var ports map[uint32]uint32
	for _, p := range g.GetPorts() {
		if !p.Cluster {
			continue
		}
		to := cmp.Or(p.To, p.Static)
		isOnIt := func(s *Service) bool { return g.InnerPort(s.Port, nil) == to }
		if max(0, slices.IndexFunc(g.Services, isOnIt)) != service {
			continue
		}
		if ports == nil {
			ports = map[uint32]uint32{}
		}
		ports[p.Static] = to
	}
	return ports
}

// ClusterPorts returns the ports that the job opens on every node.
func (s *JobSpec) ClusterPorts() []*Port {
	var ports []*Port
	for _, g := range s.GetGroups() {
		for _, p := range g.Ports {
			if p.Cluster {
				ports = append(ports, p)
			}
		}
	}
	return ports
}
