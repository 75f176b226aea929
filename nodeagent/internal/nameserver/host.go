package nameserver

import (
	"net"
	"net/netip"
	"slices"
)

// isHostAddress reports whether ip is one of this host's own.
func isHostAddress(ip netip.Addr) bool {
	if ip.IsLoopback() {
		return true
	}
	return slices.ContainsFunc(hostPrefixes(), func(p netip.Prefix) bool { return p.Addr() == ip })
}

// isNearby reports whether ip is not routed on the internet, or is in a network that this host is on.
func isNearby(ip netip.Addr) bool {
	if ip.IsLoopback() || ip.IsPrivate() || ip.IsLinkLocalUnicast() {
		return true
	}
	return slices.ContainsFunc(hostPrefixes(), func(p netip.Prefix) bool { return p.Contains(ip) })
}

// hostPrefixes returns the host's addresses, each with the length of its network's prefix.
func hostPrefixes() []netip.Prefix {
	addresses, _ := net.InterfaceAddrs()
	var prefixes []netip.Prefix
	for _, address := range addresses {
		if prefix, err := netip.ParsePrefix(address.String()); err == nil {
			prefixes = append(prefixes, prefix)
		}
	}
	return prefixes
}
