package hostport

import (
	"net"
	"net/netip"
)

// Connecting a UDP socket sends nothing, and only has the kernel choose a route.

// IsLocal reports whether an address is one of this host's.
func IsLocal(ip netip.Addr) bool {
	return ip.IsLoopback() || ip.IsUnspecified() || source(ip, ip).IsValid()
}

// Nearest returns the address of this host from which it would talk to ip, or loopback if it has no route there.
func Nearest(ip netip.Addr) netip.Addr {
	if own := source(netip.Addr{}, ip); own.IsValid() {
		return own
	}
	return netip.AddrFrom4([4]byte{127, 0, 0, 1})
}

// source returns the local address of a route, or the zero Addr if there is none. A zero from leaves the choice to the kernel.
func source(from, to netip.Addr) netip.Addr {
	conn, err := net.DialUDP("udp", net.UDPAddrFromAddrPort(netip.AddrPortFrom(from, 0)), net.UDPAddrFromAddrPort(netip.AddrPortFrom(to, 1)))
	if err != nil {
		return netip.Addr{}
	}
	defer conn.Close()
	return conn.LocalAddr().(*net.UDPAddr).AddrPort().Addr().Unmap()
}
