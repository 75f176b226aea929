package store

import (
	"cmp"
	"context"
	"maps"
	"net"
	"net/netip"
	"slices"
	"strconv"

	"google.golang.org/protobuf/proto"

	"muster/pb"
)

// This file hands out the addresses of the private network: a subnet to each node, and an address to each service.

// networkLock is the key lock of all who hand out an address, or change the range.
var networkLock = subnetKind.prefix()

// addressPlan holds what has been handed out.
type addressPlan struct {
	subnets     map[string]*pb.Subnet // by node
	subnetNodes map[netip.Prefix]string
	services    map[ServiceKey]netip.Addr
	servicesAt  map[netip.Addr]ServiceKey
	highest     netip.Addr // of the services' addresses
}

func newAddressPlan() addressPlan {
	return addressPlan{
		subnets:     map[string]*pb.Subnet{},
		subnetNodes: map[netip.Prefix]string{},
		services:    map[ServiceKey]netip.Addr{},
		servicesAt:  map[netip.Addr]ServiceKey{},
	}
}

// ServiceKey names a service. The name is in lower case.
type ServiceKey struct{ Namespace, Name string }

func (k ServiceKey) key() string {
	return serviceAddressKind.key(keyParts{job: JobKey{Namespace: k.Namespace}, id: k.Name})
}

// NetworkRange returns all the addresses of the private network.
func (s *State) NetworkRange() pb.NetworkRange {
	r, _ := pb.ParseNetworkRange(cmp.Or(s.Settings.GetNetworkRange(), pb.DefaultNetworkRange)) // It was checked when it was set.
	return r
}

// RouteClashes returns the routes of a node's host that the private network would hide from its tasks.
func (s *State) RouteClashes(n *Node) []string {
	var clashes []string
	all := s.NetworkRange()
	for _, route := range n.routes {
		if all.Overlaps(route) {
			clashes = append(clashes, route.String())
		}
	}
	return clashes
}

// Subnet returns a node's subnet, or nil.
func (s *State) Subnet(node string) *pb.Subnet { return s.addresses.subnets[node] }

// TunnelEndpoint returns the HOST:PORT at which a node takes WireGuard's UDP packets.
func (s *State) TunnelEndpoint(n *Node) string {
	if port := s.Subnet(n.Name).GetSparePort(); port != 0 {
		return net.JoinHostPort(n.Record.Info.Host(), strconv.Itoa(int(port)))
	}
	return n.Record.Info.GetAddress()
}

// SubnetNode returns the node that has a subnet, or nil.
func (s *State) SubnetNode(prefix netip.Prefix) *Node { return s.Node(s.addresses.subnetNodes[prefix]) }

// PrivateAddress returns the address of an alloc that is on the private network, and otherwise "".
// One outside its node's subnet, as it may be after a restore, is that of another node's alloc and does not count.
func (s *State) PrivateAddress(a *Alloc) string {
	text := a.Status.GetPrivateAddress()
	if text == "" || a.Ended() {
		return ""
	}
	address, _ := netip.ParseAddr(text)
	if s.addresses.subnetNodes[pb.SubnetOf(address)] != a.Placed.Node {
		return ""
	}
	return text
}

// ServiceAt returns the service that has an address.
func (s *State) ServiceAt(address netip.Addr) (ServiceKey, bool) {
	key, ok := s.addresses.servicesAt[address]
	return key, ok
}

// AddressedServices returns the services that have an address, in no order.
func (s *State) AddressedServices() []ServiceKey {
	return slices.Collect(maps.Keys(s.addresses.services))
}

func (s *State) setSubnet(key *keyParts, record *pb.Subnet, _ int64, d *Delta) {
	plan, node := &s.addresses, key.node()
	old, _ := netip.ParsePrefix(plan.subnets[node].GetPrefix())
	delete(plan.subnetNodes, old)
	setOrDelete(plan.subnets, node, record)
	if prefix, err := netip.ParsePrefix(record.GetPrefix()); err == nil {
		plan.subnetNodes[prefix] = node
	}
	d.markNode(node)
}

func (s *State) setServiceAddress(parts *keyParts, record *pb.ServiceAddress, _ int64, _ *Delta) {
	plan, key := &s.addresses, ServiceKey{Namespace: parts.job.Namespace, Name: parts.id}
	delete(plan.servicesAt, plan.services[key])
	delete(plan.services, key)
	if address, err := netip.ParseAddr(record.GetAddress()); err == nil {
		plan.services[key] = address
		plan.servicesAt[address] = key
		if plan.highest.Less(address) {
			plan.highest = address
		}
	}
}

