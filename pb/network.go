package pb

import (
	"cmp"
	"encoding/binary"
	"fmt"
	"net/netip"
	"slices"
	"strconv"
)

// PrivateNetwork is the feature of a node that knows the private network.
const PrivateNetwork = "private-network"

// PrivateNetworkAttribute is "true" on a node that can put allocs on the private network.
const PrivateNetworkAttribute = "network.private"

// DefaultNetworkRange has room for 15,360 nodes and 262,143 services.
const DefaultNetworkRange = "10.64.0.0/10"

// SubnetBits is the length of the prefix of each node's subnet.
const SubnetBits = 24

// These bound the length of the range's prefix.
const (
	widestRange    = 8
	narrowestRange = 20
)

// NetworkRange is all the addresses of the private network. The first sixteenth are the services', and the rest are subnets.
type NetworkRange struct{ netip.Prefix }

// ParseNetworkRange reads a range such as DefaultNetworkRange.
func ParseNetworkRange(text string) (NetworkRange, error) {
	prefix, err := netip.ParsePrefix(text)
	isUsable := err == nil && prefix.Addr().Is4() && prefix == prefix.Masked() && prefix.Addr().Next().IsGlobalUnicast()
	if !isUsable || prefix.Bits() < widestRange || prefix.Bits() > narrowestRange {
		return NetworkRange{}, fmt.Errorf("must be an IPv4 network from /%d to /%d, such as %s, and not %.50q",
			widestRange, narrowestRange, DefaultNetworkRange, text)
	}
	return NetworkRange{Prefix: prefix}, nil
}

// Services returns the part of the range that has the services' addresses.
func (r NetworkRange) Services() netip.Prefix { return netip.PrefixFrom(r.Addr(), r.Bits()+4) }

// Subnets yields each subnet in order.
func (r NetworkRange) Subnets(yield func(netip.Prefix) bool) {
	first := AddressAfter(r.Addr(), 1<<(32-r.Services().Bits()))
	for a := first; r.Contains(a) && yield(netip.PrefixFrom(a, SubnetBits)); {
		a = AddressAfter(a, 1<<(32-SubnetBits))
	}
}

// HasSubnet reports whether a prefix is one of the range's subnets.
func (r NetworkRange) HasSubnet(p netip.Prefix) bool {
	return p.IsValid() && p == SubnetOf(p.Addr()) && r.Contains(p.Addr()) && !r.Services().Contains(p.Addr())
}

// SubnetOf returns the subnet that an alloc's address is in.
func SubnetOf(a netip.Addr) netip.Prefix { return netip.PrefixFrom(a, SubnetBits).Masked() }

// AddressAfter returns the IPv4 address that is n further on.
func AddressAfter(a netip.Addr, n uint32) netip.Addr {
	bytes := a.As4()
	binary.BigEndian.PutUint32(bytes[:], binary.BigEndian.Uint32(bytes[:])+n)
	return netip.AddrFrom4(bytes)
}

// OnPrivateNetwork reports whether the group's allocs each get an address on the private network.
func (g *Group) OnPrivateNetwork() bool {
	isProcess := func(t *Task) bool { return t.GetExec() != nil || t.GetRawExec() != nil }
	return g.GetNetwork().GetBridge() && slices.ContainsFunc(g.Tasks, isProcess)
}

// InnerPort returns the number that a port, given by its name or its number, has within an alloc's own network. It is zero for none.
func (g *Group) InnerPort(port string, placed *Placed) uint32 {
	for _, p := range g.GetPorts() {
		if p.Name == port {
			return cmp.Or(p.To, placed.Ports[port])
		}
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

// Resident returns the instance as its alloc is reached on the private network.
func (i *Instance) Resident() *Resident {
	return &Resident{Address: i.PrivateAddress, Namespace: i.Namespace, Openings: []*Opening{{Port: i.PrivatePort, Namespaces: i.OpenTo}}}
}

// Admits reports whether a namespace may connect to some port of the alloc.
func (r *Resident) Admits(namespace string) bool {
	return r.Namespace == namespace || slices.ContainsFunc(r.Openings, func(o *Opening) bool { return slices.Contains(o.Namespaces, namespace) })
}
