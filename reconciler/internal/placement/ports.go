package placement

import (
	"math/rand/v2"
	"slices"

	"muster/pb"
	"muster/store"
)

// endpoint is a port on one of a node's addresses. A static port needs only
// its own endpoint to be free. A dynamic port is free on every address.
type endpoint struct {
	host string
	port uint32
}

// staticEndpoint returns the endpoint that a static port would have on the node.
func staticEndpoint(n *store.Node, port *pb.Port) endpoint {
	return endpoint{host: n.Record.Info.HostIn(port.HostNetwork), port: port.Static}
}

// placedEndpoint returns the endpoint of the named port of an alloc on the node.
func placedEndpoint(n *store.Node, placed *pb.Placed, name string) endpoint {
	return endpoint{host: placed.Host(name, n.Record.Info), port: placed.Ports[name]}
}

// endpointHolders returns the node's wanted allocs that hold the endpoint. An
// alloc is listed once for each of its ports that has it.
func endpointHolders(n *store.Node, at endpoint) []*store.Alloc {
	var holders []*store.Alloc
	candidates := n.PortHolders(at.port)
	for i, a := range candidates {
		if slices.Index(candidates, a) < i {
			continue // It has the number on several addresses, and has been looked at.
		}
		for name := range a.Placed.Ports {
			if placedEndpoint(n, a.Placed, name) == at {
				holders = append(holders, a)
			}
		}
	}
	return holders
}

// portInUse reports whether a port is held on any of the node's addresses.
func (l *Ledger) portInUse(n *store.Node, port uint32) bool {
	return len(n.PortHolders(port))+l.overlay(n).ports[port] != 0
}

// staticPortTaken reports whether a port is static, and another alloc holds its endpoint. No alloc holds a cluster port.
func (l *Ledger) staticPortTaken(n *store.Node, port *pb.Port) bool {
	if port.Static == 0 || port.Cluster || !l.portInUse(n, port.Static) {
		return false
	}
	at := staticEndpoint(n, port)
	return len(endpointHolders(n, at))+l.overlay(n).endpoints[at] != 0
}

// takenStaticPort returns one of the request's static ports that is taken on the node, or 0.
func (l *Ledger) takenStaticPort(req *Request, n *store.Node) uint32 {
	for _, port := range req.Group.Ports {
		if l.staticPortTaken(n, port) {
			return port.Static
		}
	}
	return 0
}

// hasDynamicPorts reports whether the node has enough dynamic ports left. It counts
// every port as if it were in the dynamic range, which errs on the safe side and needs no search.
func (l *Ledger) hasDynamicPorts(req *Request, n *store.Node) bool {
	wanted := len(req.Group.Ports)
	return wanted == 0 || n.PortsHeld()+len(l.overlay(n).ports)+len(l.clusterPorts())+wanted <= pb.DynamicPorts
}

// assignPorts returns the number of each of an alloc's ports by its name, on a node
// where the alloc fits.
func (l *Ledger) assignPorts(req *Request, n *store.Node, rng *rand.Rand) map[string]uint32 {
	if len(req.Group.Ports) == 0 {
		return nil
	}

	inUse := func(port uint32) bool { return l.portInUse(n, port) }
	ports := newAllocator(rangePool(pb.FirstDynamicPort, pb.DynamicPorts), inUse)
	for _, port := range req.Group.Ports {
		if port.Static != 0 {
			ports.take(port.Static)
		}
	}
	for _, port := range l.clusterPorts() {
		ports.take(port.Number)
	}

	// A port that no node uses is preferred, because several nodes may share one host's
	// address, as in `muster dev`.
	unusedInCluster := func(port uint32) bool { return !l.state.PortTaken(port) && !l.assignedPorts.Has(port) }
	byName := map[string]uint32{}
	for _, port := range req.Group.Ports {
		if port.Cluster {
			continue
		}
		number := port.Static
		if number == 0 {
			number = takeDynamicPort(ports, n.BusyPorts, rng, unusedInCluster)
		}
		byName[port.Name] = number
		l.assignedPorts.Add(number)
	}
	return byName
}

// takeDynamicPort takes a free port that is not among the busy ones. If there is none
// it takes a busy one, since that may have been let go since the node listed it.
func takeDynamicPort(ports allocator, busy []uint32, rng *rand.Rand, preferred func(uint32) bool) uint32 {
	idle := ports // The two share the numbers that are taken.
	idle.inUse = func(port uint32) bool {
		_, isBusy := slices.BinarySearch(busy, port)
		return isBusy || ports.inUse(port)
	}
	if number, ok := idle.takeRandom(rng, preferred); ok {
		return number
	}
	number, _ := ports.takeRandom(rng, preferred) // hasDynamicPorts has made sure that one is free.
	return number
}

// portAddresses returns the node's address for each port that has a host
// network, by the port's name.
func portAddresses(req *Request, n *store.Node) map[string]string {
	var byName map[string]string
	for _, port := range req.Group.Ports {
		if port.HostNetwork == "" {
			continue
		}
		if byName == nil {
			byName = map[string]string{}
		}
		byName[port.Name] = n.Record.Info.HostNetworks[port.HostNetwork]
	}
	return byName
}
