package nameserver

import (
	"net/netip"
	"slices"

	"github.com/miekg/dns"
)

// HostUpstreams returns the servers to which a client's queries are forwarded, by the host's settings as they are now.
func HostUpstreams(client netip.Addr) []netip.AddrPort {
	return upstreamsFor(client, "/etc/resolv.conf", "/run/systemd/resolve/resolv.conf")
}

// upstreamsFor returns the servers in resolvConf, but for one case. A query from this host may
// be from systemd-resolved, which would wait for itself if it were asked in turn. So such a
// query goes past it, to the servers that it has listed in uplinksConf.
func upstreamsFor(client netip.Addr, resolvConf, uplinksConf string) []netip.AddrPort {
	servers := readServers(resolvConf)
	if !slices.ContainsFunc(servers, isResolvedStub) || !isHostAddress(client) {
		return servers
	}
	return slices.DeleteFunc(append(readServers(uplinksConf), servers...), isResolvedStub)
}

// isResolvedStub reports whether a server is at one of the two addresses of systemd-resolved.
func isResolvedStub(server netip.AddrPort) bool {
	address := server.Addr().String()
	return address == "127.0.0.53" || address == "127.0.0.54"
}

// readServers returns none if the file cannot be read.
func readServers(resolvConf string) (servers []netip.AddrPort) {
	config, err := dns.ClientConfigFromFile(resolvConf)
	if err != nil {
		return nil
	}
	for _, server := range config.Servers {
		if ip, err := netip.ParseAddr(server); err == nil {
			servers = append(servers, netip.AddrPortFrom(ip, 53))
		}
	}
	return servers
}

// IPv4Servers returns those of a resolv.conf, or none if it cannot be read.
func IPv4Servers(path string) []netip.Addr {
	var addresses []netip.Addr
	for _, server := range readServers(path) {
		if server.Addr().Is4() {
			addresses = append(addresses, server.Addr())
		}
	}
	return addresses
}

// SearchDomains returns those of a resolv.conf, or none if it cannot be read.
func SearchDomains(path string) []string {
	config, err := dns.ClientConfigFromFile(path)
	if err != nil {
		return nil
	}
	return config.Search
}
