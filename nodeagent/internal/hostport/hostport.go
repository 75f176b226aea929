// Package hostport asks the kernel who uses the ports of the node's own network
// namespace. Nothing here needs root, and nothing sends a packet.
package hostport

import (
	"errors"
	"maps"
	"net/netip"
	"slices"
	"syscall"

	"golang.org/x/sys/unix"
)

// Socket is a TCP or UDP socket on this host.
type Socket struct {
	Local netip.AddrPort
	UID   uint32
	// Inode is zero if no process has the socket open, as when its connection is winding down.
	Inode uint32

	connected bool // it is no listener
}

// Kernel answers for the node's own network namespace.
type Kernel struct{}

// Free reports whether a program could bind a port on every address, for TCP and for UDP.
// It holds the port for a moment, so no task may be about to bind it.
func (Kernel) Free(port uint16) bool {
	// A child that is forked meanwhile would hold the port until its exec.
	syscall.ForkLock.RLock()
	defer syscall.ForkLock.RUnlock()
	return !errors.Is(tryBind(unix.SOCK_STREAM, port), unix.EADDRINUSE) && !errors.Is(tryBind(unix.SOCK_DGRAM, port), unix.EADDRINUSE)
}

func tryBind(kind int, port uint16) error {
	var address unix.Sockaddr = &unix.SockaddrInet6{Port: int(port)}
	fd, err := unix.Socket(unix.AF_INET6, kind|unix.SOCK_CLOEXEC, 0)
	if err == nil {
		_ = unix.SetsockoptInt(fd, unix.IPPROTO_IPV6, unix.IPV6_V6ONLY, 0) // This cannot fail on a new socket.
	} else {
		address = &unix.SockaddrInet4{Port: int(port)}
		fd, err = unix.Socket(unix.AF_INET, kind|unix.SOCK_CLOEXEC, 0)
	}
	if err != nil {
		return err
	}
	defer unix.Close(fd)
	return unix.Bind(fd, address)
}

// Sockets returns the sockets that processes have open on a local port, be they listeners or connections.
// The kernel walks its whole tables for this, which takes about a millisecond.
func (Kernel) Sockets(port uint16) []Socket {
	var open []Socket
	dump(port, func(s Socket) {
		if s.Inode != 0 && s.Local.Port() == port {
			open = append(open, s)
		}
	})
	return open
}

// InUse returns the ports from first to last that have any socket, in order.
func InUse(first, last uint32) []uint32 {
	ports := map[uint32]bool{}
	dump(0, func(s Socket) {
		if port := uint32(s.Local.Port()); first <= port && port <= last {
			ports[port] = true
		}
	})
	return slices.Sorted(maps.Keys(ports))
}

// SocketList is some of the host's sockets.
type SocketList []Socket

// Servers returns the sockets on which programs listen for TCP connections, or take UDP datagrams from anyone.
func Servers() SocketList {
	var servers SocketList
	dumpStates(0, serverStates, func(s Socket) { servers = append(servers, s) })
	return servers
}

// Has reports whether one of the sockets has a port at an address, or with the zero Addr at any.
func (l SocketList) Has(at netip.AddrPort) bool {
	return slices.ContainsFunc(l, func(s Socket) bool {
		address := s.Local.Addr()
		return s.Local.Port() == at.Port() && (address == at.Addr() || address.IsUnspecified() || !at.Addr().IsValid())
	})
}

// Listener returns the socket that would accept a TCP connection to one of this host's addresses.
// Its cost does not grow with the number of sockets.
func Listener(address netip.AddrPort) (Socket, bool) {
	// No connection comes from port zero, so the kernel goes on to its listeners.
	return lookUp(address, netip.AddrPortFrom(address.Addr(), 0))
}

// AcceptedHere reports whether the far end of a TCP connection is a socket of this namespace.
// It is not if the kernel has forwarded the connection to a container.
func AcceptedHere(local, remote netip.AddrPort) bool {
	s, found := lookUp(remote, local)
	return found && s.connected
}
