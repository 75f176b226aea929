package network

import (
	"errors"
	"net/netip"
	"slices"
	"syscall"

	"golang.org/x/sys/unix"

	"muster/internal/base/loop"
	"muster/pb"
)

// This file lets the node's ingress reach the private network. It connects from the router, which no wall holds back.

// SetIngressTargets has the node keep a router, and tunnels to the nodes of some allocs. It never waits.
func (m *Manager) SetIngressTargets(addresses []netip.Addr) {
	var subnets []string
	for _, address := range addresses {
		subnets = append(subnets, pb.SubnetOf(address).String())
	}
	subnets = slices.Compact(slices.Sorted(slices.Values(subnets)))
	if old := m.ingressSubnets.Swap(&subnets); old == nil || !slices.Equal(*old, subnets) {
		loop.Notify(m.clusterPortsChanged)
	}
}

// Router is a node's router, which may or may not be there.
type Router struct{ namespace namespace }

// RouterOf returns that of the node with a data directory.
func RouterOf(dataDir string) Router { return Router{namespace: layoutIn(dataDir).router()} }

// Adopt replaces a new IPv4 TCP socket by one of the router's. It is for a net.Dialer's Control, so that no thread waits for a connection.
func (r Router) Adopt(socket syscall.RawConn) error {
	var own int
	err := r.namespace.do(func() (err error) {
		own, err = unix.Socket(unix.AF_INET, unix.SOCK_STREAM|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0)
		return err
	})
	if err != nil {
		return err
	}
	defer unix.Close(own)
	controlErr := socket.Control(func(fd uintptr) { err = unix.Dup3(own, int(fd), unix.O_CLOEXEC) })
	return errors.Join(controlErr, err)
}
