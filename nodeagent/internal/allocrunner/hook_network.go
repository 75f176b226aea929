package allocrunner

import (
	"context"
	"maps"
	"net/netip"
	"slices"

	"google.golang.org/protobuf/proto"

	"muster/nodeagent/internal/driver"
	"muster/nodeagent/internal/hostport"
	"muster/nodeagent/internal/nameserver"
	"muster/nodeagent/internal/network"
	"muster/pb"
)

// networkHook puts an alloc on the private network. It does so before every attempt, since a reboot takes the namespace.
type networkHook struct {
	noHook
	config *Config
}

func (h networkHook) prepareTask(ctx context.Context, a *attempt) error {
	group := a.alloc.Group
	if !group.OnPrivateNetwork() {
		return nil
	}

	alloc := network.Alloc{ID: a.alloc.ID(), Namespace: a.alloc.Job.Namespace, Openings: group.Openings(a.alloc.Placed)}
	ports := a.ports()
	for _, name := range slices.Sorted(maps.Keys(ports)) {
		port := ports[name]
		published := &pb.PublishedPort{HostPort: uint32(port.Host.Port()), To: uint32(port.To)}
		if at := hostport.PublishAddress(port.Host.Addr(), h.config.Node.Info.Host(), h.config.ListenIP); at.IsValid() {
			published.HostAddress = at.String()
		}
		alloc.Ports = append(alloc.Ports, published)
	}
	a.setWaiting("waiting for an address on the private network")
	defer a.setWaiting("")
	return h.config.Network.Attach(ctx, alloc)
}

func (h networkHook) release(_ context.Context, alloc *Alloc) {
	if alloc.Group.OnPrivateNetwork() {
		h.config.Network.Detach(alloc.ID())
	}
}

// privateAddress returns an alloc's address on the private network, or the zero Addr if it has none.
func (c *Config) privateAddress(alloc *Alloc) netip.Addr {
	if !alloc.Group.OnPrivateNetwork() {
		return netip.Addr{}
	}
	return c.Network.Address(alloc.ID())
}

// withPrivateDNS returns the settings of an alloc with that address. It asks its node's router, unless its file names other servers.
func withPrivateDNS(given *pb.Network, address netip.Addr) *pb.Network {
	settings := proto.CloneOf(given)
	if settings.Dns == nil {
		settings.Dns = &pb.Dns{}
	}
	if dns := settings.Dns; len(dns.Servers) == 0 {
		dns.Servers = []string{network.Nameserver(address).String()}
		if len(dns.Searches) == 0 {
			dns.Searches = nameserver.SearchDomains(driver.HostResolvConf)
		}
		dns.Searches = slices.Insert(dns.Searches, 0, network.SearchDomain)
	}
	return settings
}