// GrantSubnet returns a node's subnet, and records its key. A node that has none gets the
// one that it asks for if that is free, as it may be after a restore, or else the first that is.
func (s *Store) GrantSubnet(ctx context.Context, node string, asked *pb.Subnet) (*pb.SubnetGrant, error) {
	var grant *pb.SubnetGrant
	err := s.update(ctx, func(state *State, t *txn) error {
		n := state.Node(node)
		if n == nil {
			return refusef("node %s has been removed", node)
		}
		prefix, err := state.subnetFor(node, asked)
		if err != nil {
			return err
		}
		grant = &pb.SubnetGrant{Prefix: prefix, Range: state.NetworkRange().String(), Epoch: state.Cluster.GetEpoch()}
		if record := (&pb.Subnet{Prefix: prefix, PublicKey: asked.PublicKey, SparePort: asked.SparePort}); !proto.Equal(record, state.Subnet(node)) {
			t.lock(networkLock)
			t.require(nodeKey(node), anyRevision)
			t.put(subnetKind.key(nodeParts(node)), record)
		}
		return nil
	})
	return grant, err
}

func (s *State) subnetFor(node string, asked *pb.Subnet) (string, error) {
	if own := s.Subnet(node); own != nil {
		return own.Prefix, nil
	}
	all := s.NetworkRange()
	isFree := func(p netip.Prefix) bool { return s.addresses.subnetNodes[p] == "" }
	if wish, _ := netip.ParsePrefix(asked.Prefix); all.HasSubnet(wish) && isFree(wish) {
		return wish.String(), nil
	}
	for prefix := range all.Subnets {
		if isFree(prefix) {
			return prefix.String(), nil
		}
	}
	return "", refusef("every subnet of the network_range %s is taken; remove the nodes that are gone", all)
}

// GrantServiceAddress returns a service's address, and gives it one if it has none. That is the
// one that a node wishes for if it is free, as it may be after a restore. wish may be the zero Addr.
func (s *Store) GrantServiceAddress(ctx context.Context, key ServiceKey, wish netip.Addr) (address netip.Addr, err error) {
	err = s.update(ctx, func(state *State, t *txn) error {
		var has bool
		if address, has = state.addresses.services[key]; has {
			return nil
		}
		if address = state.freeServiceAddress(wish); !address.IsValid() {
			return refusef("every address for services in the network_range %s is taken", state.NetworkRange())
		}
		t.lock(networkLock)
		t.put(key.key(), &pb.ServiceAddress{Address: address.String()})
		return nil
	})
	return address, err
}

// freeServiceAddress goes on from the highest so far, so that an address that a client may remember is not reused soon.
func (s *State) freeServiceAddress(wish netip.Addr) netip.Addr {
	block := s.NetworkRange().Services()
	if _, taken := s.addresses.servicesAt[wish]; block.Contains(wish) && !taken {
		return wish
	}
	for _, from := range []netip.Addr{s.addresses.highest, block.Addr()} {
		for a := from.Next(); block.Contains(a); a = a.Next() {
			if _, taken := s.addresses.servicesAt[a]; !taken {
				return a
			}
		}
	}
	return netip.Addr{}
}

// ReleaseServiceAddresses frees the addresses of services that no longer exist.
func (s *Store) ReleaseServiceAddresses(keys []ServiceKey) error {
	return s.update(s.ctx, func(_ *State, t *txn) error {
		t.lock(networkLock)
		for _, key := range keys {
			t.delete(key.key())
		}
		return nil
	})
}

// checkNetworkRange refuses to move the range from under the allocs that use it. Otherwise it takes back all that has been handed out.
func (s *State) checkNetworkRange(t *txn, changed *pb.Settings) error {
	if changed.NetworkRange == "" || changed.NetworkRange == s.NetworkRange().String() {
		changed.NetworkRange = "" // A client may send back the settings that it has read.
		return nil
	}
	t.lock(networkLock)
	for _, a := range s.allocs {
		if a.Placed.PrivateNetwork && !a.Ended() {
			return refusef("network_range cannot change while allocs are on the private network; stop their jobs, such as %s", a.Job.Key.Name)
		}
	}
	t.deletePrefix(subnetKind.prefix())
	t.deletePrefix(serviceAddressKind.prefix())
	return nil
}
