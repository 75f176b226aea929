package hostport

import (
	"errors"
	"net"
	"net/netip"

	"golang.org/x/sys/unix"
)

// PublishAddress returns where to publish a port that others reach at an address. The zero Addr stands for every one.
// host is the name or address at which others reach the node, and listenIP is where it listens for them.
//
// The node's own address may be on none of its interfaces, as behind a cloud's NAT, or may be a name. What
// is sent to it then arrives where the node itself listens, and so its ports are open there and no further.
func PublishAddress(reached netip.Addr, host string, listenIP netip.Addr) netip.Addr {
	advertised, _ := netip.ParseAddr(host)
	isHostNetwork := reached != advertised
	if isHostNetwork || canListen(reached) {
		return reached
	}
	if listenIP.IsUnspecified() {
		return netip.Addr{}
	}
	return listenIP
}

// canListen reports whether the host has an address. It is asked each time, since addresses come and go.
func canListen(address netip.Addr) bool {
	if !address.IsValid() {
		return false
	}
	conn, err := net.ListenUDP("udp", net.UDPAddrFromAddrPort(netip.AddrPortFrom(address, 0)))
	if err != nil {
		return !errors.Is(err, unix.EADDRNOTAVAIL)
	}
	conn.Close()
	return true
}
