package network

import (
	"maps"
	"net/netip"
	"slices"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
)

// allocRules are in an alloc's own namespace. Most stand in for a Consul Connect sidecar.
type allocRules struct {
	Alloc
	all, subnet netip.Prefix
}

// write puts the rules, if there are any, into the calling thread's namespace.
func (r allocRules) write() error {
	if len(r.Upstreams)+len(r.LoopbackPorts)+len(r.HostNameservers) == 0 {
		return nil
	}
	if err := setSysctl("ipv4/conf/"+allocLinkName+"/route_localnet", "1"); err != nil {
		return err
	}
	return withRules(func(conn *nftables.Conn) error {
		t := newTable(conn, "muster")
		r.writeUpstreams(t)
		r.writeLoopbackPorts(t)
		return t.commit()
	})
}

// writeUpstreams leads each upstream's port to the router, which knows its instances. So it does the host's name servers.
func (r allocRules) writeUpstreams(t *table) {
	own := t.hook("own", nftables.ChainTypeNAT, nftables.ChainHookOutput, nftables.ChainPriorityNATDest)
	for i, u := range r.Upstreams {
		atAddress := isForLocalAddress
		if address := addressOf(u.LocalBindAddress); !address.IsUnspecified() {
			atAddress = addressIs(destinationOffset, expr.CmpOpEq, single(address))
		}
		for _, protocol := range portProtocols {
			t.rule(own, protocolIs(protocol), portIs(uint16(u.LocalBindPort)), atAddress,
				leadTo(netip.AddrPortFrom(balancingAddressOf(r.subnet), upstreamPort(i))))
		}
	}
	for _, server := range r.HostNameservers {
		for _, protocol := range portProtocols {
			t.rule(own, protocolIs(protocol), portIs(dnsPort), addressIs(destinationOffset, expr.CmpOpEq, single(server)),
				leadTo(netip.AddrPortFrom(gatewayOf(r.subnet), dnsPort)))
		}
	}
	leaving := t.hook("leaving", nftables.ChainTypeNAT, nftables.ChainHookPostrouting, nftables.ChainPriorityNATSource)
	t.rule(leaving, linkIs(expr.MetaKeyOIFNAME, allocLinkName), addressIs(sourceOffset, expr.CmpOpEq, loopback), masquerade)
}

// writeLoopbackPorts leads other allocs and checks to the loopback. A server that
// keeps to that is not opened to the clients of a published port, who come from a host.
func (r allocRules) writeLoopbackPorts(t *table) {
	arriving := t.hook("arriving", nftables.ChainTypeNAT, nftables.ChainHookPrerouting, nftables.ChainPriorityNATDest)
	t.rule(arriving, addressIs(sourceOffset, expr.CmpOpNeq, r.all), accept)
	t.rule(arriving, loadAddress(sourceOffset, reg0), masked([]byte{0, 0, 0, 0xff}), compare(expr.CmpOpEq, []byte{0, 0, 0, hostOffset}), accept)
	for _, port := range slices.Sorted(maps.Keys(r.LoopbackPorts)) {
		for _, protocol := range portProtocols {
			t.rule(arriving, protocolIs(protocol), portIs(uint16(port)), leadTo(endpoint("127.0.0.1", r.LoopbackPorts[port])))
		}
	}
}
