package nodeagent

import (
	"errors"
	"log/slog"
	"net/netip"
	"sync"

	"golang.org/x/sys/unix"

	"muster/nodeagent/internal/nameserver"
	"muster/nodeagent/internal/watch"
)

// dnsServer answers DNS queries for the cluster's services.
type dnsServer struct {
	server *nameserver.Server
	log    *slog.Logger

	mu     sync.Mutex // guards the opening of a gateway's port, and warned
	warned bool
}

// startDNS returns nil if address is empty. The server follows each service from the
// first query for it, so that it can go on answering with no leader.
func startDNS(address string, watcher *watch.Client, log *slog.Logger) (*dnsServer, error) {
	if address == "" {
		return nil, nil
	}

	server := nameserver.New(nameserver.Config{Upstreams: nameserver.HostUpstreams, Service: watcher.ServiceLookUp()})
	if err := server.Listen(address); err != nil {
		return nil, err
	}
	return &dnsServer{server: server, log: log}, nil
}

func (d *dnsServer) close() {
	if d != nil {
		d.server.Close()
	}
}

// serveAtGateway also answers at the address where containers reach the host, on port 53,
// the only one that a resolver can be pointed at. It returns the servers that they should use.
// They get no second one: musl asks all at once, and would take its word that a service does not exist.
func (d *dnsServer) serveAtGateway(gateway netip.Addr) []netip.Addr {
	d.mu.Lock()
	defer d.mu.Unlock()

	err := d.listenAt(gateway)
	if err != nil && !d.warned {
		d.log.Warn("containers cannot ask this node's DNS", "error", err)
	}
	d.warned = err != nil

	// Whoever has the port is there for containers too, as another node on the same engine is.
	if err != nil && !errors.Is(err, unix.EADDRINUSE) {
		return nil
	}
	return []netip.Addr{gateway}
}

func (d *dnsServer) listenAt(gateway netip.Addr) error {
	if !gateway.IsValid() {
		return errors.New("the engine has no default network")
	}
	address := netip.AddrPortFrom(gateway, 53)
	if d.server.ListensAt(address) {
		return nil
	}
	return d.server.Listen(address.String())
}
