package placement

import (
	"net/netip"
	"slices"

	"muster/pb"
	"muster/store"
)

// This file decides which allocs are on the private network. A group that needs it goes only to
// nodes that have it. Any other bridge group prefers those, and elsewhere is on its container engine's bridge.

// addPrivateNetwork adds a requirement for each thing that a node may lack, so that the node is reported under that.
func (r *requirements) addPrivateNetwork(group *pb.Group) {
	if !group.NeedsPrivateNetwork() {
		return
	}
	for _, lack := range pb.NetworkLacks {
		r.add("without the private network (it needs "+lack.Need()+")", func(node *pb.NodeInfo) bool { return node.NetworkLack() != lack })
	}
	if len(group.Ports) > 0 {
		r.add("with an IPv6 address for a port, which the private network publishes only over IPv4", func(node *pb.NodeInfo) bool {
			return publishesOverIPv4(group, node)
		})
	}
}

func publishesOverIPv4(group *pb.Group, node *pb.NodeInfo) bool {
	return !slices.ContainsFunc(group.Ports, func(p *pb.Port) bool {
		address, _ := netip.ParseAddr(node.HostIn(p.HostNetwork))
		return address.Is6()
	})
}

// isPrivateOn reports whether an alloc that is placed on a node is on the private network.
func (l *Ledger) isPrivateOn(req *Request, n *store.Node) bool {
	if !req.wantsNetwork || req.needsNetwork {
		return req.needsNetwork
	}
	info := n.Record.Info
	return info.HasPrivateNetwork() && publishesOverIPv4(req.Group, info) && len(l.state.RouteClashes(n)) == 0 && l.mayUseNetwork()
}

// hasPrivateAddress reports whether the node has an address left, if the alloc would need one.
func (l *Ledger) hasPrivateAddress(req *Request, n *store.Node) bool {
	return !req.wantsNetwork || n.PrivateAllocs+l.overlay(n).privateAllocs < pb.MaxPrivateAllocs || !l.isPrivateOn(req, n)
}
