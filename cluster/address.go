package cluster

import (
	"cmp"
	"errors"
	"fmt"
	"net"
	"net/url"
	"os"
	"strconv"
	"strings"
	"syscall"
)

// addresses is where a node listens, and where it is reached.
type addresses struct {
	advertised string // HOST:PORT
	own        string // where this node dials itself
	peerListen url.URL
	peerURL    url.URL
}

// listen opens the node's first port, and checks that etcd will get the next.
func (n *node) listen() (net.Listener, error) {
	host, port, _ := net.SplitHostPort(n.Listen)
	first, err := strconv.ParseUint(port, 10, 16)
	if err != nil {
		return nil, fmt.Errorf("cannot listen on %q, which is not HOST:PORT", n.Listen)
	}
	next := strconv.FormatUint(first+1, 10)
	open := func(port string) (net.Listener, error) {
		l, err := net.Listen("tcp", net.JoinHostPort(host, port))
		if errors.Is(err, syscall.EADDRINUSE) {
			return nil, fmt.Errorf("port %s is already in use on %s, and a node needs both %d and %s; stop what is using it, or choose another pair with --listen",
				port, host, first, next)
		} else if err != nil {
			return nil, fmt.Errorf("cannot listen on %s: %w; choose another address with --listen", n.Listen, errors.Unwrap(err))
		}
		return l, nil
	}
	listener, err := open(port)
	if err != nil {
		return nil, err
	}
	peer, err := open(next)
	if err == nil {
		peer.Close()
		n.addresses, err = addressesOf(listener.Addr().(*net.TCPAddr).IP, host, n.Advertise, port, next)
	}
	if err != nil {
		return nil, errors.Join(err, listener.Close())
	}
	return listener, nil
}

func addressesOf(bound net.IP, host, advertise, port, next string) (addresses, error) {
	own := bound.String()
	if bound.IsUnspecified() {
		own, host = "127.0.0.1", defaultRouteAddress()
	}
	if host = cmp.Or(advertise, host); host == "" {
		return addresses{}, errors.New("cannot tell where other nodes reach this one; give a host name or an IP address in --advertise")
	}
	return addresses{
		advertised: net.JoinHostPort(host, port),
		own:        net.JoinHostPort(own, port),
		peerListen: url.URL{Scheme: "https", Host: net.JoinHostPort(bound.String(), next)},
		peerURL:    url.URL{Scheme: "https", Host: net.JoinHostPort(host, next)},
	}, nil
}

// nodeAddress returns where the node takes calls whose etcd has that peer URL: on the port before.
func nodeAddress(peerURL string) string {
	host, port, _ := net.SplitHostPort(strings.TrimPrefix(peerURL, "https://"))
	number, _ := strconv.Atoi(port)
	return net.JoinHostPort(host, strconv.Itoa(number-1))
}

// defaultRouteAddress returns the address of the interface that has the default
// route, or "". It asks the kernel, and sends nothing.
func defaultRouteAddress() string {
	table, _ := os.ReadFile("/proc/net/route")
	for line := range strings.Lines(string(table)) {
		fields := strings.Fields(line)
		if len(fields) < 8 || fields[1] != "00000000" || fields[7] != "00000000" {
			continue
		}
		link, err := net.InterfaceByName(fields[0])
		if err != nil {
			continue
		}
		all, _ := link.Addrs()
		for _, address := range all {
			if network, ok := address.(*net.IPNet); ok && network.IP.To4() != nil {
				return network.IP.String()
			}
		}
	}
	return ""
}
