package transport

import (
	"cmp"
	"errors"
	"net"
	"net/netip"
	"net/url"
	"os"
	"strconv"
	"strings"
)

// Addresses says where a node listens, and where it is reached.
type Addresses struct {
	// Advertised is the HOST:PORT at which other nodes call this one.
	Advertised string
	// Bound is the address that it listens on, which may be the unspecified one.
	Bound netip.Addr
	// Local is the HOST:PORT at which this node calls itself.
	Local string
	// PeerListenURL is where its etcd listens for peers, and PeerURL is where they reach it.
	PeerListenURL, PeerURL url.URL
}

// Port returns the number of the port that the node listens on.
func (a Addresses) Port() uint16 {
	local, _ := netip.ParseAddrPort(a.Local) // newAddresses has made it of an IP address and a port.
	return local.Port()
}

func newAddresses(ports portPair, bound net.IP, advertise string) (Addresses, error) {
	localHost := bound.String()
	host := ports.host
	if bound.IsUnspecified() {
		localHost = "127.0.0.1"
		host = defaultRouteAddress()
	}
	host = cmp.Or(advertise, host)
	if host == "" {
		return Addresses{}, errors.New("cannot tell where other nodes reach this one; " +
			"give a host name or an IP address in --advertise")
	}

	boundIP, _ := netip.AddrFromSlice(bound)
	return Addresses{
		Bound:         boundIP.Unmap(),
		Advertised:    net.JoinHostPort(host, ports.node),
		Local:         net.JoinHostPort(localHost, ports.node),
		PeerListenURL: url.URL{Scheme: "https", Host: net.JoinHostPort(bound.String(), ports.etcd)},
		PeerURL:       url.URL{Scheme: "https", Host: net.JoinHostPort(host, ports.etcd)},
	}, nil
}

// EtcdAddress returns the HOST:PORT in an etcd peer URL.
func EtcdAddress(peerURL string) string { return strings.TrimPrefix(peerURL, "https://") }

// NodeAddress returns where a node takes calls, given its etcd's peer URL. That is the port before etcd's.
func NodeAddress(peerURL string) string {
	host, port, _ := net.SplitHostPort(EtcdAddress(peerURL))
	number, _ := strconv.Atoi(port)
	return net.JoinHostPort(host, strconv.Itoa(number-1))
}

// defaultRouteAddress returns the IPv4 address of the interface that has the
// default route, or "". It asks the kernel, and sends nothing.
func defaultRouteAddress() string {
	// These are columns of the routing table.
	const interfaceName, destination, mask = 0, 1, 7

	table, _ := os.ReadFile("/proc/net/route")
	for line := range strings.Lines(string(table)) {
		fields := strings.Fields(line)
		isDefault := len(fields) > mask && fields[destination] == "00000000" && fields[mask] == "00000000"
		if !isDefault {
			continue
		}
		if address := ipv4Address(fields[interfaceName]); address != "" {
			return address
		}
	}
	return ""
}

// ipv4Address returns the first IPv4 address of a network interface, or "".
func ipv4Address(interfaceName string) string {
	link, err := net.InterfaceByName(interfaceName)
	if err != nil {
		return ""
	}
	addresses, _ := link.Addrs()
	for _, address := range addresses {
		if network, ok := address.(*net.IPNet); ok && network.IP.To4() != nil {
			return network.IP.String()
		}
	}
	return ""
}
