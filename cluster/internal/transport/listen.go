package transport

import (
	"errors"
	"fmt"
	"net"
	"strconv"
	"syscall"

	"muster/internal/base/datadir"
	"muster/internal/base/diskroom"
	"muster/internal/base/unixsock"
)

// Listen opens a node's port at HOST:PORT, and checks that the next port is free
// for etcd. If advertise is not empty, it is the host at which others reach the node.
func Listen(address, advertise string) (net.Listener, Addresses, error) {
	ports, err := parsePortPair(address)
	if err != nil {
		return nil, Addresses{}, err
	}
	listener, err := ports.open(ports.node)
	if err != nil {
		return nil, Addresses{}, err
	}

	etcdListener, err := ports.open(ports.etcd)
	if err != nil {
		return nil, Addresses{}, errors.Join(err, listener.Close())
	}
	etcdListener.Close()

	addresses, err := newAddresses(ports, listener.Addr().(*net.TCPAddr).IP, advertise)
	if err != nil {
		return nil, Addresses{}, errors.Join(err, listener.Close())
	}
	return listener, addresses, nil
}

// portPair is the two consecutive ports that a node uses.
type portPair struct {
	address string // as the user gave it
	host    string
	node    string // the port for calls
	etcd    string // the port for etcd's peers
}

func parsePortPair(address string) (portPair, error) {
	host, port, _ := net.SplitHostPort(address) // If this fails, the port is empty.
	number, err := strconv.ParseUint(port, 10, 16)
	if err != nil {
		return portPair{}, fmt.Errorf("cannot listen on %q, which is not HOST:PORT", address)
	}
	return portPair{address: address, host: host, node: port, etcd: strconv.FormatUint(number+1, 10)}, nil
}

// open listens on one port of the pair.
func (p portPair) open(port string) (net.Listener, error) {
	listener, err := net.Listen("tcp", net.JoinHostPort(p.host, port))
	if errors.Is(err, syscall.EADDRINUSE) {
		return nil, fmt.Errorf("port %s is already in use on %s, and a node needs both %s and %s; "+
			"stop what is using it, or choose another pair with --listen", port, p.host, p.node, p.etcd)
	}
	if err != nil {
		return nil, fmt.Errorf("cannot listen on %s: %w; choose another address with --listen", p.address, errors.Unwrap(err))
	}
	return listener, nil
}

// ListenSocket opens the socket in a data directory, and writes the file that tells
// etcdctl where that is. The path in the file works until release is called.
func ListenSocket(dataDir string) (listener net.Listener, release func(), err error) {
	path := datadir.SocketPath(dataDir)
	listener, err = unixsock.Listen(path)
	if err != nil {
		return nil, nil, err
	}

	shortPath, release, err := unixsock.ShortPath(path)
	if err != nil {
		return nil, nil, errors.Join(err, listener.Close())
	}
	if err := diskroom.Overwrite(datadir.EtcdEndpointPath(dataDir), []byte("unix://"+shortPath)); err != nil {
		release()
		return nil, nil, errors.Join(err, listener.Close())
	}
	return listener, release, nil
}
