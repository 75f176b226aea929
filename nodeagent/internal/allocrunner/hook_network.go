package allocrunner

import (
	"context"
	"net/netip"
	"slices"

	"google.golang.org/protobuf/proto"

	"muster/nodeagent/internal/driver"
	"muster/nodeagent/internal/hostport"
	"muster/nodeagent/internal/nameserver"
	"muster/nodeagent/internal/network"
	"muster/pb"
)

// addressHook gives an alloc its address on the private network, which its tasks' settings depend on.
type addressHook struct {
	noHook
	group *taskGroup // only the loop may use more than its config
}

func (h addressHook) prepareTask(ctx context.Context, a *attempt) error {
	alloc := a.alloc
	if !alloc.Placed.PrivateNetwork {
		return nil
	}
	a.setWaiting("waiting for an address on the private network")
	defer a.setWaiting("")
	err := a.config.Network.Reserve(ctx, alloc.ID(), alloc.Group.Resident(alloc.Job.Namespace, alloc.Job.Name, alloc.Placed))
	h.group.loop.call(ctx, h.group.updateOpenings) // A new version may have come since the attempt began.
	return err
}

// updateOpenings tells the private network what the alloc's present version is open to.
func (g *taskGroup) updateOpenings() {
	if g.alloc.Placed.PrivateNetwork {
		g.config.Network.SetOpenings(g.alloc.ID(), g.alloc.Group.Openings(g.alloc.Placed))
	}
}

func (h addressHook) release(_ context.Context, alloc *Alloc) {
	if alloc.Placed.PrivateNetwork {
		h.group.config.Network.Detach(alloc.ID())
	}
}

// bridgeHook makes the network namespace that a bridge group shares. It checks before
// every attempt, because a reboot or a container engine's restart takes the namespace.
type bridgeHook struct {
	noHook
	group *taskGroup // only the loop may use more than its config
}

func managesNetwork(d driver.Handle) bool {
	_, ok := d.Driver.(driver.NetworkManager)
	return ok
}

// networkManagerOf returns the driver that must make an alloc's namespace, or nil if its tasks can join any.
func (c *Config) networkManagerOf(alloc *Alloc) driver.NetworkManager {
	if !alloc.Group.Network.GetBridge() {
		return nil
	}
	for _, t := range alloc.Group.Tasks {
		if networks, ok := c.driverOf(t).Driver.(driver.NetworkManager); ok {
			return networks
		}
	}
	return nil
}

func (h bridgeHook) prepareTask(ctx context.Context, a *attempt) error {
	networks := a.config.networkManagerOf(a.alloc)
	switch {
	case a.task.PrivateAddress.IsValid():
		return h.attach(ctx, a, networks)
	case networks != nil:
		return networks.CreateNetwork(ctx, a.task)
	}
	return nil
}

// attach puts the namespace on the private network.
func (h bridgeHook) attach(ctx context.Context, a *attempt, networks driver.NetworkManager) error {
	config, group := a.config, a.alloc.Group
	alloc := network.Alloc{
		ID:            a.alloc.ID(),
		Ports:         a.publishedPorts(),
		Upstreams:     group.Upstreams(),
		NoOutbound:    group.Network.NoOutbound,
		LoopbackPorts: group.LoopbackPorts(a.alloc.Placed),
	}
	// A task among the host's files has its own resolv.conf mounted on the host's, until a DHCP client replaces that.
	seesHostFiles := func(t *pb.Task) bool { return config.driverOf(t).Filesystem == driver.HostFilesystem }
	if slices.ContainsFunc(group.Tasks, seesHostFiles) && len(group.Network.Dns.GetServers()) == 0 {
		alloc.HostNameservers = nameserver.IPv4Servers(driver.HostResolvConf)
	}

	// A process can restart in the namespace that there is, even while the engine that has made it is down.
	if networks != nil && (managesNetwork(a.driver) || !config.Network.IsAttached(alloc.ID)) {
		var err error
		if alloc.Namespace, err = networks.OpenNetwork(ctx, a.task); err != nil {
			return err
		}
		defer alloc.Namespace.Close()
	}

	replaced, err := config.Network.Attach(ctx, alloc)
	if replaced {
		h.group.loop.call(h.group.loop.ctx, h.restartProcesses)
	}
	return err
}

// restartProcesses moves the tasks that have outlived the alloc's last namespace. A driver that has made that ends its own.
func (h bridgeHook) restartProcesses() {
	for _, t := range h.group.tasks {
		if !managesNetwork(t.driver) {
			t.restartNow(restart{cause: "restarted because the group's network has been made anew", planned: true})
		}
	}
}

func (h bridgeHook) release(ctx context.Context, alloc *Alloc) {
	if networks := h.group.config.networkManagerOf(alloc); networks != nil {
		networks.DestroyNetwork(ctx, alloc.ID())
	}
}

// publishedPorts returns those of the group's ports that its own node leads to the alloc.
func (s *taskSnapshot) publishedPorts() []*pb.PublishedPort {
	var published []*pb.PublishedPort
	ports := s.ports()
	for _, spec := range s.alloc.Group.Ports {
		if spec.Cluster {
			continue
		}
		port := ports[spec.Name]
		p := &pb.PublishedPort{HostPort: uint32(port.Host.Port()), To: uint32(port.To), FollowsNode: spec.HostNetwork == ""}
		if at := hostport.PublishAddress(port.Host.Addr(), s.config.Node.Info.Host(), s.config.ListenIP); at.IsValid() {
			p.HostAddress = at.String()
		}
		published = append(published, p)
	}
	return published
}

// privateAddress returns an alloc's address on the private network, or the zero Addr if it has none.
func (c *Config) privateAddress(alloc *Alloc) netip.Addr {
	if !alloc.Placed.PrivateNetwork {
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
