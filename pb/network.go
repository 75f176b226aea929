package pb

import (
	"cmp"
	"encoding/binary"
	"fmt"
	"net/netip"
	"slices"
	"strings"
)

// PrivateNetwork is the feature of a node that knows the private network.
const PrivateNetwork = "private-network"

// These attributes say what a node can do for the private network.
const (
	// PrivateNetworkAttribute is "true" on a node that can put allocs on it.
	PrivateNetworkAttribute = "network.private"
	// NetworkLackAttribute is the NetworkLack of any other.
	NetworkLackAttribute = "network.lacks"
	// RoutesAttribute lists the networks that the host has routes of its own to, with commas between.
	RoutesAttribute = "network.routes"
)

// NetworkLack is what keeps a node off the private network.
type NetworkLack string

// These are the things that a node can lack.
const (
	LacksRoot       NetworkLack = "root"
	LacksNamespaces NetworkLack = "namespaces"
	LacksNftables   NetworkLack = "nftables"
	LacksWireGuard  NetworkLack = "wireguard"
)

// NetworkLacks lists them all.
var NetworkLacks = []NetworkLack{LacksRoot, LacksNamespaces, LacksNftables, LacksWireGuard}

// Need words the lack as what would mend it.
func (l NetworkLack) Need() string {
	switch l {
	case LacksRoot:
		return "an agent that runs as root"
	case LacksNamespaces:
		return "an agent that may make network namespaces and veth links"
	case LacksNftables:
		return "a kernel with nftables, and its NAT, FIB, numgen, log and reject parts"
	case LacksWireGuard:
		return "a kernel with WireGuard, or /dev/net/tun"
	}
	return "a newer muster"
}

// HasPrivateNetwork reports whether the node can put allocs on the private network.
func (n *NodeInfo) HasPrivateNetwork() bool {
	return n.GetAttributes()[PrivateNetworkAttribute] == "true"
}

// NetworkLack says why it cannot.
func (n *NodeInfo) NetworkLack() NetworkLack {
	return NetworkLack(n.GetAttributes()[NetworkLackAttribute])
}

// HostIn returns the node's address in one of its host networks, or with "" its own.
func (n *NodeInfo) HostIn(hostNetwork string) string {
	return cmp.Or(n.GetHostNetworks()[hostNetwork], n.Host())
}

// Routes returns the networks that the node's host has routes of its own to.
func (n *NodeInfo) Routes() []netip.Prefix {
	var routes []netip.Prefix
	for text := range strings.SplitSeq(n.GetAttributes()[RoutesAttribute], ",") {
		if route, err := netip.ParsePrefix(text); err == nil {
			routes = append(routes, route)
		}
	}
	return routes
}

// MaxPrivateAllocs is how many allocs one node can have on the private network.
const MaxPrivateAllocs = 252

// MaxSilentPeers bounds NetworkTrouble.silent_peers.
const MaxSilentPeers = 20

// DefaultNetworkRange has room for 15,360 nodes and 262,143 services.
const DefaultNetworkRange = "10.64.0.0/10"

// SubnetBits is the length of the prefix of each node's subnet.
const SubnetBits = 24

// These bound the length of the range's prefix.
const (
	widestRange    = 8
	narrowestRange = 20
)

var privateBlocks = []string{"10.0.0.0/8", "172.16.0.0/12", "192.168.0.0/16", "100.64.0.0/10", "198.18.0.0/15"}

// NetworkRange is all the addresses of the private network. The first sixteenth are the services', and the rest are subnets.
type NetworkRange struct{ netip.Prefix }

// ParseNetworkRange reads a range such as DefaultNetworkRange.
func ParseNetworkRange(text string) (NetworkRange, error) {
	prefix, err := netip.ParsePrefix(text)
	if err != nil || !prefix.Addr().Is4() || prefix.Bits() < widestRange || prefix.Bits() > narrowestRange {
		return NetworkRange{}, fmt.Errorf("must be an IPv4 network from /%d to /%d, such as %s, and not %.50q",
			widestRange, narrowestRange, DefaultNetworkRange, text)
	}
	if prefix != prefix.Masked() {
		return NetworkRange{}, fmt.Errorf("must begin at its first address, as %s does", prefix.Masked())
	}
	hasIt := func(block string) bool {
		private := netip.MustParsePrefix(block)
		return private.Contains(prefix.Addr()) && private.Bits() <= prefix.Bits()
	}
	if !slices.ContainsFunc(privateBlocks, hasIt) {
		return NetworkRange{}, fmt.Errorf("would hide addresses of the internet, or reserved ones; keep it within %s", strings.Join(privateBlocks, ", "))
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
