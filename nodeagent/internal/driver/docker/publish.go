package docker

import (
	"errors"
	"net"
	"net/netip"

	"golang.org/x/sys/unix"
)

// publishAddress returns where the engine is to publish a port that others reach at an address. The zero Addr stands for every one.
//
// The node's own address may be on none of its interfaces, as behind a cloud's NAT, or may be a name. What
// is sent to it then arrives where the node itself listens, and so its ports are open there and no further.
func (d *Driver) publishAddress(reached netip.Addr) netip.Addr {
	advertised, _ := netip.ParseAddr(d.config.Host)
	isHostNetwork := reached != advertised
	if isHostNetwork || canListen(reached) {
		return reached
	}
	if d.config.ListenIP.IsUnspecified() {
		return netip.Addr{}
	}
	return d.config.ListenIP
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
