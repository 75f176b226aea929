package network

import (
	"net/netip"
	"os"
	"slices"
	"strings"

	"github.com/google/nftables"
	"github.com/vishvananda/netlink"

	"muster/pb"
)

// This file finds out what a host can do for the private network.

// Lack returns what keeps this process from putting allocs on the
// private network, or "". It tries each part in a namespace that it then drops.
func Lack() pb.NetworkLack {
	if os.Geteuid() != 0 {
		return pb.LacksRoot
	}
	lack := pb.LacksNamespaces
	err := onMovedThread(unshare, func() error {
		if err := setSysctl("ipv4/ip_forward", "1"); err != nil {
			return err
		}
		if err := addVeth(uplinkName, allocLinkName, ownNamespace, ethernetMTU); err != nil {
			return err
		}

		lack = pb.LacksWireGuard
		if addTUN("tunnel") != nil {
			if err := addWireGuard("tunnel", nil); err != nil {
				return err
			}
		}

		lack = pb.LacksNftables
		some := netip.AddrPortFrom(netip.IPv4Unspecified(), 1)
		rules := routerRules{all: everywhere, subnet: everywhere, ports: []balancer{{from: some, to: []netip.AddrPort{some}}}}
		return withRules(func(t *nftables.Conn) error { return rules.write(t, "tunnel") })
	})
	if err != nil {
		return lack
	}
	return ""
}

const (
	// widestRoute is the length below which a route only stands in for the default one, as a VPN's two halves do.
	widestRoute = 8
	// maxRoutes bounds those that a node reports. A host with more reports the wider networks that they lie in.
	maxRoutes = 64
)

// Routes returns the networks that the host has routes to, or gateways in, apart from those of Muster's own nodes.
func Routes() []netip.Prefix {
	own := map[int]bool{}
	links, _ := netlink.LinkList() // What cannot be listed cannot be reported.
	for _, link := range links {
		own[link.Attrs().Index] = strings.HasPrefix(link.Attrs().Name, hostNamePrefix)
	}

	var prefixes []netip.Prefix
	routes, _ := netlink.RouteList(nil, netlink.FAMILY_V4)
	for _, route := range routes {
		for _, prefix := range []netip.Prefix{prefixOf(route.Dst.String()), single(addressOf(route.Gw.String()))} {
			if prefix.Bits() >= widestRoute && prefix.Addr().Is4() && !own[route.LinkIndex] {
				prefixes = append(prefixes, prefix)
			}
		}
	}

	for bits := 32; ; bits-- {
		for i, prefix := range prefixes {
			prefixes[i] = netip.PrefixFrom(prefix.Addr(), min(bits, prefix.Bits())).Masked()
		}
		if prefixes = outermost(prefixes); len(prefixes) <= maxRoutes {
			return prefixes
		}
	}
}

// outermost returns, in order, the prefixes that lie within no other.
func outermost(prefixes []netip.Prefix) []netip.Prefix {
	slices.SortFunc(prefixes, netip.Prefix.Compare)
	var kept []netip.Prefix
	for _, prefix := range prefixes {
		if len(kept) == 0 || !kept[len(kept)-1].Overlaps(prefix) {
			kept = append(kept, prefix)
		}
	}
	return kept
}

// routesInto returns those of the host's routes that overlap a prefix.
func routesInto(prefix netip.Prefix) []netip.Prefix {
	return slices.DeleteFunc(Routes(), func(route netip.Prefix) bool { return !route.Overlaps(prefix) })
}
