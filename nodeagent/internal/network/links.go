package network

import (
	"errors"
	"net"
	"net/netip"
	"os"

	"github.com/vishvananda/netlink"

	"muster/pb"
)

// This file makes the namespaces, and the links and routes between them. Each step may be repeated.

const ethernetMTU = 1500

// hostMTU returns the largest packet that fits the host's links that have its default route or its address.
func hostMTU(own netip.Addr) int {
	mtu := ethernetMTU
	routes, _ := netlink.RouteList(nil, netlink.FAMILY_ALL) // With none, the usual size is the best guess.
	for _, route := range routes {
		prefix := prefixOf(route.Dst.String())
		if prefix.Bits() > 0 && !prefix.Contains(own) {
			continue
		}
		if link, err := netlink.LinkByIndex(route.LinkIndex); err == nil {
			mtu = min(mtu, link.Attrs().MTU)
		}
	}
	return mtu
}

func ipNet(p netip.Prefix) *net.IPNet {
	return &net.IPNet{IP: p.Addr().AsSlice(), Mask: net.CIDRMask(p.Bits(), p.Addr().BitLen())}
}

func single(a netip.Addr) netip.Prefix { return netip.PrefixFrom(a, a.BitLen()) }

var everywhere = netip.PrefixFrom(netip.IPv4Unspecified(), 0)

// linkEnd is one end of a link that has only two.
type linkEnd struct {
	name       string
	own, other netip.Addr
	// beyond is what is reached through the other end, if anything is.
	beyond netip.Prefix
}

// configure sets the end up in the calling thread's namespace.
func (e linkEnd) configure() error {
	link, err := netlink.LinkByName(e.name)
	if err != nil {
		return err
	}
	index := link.Attrs().Index
	_ = setSysctl("ipv6/conf/"+e.name+"/disable_ipv6", "1") // A kernel may have no IPv6.
	err = errors.Join(
		netlink.AddrReplace(link, &netlink.Addr{IPNet: ipNet(single(e.own))}),
		netlink.LinkSetUp(link),
		netlink.RouteReplace(&netlink.Route{LinkIndex: index, Dst: ipNet(single(e.other)), Scope: netlink.SCOPE_LINK}),
	)
	if err != nil || !e.beyond.IsValid() {
		return err
	}
	return netlink.RouteReplace(&netlink.Route{LinkIndex: index, Dst: ipNet(e.beyond), Gw: e.other.AsSlice()})
}

// addVeth links the calling thread's namespace to another, in the place of any link that has the name.
func addVeth(name, otherName string, other namespace, mtu int) error {
	file, err := os.Open(string(other))
	if err != nil {
		return err
	}
	defer file.Close()
	deleteLink(name)
	veth := &netlink.Veth{LinkAttrs: netlink.NewLinkAttrs(), PeerName: otherName, PeerNamespace: netlink.NsFd(file.Fd())}
	veth.Name = name
	veth.MTU = mtu
	return netlink.LinkAdd(veth)
}

func hasLink(name string) bool {
	_, err := netlink.LinkByName(name)
	return err == nil
}

func deleteLink(name string) {
	if link, err := netlink.LinkByName(name); err == nil {
		_ = netlink.LinkDel(link) // It fails only if the link has gone meanwhile.
	}
}

// ensureRouter makes the router with its link to the host.
func (l layout) ensureRouter(subnet netip.Prefix, mtu int) error {
	router, gateway, host := l.router(), gatewayOf(subnet), hostAddressOf(subnet)
	if !router.exists() {
		if err := router.create(nil); err != nil {
			return err
		}
		deleteLink(l.hostName())
	}
	if !hasLink(l.hostName()) {
		if err := addVeth(l.hostName(), uplinkName, router, mtu); err != nil {
			return err
		}
	}

	err := errors.Join(
		linkEnd{name: l.hostName(), own: host, other: gateway, beyond: subnet}.configure(),
		setSysctl(forwardingSetting(l.hostName()), "1"),
		setSysctl("ipv4/conf/"+l.hostName()+"/route_localnet", "1"), // for the ports that are published on the loopback
	)
	if err != nil {
		return err
	}
	return router.do(func() error {
		return errors.Join(
			linkEnd{name: uplinkName, own: gateway, other: host, beyond: everywhere}.configure(),
			setSysctl("ipv4/conf/all/send_redirects", "0"),
			setSysctl("ipv4/conf/default/send_redirects", "0"),
			setSysctl("ipv4/ip_forward", "1"),
		)
	})
}

// ensureAlloc mounts an alloc's namespace, which is a new one unless from is set, and links it to the router.
func (l layout) ensureAlloc(id string, from *os.File, address netip.Addr, mtu int) error {
	own, name, gateway := l.alloc(id), routerLinkOf(address), gatewayOf(pb.SubnetOf(address))
	isNew := !own.exists()
	if isNew {
		if err := own.create(from); err != nil {
			return err
		}
	}
	err := l.router().do(func() error {
		if isNew || !hasLink(name) {
			if err := addVeth(name, allocLinkName, own, mtu); err != nil {
				return err
			}
		}
		return linkEnd{name: name, own: gateway, other: address}.configure()
	})
	if err != nil {
		return err
	}
	return own.do(func() error {
		_ = setSysctl("ipv4/ping_group_range", "0 2147483647") // It fails where the groups are mapped, and only ping needs it.
		return errors.Join(
			linkEnd{name: allocLinkName, own: address, other: gateway, beyond: everywhere}.configure(),
			setSysctl("ipv4/ip_unprivileged_port_start", "0"), // The ports are the alloc's own, as in a container.
		)
	})
}

// removeAlloc cuts an alloc off at once, also if some process keeps its namespace alive.
func (l layout) removeAlloc(id string, address netip.Addr) {
	_ = l.router().do(func() error { // With no router there is no link.
		deleteLink(routerLinkOf(address))
		forgetFlows(address)
		return nil
	})
	l.alloc(id).remove()
}
