package network

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"strings"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"muster/pb"
)

// This file makes the namespaces, and the links and routes between them. Each step may be repeated.

const (
	// tunnelOverhead is what WireGuard adds to a packet, over IPv6.
	tunnelOverhead = 80
	ethernetMTU    = 1500
)

// innerMTU returns the largest packet that fits the tunnel, going by the host's links that have its default route or its address.
func innerMTU(own netip.Addr) int {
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
	return mtu - tunnelOverhead
}

// widestRoute is the length below which a route only stands in for the default one, as a VPN's two halves do.
const widestRoute = 8

// clashingRoutes returns the host's routes to addresses within a prefix, or through one, apart from those of Muster's own nodes.
func clashingRoutes(wanted netip.Prefix) []string {
	var clashes []string
	routes, _ := netlink.RouteList(nil, netlink.FAMILY_V4)
	for _, route := range routes {
		link, err := netlink.LinkByIndex(route.LinkIndex)
		prefix := prefixOf(route.Dst.String())
		overlaps := (prefix.Bits() >= widestRoute && wanted.Overlaps(prefix)) || wanted.Contains(addressOf(route.Gw.String()))
		if err == nil && overlaps && !strings.HasPrefix(link.Attrs().Name, hostNamePrefix) {
			clashes = append(clashes, fmt.Sprintf("%s on %s", prefix, link.Attrs().Name))
		}
	}
	return clashes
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

// ensureRouter makes the router with its link to the host, and its tunnel.
func (l layout) ensureRouter(all, subnet netip.Prefix, mtu int) error {
	router, gateway, host := l.router(), gatewayOf(subnet), hostAddressOf(subnet)
	if !router.exists() {
		if err := router.create(); err != nil {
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
			ensureTUN(l.hostName(), all, mtu),
			setSysctl("ipv4/ip_forward", "1"),
		)
	})
}

// openTUN opens a TUN device of the calling thread's namespace, and makes it if there is none.
func openTUN(name string) (fd int, err error) {
	fd, err = unix.Open("/dev/net/tun", unix.O_RDWR|unix.O_CLOEXEC, 0)
	if err != nil {
		return 0, fmt.Errorf("/dev/net/tun: %w", err)
	}
	request, err := unix.NewIfreq(name)
	if err == nil {
		request.SetUint16(unix.IFF_TUN | unix.IFF_NO_PI | unix.IFF_VNET_HDR)
		err = unix.IoctlIfreq(fd, unix.TUNSETIFF, request)
	}
	if err != nil {
		return 0, errors.Join(fmt.Errorf("opening the tunnel's device: %w", err), unix.Close(fd))
	}
	return fd, nil
}

// ensureTUN makes a device that stays while no helper has it open. The whole range is routed
// to it, so nothing of the private network can leave by the host. WireGuard drops what is for no peer.
func ensureTUN(name string, all netip.Prefix, mtu int) error {
	if !hasLink(name) {
		fd, err := openTUN(name)
		if err != nil {
			return err
		}
		if err := errors.Join(unix.IoctlSetInt(fd, unix.TUNSETPERSIST, 1), unix.Close(fd)); err != nil {
			return err
		}
	}
	link, err := netlink.LinkByName(name)
	if err != nil {
		return err
	}
	_ = setSysctl("ipv6/conf/"+name+"/disable_ipv6", "1") // A kernel may have no IPv6.
	return errors.Join(
		netlink.LinkSetMTU(link, mtu),
		netlink.LinkSetUp(link),
		netlink.RouteReplace(&netlink.Route{LinkIndex: link.Attrs().Index, Dst: ipNet(all), Scope: netlink.SCOPE_LINK}),
	)
}

// ensureAlloc makes an alloc's namespace, and links it to the router.
func (l layout) ensureAlloc(id string, address netip.Addr, mtu int) error {
	own, name, gateway := l.alloc(id), routerLinkOf(address), gatewayOf(pb.SubnetOf(address))
	isNew := !own.exists()
	if isNew {
		if err := own.create(); err != nil {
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

// forgetFlows drops what the calling thread's namespace tracks of an address's connections, so that its next holder inherits none.
func forgetFlows(address netip.Addr) {
	var from, to netlink.ConntrackFilter
	_ = from.AddIP(netlink.ConntrackOrigSrcIP, address.AsSlice()) // These fail only for a field that is set twice.
	_ = to.AddIP(netlink.ConntrackReplySrcIP, address.AsSlice())
	_, _ = netlink.ConntrackDeleteFilters(netlink.ConntrackTable, unix.AF_INET, &from, &to) // Otherwise they time out.
}

// forgetUDPFlows has the datagrams that were led to an instance be led afresh. A flow that is in use never times out.
func forgetUDPFlows(instance netip.Addr) {
	var filter netlink.ConntrackFilter
	_ = filter.AddProtocol(unix.IPPROTO_UDP)
	_ = filter.AddIP(netlink.ConntrackReplySrcIP, instance.AsSlice())
	_, _ = netlink.ConntrackDeleteFilters(netlink.ConntrackTable, unix.AF_INET, &filter)
}
