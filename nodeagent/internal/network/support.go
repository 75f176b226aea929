package network

import (
	"net/netip"
	"os"

	"github.com/google/nftables"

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
