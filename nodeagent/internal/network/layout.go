package network

import (
	"crypto/sha256"
	"encoding/hex"
	"net/netip"
	"path/filepath"
	"strconv"

	"muster/nodeagent/internal/helper"
	"muster/pb"
)

// The names of the links in the router and in an alloc.
const (
	uplinkName    = "uplink"
	allocLinkName = "eth0"
)

// Within a subnet, the router has the first address and the host the last but one. Allocs have those
// between. The last is where the host sends what is for a cluster port, and an alloc what is for an upstream.
const (
	gatewayOffset   = 1
	hostOffset      = gatewayOffset + pb.MaxPrivateAllocs + 1
	balancingOffset = hostOffset + 1
)

// layout says where the parts of one node's network are. It is the directory that holds its files.
type layout string

func layoutIn(dataDir string) layout { return layout(filepath.Join(dataDir, "network")) }

func (l layout) path(name string) string { return filepath.Join(string(l), name) }

func (l layout) stateFile() string { return l.path("state.json") }

func (l layout) helper() helper.Process { return helper.Process(l.path("helper.lock")) }

// namesSocket is where the agent answers the helper's DNS queries.
func (l layout) namesSocket() string { return l.path("names.sock") }

func (l layout) router() namespace { return namespace(l.path("router")) }

const allocPrefix = "alloc-"

func (l layout) alloc(id string) namespace { return namespace(l.path(allocPrefix + id)) }

const hostNamePrefix = "muster"

// hostName names the node's link and its table of rules on the host, which other nodes may share.
func (l layout) hostName() string {
	sum := sha256.Sum256([]byte(l))
	return hostNamePrefix + hex.EncodeToString(sum[:4])
}

// tunnelName differs from that, since a kernel refuses to make a link for another namespace under a name that the host has.
func (l layout) tunnelName() string { return l.hostName() + "t" }

// routerLinkOf returns the name of the router's link to the alloc that has an address.
func routerLinkOf(address netip.Addr) string { return "alloc" + strconv.Itoa(int(address.As4()[3])) }

func gatewayOf(subnet netip.Prefix) netip.Addr { return pb.AddressAfter(subnet.Addr(), gatewayOffset) }

func hostAddressOf(subnet netip.Prefix) netip.Addr { return pb.AddressAfter(subnet.Addr(), hostOffset) }

func balancingAddressOf(subnet netip.Prefix) netip.Addr {
	return pb.AddressAfter(subnet.Addr(), balancingOffset)
}

// addressOf reads an address that the leader or this node has written. Any other text gives the zero Addr.
func addressOf(text string) netip.Addr {
	address, _ := netip.ParseAddr(text)
	return address
}

// textOf is the inverse of addressOf.
func textOf(address netip.Addr) string {
	text, _ := address.MarshalText() // It cannot fail.
	return string(text)
}

func endpoint(address string, port uint32) netip.AddrPort {
	return netip.AddrPortFrom(addressOf(address), uint16(port))
}

func prefixOf(text string) netip.Prefix {
	prefix, _ := netip.ParsePrefix(text)
	return prefix
}
