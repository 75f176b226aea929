package network

import (
	"errors"
	"fmt"
	"net/netip"
	"os"
	"time"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
	"golang.zx2c4.com/wireguard/wgctrl"
)

// This file makes the router's link to the other nodes: the kernel's WireGuard, or else a TUN device for the helper's.

const (
	// tunnelOverhead is what WireGuard adds to a packet, over IPv6.
	tunnelOverhead = 80
	// maxTunnelMTU leaves room for a VPN or another tunnel between two hosts, of which neither can see anything.
	maxTunnelMTU = 1280
	// wireGuardTimeout bounds a call to the helper's WireGuard.
	wireGuardTimeout = 5 * time.Second
)

// tunnelMTU returns the largest packet that is sent through the tunnel, on a host whose own links take that size.
func tunnelMTU(hostMTU int) int { return min(maxTunnelMTU, hostMTU-tunnelOverhead) }

// ensureTunnel routes the whole range to the tunnel, so nothing of the private
// network can leave by the host. WireGuard drops what is for no peer.
func (l layout) ensureTunnel(all netip.Prefix, mtu int) error {
	name := l.tunnelName()
	router, err := os.Open(string(l.router()))
	if err != nil {
		return err
	}
	defer router.Close()
	// The kernel keeps the UDP port in the namespace from which the link was made. This fails if
	// the router has a link of that name, which will do, or if the kernel has no WireGuard.
	_ = addWireGuard(name, netlink.NsFd(router.Fd()))

	return l.router().do(func() error {
		if !hasLink(name) {
			if err := addTUN(name); err != nil {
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
	})
}

// addWireGuard makes a link of the kernel's in a namespace, or with nil in that of the calling thread.
func addWireGuard(name string, in any) error {
	link := &netlink.Wireguard{LinkAttrs: netlink.NewLinkAttrs()}
	link.Name = name
	link.Namespace = in
	return netlink.LinkAdd(link)
}

// addTUN makes a device that stays while no helper has it open.
func addTUN(name string) error {
	fd, err := openTUN(name)
	if err != nil {
		return err
	}
	return errors.Join(unix.IoctlSetInt(fd, unix.TUNSETPERSIST, 1), unix.Close(fd))
}

func isTUN(name string) bool {
	link, _ := netlink.LinkByName(name)
	_, ok := link.(*netlink.Tuntap)
	return ok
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

// withWireGuard calls use with a client for either kind. A helper that does not answer is ended, and so replaced.
func (l layout) withWireGuard(use func(c *wgctrl.Client, device string) error) error {
	return l.router().do(func() error {
		if isTUN(l.tunnelName()) {
			defer time.AfterFunc(wireGuardTimeout, l.stopHelper).Stop()
		}
		client, err := wgctrl.New()
		if err != nil {
			return err
		}
		defer client.Close()
		return use(client, l.tunnelName())
	})
}
