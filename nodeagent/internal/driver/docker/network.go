package docker

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"net"
	"net/netip"
	"os"
	"slices"

	"github.com/moby/moby/api/types/container"
	"github.com/moby/moby/api/types/mount"
	"github.com/moby/moby/api/types/network"
	"github.com/moby/moby/client"

	"muster/nodeagent/internal/driver"
	"muster/nodeagent/internal/hostport"
	"muster/pb"
)

// defaultNetwork is the engine's name for the network that a container is in unless it says otherwise.
const defaultNetwork = "bridge"

// setOwnNetwork sets up the network of a container that is not in its group's namespace.
func (d *Driver) setOwnNetwork(ctx context.Context, t *driver.Task, options *client.ContainerCreateOptions) error {
	spec, host := t.Spec.GetDocker(), options.HostConfig
	options.Config.Hostname = spec.Hostname
	host.NetworkMode = container.NetworkMode(spec.NetworkMode)
	host.ExtraHosts = spec.ExtraHosts

	dns := mergeDNS(spec.Dns, t.Network.GetDns())
	if host.NetworkMode.IsContainer() {
		return mountResolvConf(host, t, driver.HostResolvConf, dns)
	}
	if err := d.setDNS(ctx, host, dns); err != nil {
		return err
	}
	if host.NetworkMode.IsHost() || host.NetworkMode.IsNone() {
		return nil
	}

	d.publishPorts(options, t, spec.Ports)
	hasAddress := spec.Ipv4Address != "" || spec.Ipv6Address != "" || spec.MacAddress != ""
	if !hasAddress && len(spec.NetworkAliases) == 0 {
		return nil
	}
	endpoint, err := endpointOf(spec)
	if err != nil {
		return err
	}
	options.NetworkingConfig = &network.NetworkingConfig{
		EndpointsConfig: map[string]*network.EndpointSettings{cmp.Or(spec.NetworkMode, defaultNetwork): endpoint},
	}
	return nil
}

// endpointOf returns a task's aliases and fixed addresses, and every error in them.
func endpointOf(spec *pb.Docker) (*network.EndpointSettings, error) {
	endpoint := &network.EndpointSettings{Aliases: spec.NetworkAliases}
	var errs []error
	if spec.Ipv4Address != "" || spec.Ipv6Address != "" {
		addresses := &network.EndpointIPAMConfig{}
		errs = append(errs, addresses.IPv4Address.UnmarshalText([]byte(spec.Ipv4Address)))
		errs = append(errs, addresses.IPv6Address.UnmarshalText([]byte(spec.Ipv6Address)))
		endpoint.IPAMConfig = addresses
	}
	if spec.MacAddress != "" {
		mac, err := net.ParseMAC(spec.MacAddress)
		errs = append(errs, err)
		endpoint.MacAddress = network.HardwareAddr(mac)
	}
	return endpoint, errors.Join(errs...)
}

// publishPorts publishes the group's ports of those names, for both TCP and UDP.
func (d *Driver) publishPorts(options *client.ContainerCreateOptions, t *driver.Task, names []string) {
	exposed, bindings := network.PortSet{}, network.PortMap{}
	for _, name := range names {
		p := t.Ports[name]
		at := hostport.PublishAddress(p.Host.Addr(), d.config.Host, d.config.ListenIP)
		binding := network.PortBinding{HostIP: at, HostPort: fmt.Sprint(p.Host.Port())}
		for _, protocol := range []network.IPProtocol{network.TCP, network.UDP} {
			port, _ := network.PortFrom(p.To, protocol)
			exposed[port] = struct{}{}
			bindings[port] = append(bindings[port], binding)
		}
	}
	options.Config.ExposedPorts = exposed
	options.HostConfig.PortBindings = bindings
}

// mergeDNS takes each list from the task's settings, or if that is empty from the group's. Either may be nil.
func mergeDNS(task, group *pb.Dns) *pb.Dns {
	if task == nil {
		return group
	}
	either := func(first, second []string) []string {
		if len(first) > 0 {
			return first
		}
		return second
	}
	return &pb.Dns{
		Servers:  either(task.Servers, group.GetServers()),
		Searches: either(task.Searches, group.GetSearches()),
		Options:  either(task.Options, group.GetOptions()),
	}
}

// setDNS gives a container its DNS settings. One that names no servers gets the node's, if that serves DNS.
func (d *Driver) setDNS(ctx context.Context, host *container.HostConfig, dns *pb.Dns) error {
	host.DNSSearch = dns.GetSearches()
	host.DNSOptions = dns.GetOptions()
	for _, server := range dns.GetServers() {
		ip, err := netip.ParseAddr(server)
		if err != nil {
			return fmt.Errorf("the DNS server %q is not an IP address", server)
		}
		host.DNS = append(host.DNS, ip)
	}
	if d.config.Nameservers == nil || host.NetworkMode.IsNone() {
		return nil
	}

	// Asking has the node answer at the gateway, which it must do even for a task that names that address itself.
	servers := d.config.Nameservers(d.gateway(ctx))
	if len(host.DNS) == 0 {
		host.DNS = servers
	}
	return nil
}

// mountResolvConf gives DNS settings to a container in another's namespace, for which
// the engine takes none. What dns leaves out comes from the file at basePath.
func mountResolvConf(host *container.HostConfig, t *driver.Task, basePath string, dns *pb.Dns) error {
	if dns == nil {
		return nil
	}
	if _, err := os.Stat(basePath); err != nil { // the engine's files are closed to an agent that is not root
		basePath = driver.HostResolvConf
	}
	if err := driver.WriteResolvConf(t.Dir.ResolvConf(), basePath, dns); err != nil {
		return fmt.Errorf("cannot write its resolv.conf: %w", err)
	}
	host.Mounts = append(host.Mounts, mount.Mount{
		Type:     mount.TypeBind,
		Source:   t.Dir.ResolvConf(),
		Target:   driver.HostResolvConf,
		ReadOnly: true,
	})
	return nil
}

// gateway returns the host's address in the engine's default network. It is the zero Addr if there is none.
func (d *Driver) gateway(ctx context.Context) netip.Addr {
	result, _ := d.engine().NetworkInspect(ctx, defaultNetwork, client.NetworkInspectOptions{})
	for _, pool := range result.Network.IPAM.Config {
		if pool.Subnet.Addr().Is4() {
			// An engine on its first run leaves the gateway out. It is then the subnet's first address.
			return cmp.Or(pool.Gateway, pool.Subnet.Masked().Addr().Next())
		}
	}
	return netip.Addr{}
}

// addressOf returns a container's IP address in the first of its networks that has given it one, or "".
func addressOf(c container.InspectResponse) string {
	if c.NetworkSettings == nil {
		return ""
	}
	for _, name := range slices.Sorted(maps.Keys(c.NetworkSettings.Networks)) {
		endpoint := c.NetworkSettings.Networks[name]
		if endpoint == nil {
			continue
		}
		if address := cmp.Or(endpoint.IPAddress, endpoint.GlobalIPv6Address); address.IsValid() {
			return address.String()
		}
	}
	return ""
}
