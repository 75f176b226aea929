package network

import (
	"net/netip"
	"slices"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"
)

const (
	// missGroup is the netlink log group that is told of the packets which no rule knows.
	missGroup = 1
	// missesPerSecond bounds those of all the node's allocs together.
	missesPerSecond = 1000

	icmpPortUnreachable = 3
	// tcpOverhead is the size of the IP and TCP headers, with no options.
	tcpOverhead = 40
)

// routerTable is the router's rules as they are being written.
type routerTable struct {
	routerRules
	*table
	tunnel string
	// enclosed has the allocs with no outbound access.
	enclosed *nftables.Set
}

// write replaces the router's rules. tunnel names its link to the other nodes.
func (r routerRules) write(conn *nftables.Conn, tunnel string) error {
	t := routerTable{routerRules: r, table: newTable(conn, "muster"), tunnel: tunnel}
	var enclosed []nftables.SetElement
	for _, own := range r.tenants {
		if own.noOutbound {
			enclosed = append(enclosed, nftables.SetElement{Key: own.address.AsSlice()})
		}
	}
	t.enclosed = t.set("enclosed", nil, enclosed, addressType)

	// No packet may have a source that lies behind another link than the one that it came by.
	arriving := t.hook("arriving", nftables.ChainTypeFilter, nftables.ChainHookPrerouting, nftables.ChainPriorityRaw)
	t.rule(arriving, words{&expr.Fib{Register: first, FlagSADDR: true, FlagIIF: true, ResultOIF: true}}, compare(expr.CmpOpEq, number(0)), drop)

	t.writeBalancing()
	t.writeSources()
	walls := t.hook("walls", nftables.ChainTypeFilter, nftables.ChainHookForward, nftables.ChainPriorityFilter)
	for _, direction := range []expr.MetaKey{expr.MetaKeyIIFNAME, expr.MetaKeyOIFNAME} {
		t.rule(walls, linkIs(direction, tunnel), limitSegmentSize(uint16(r.tunnelMTU-tcpOverhead)))
	}
	t.rule(walls, isAnswered, accept)
	t.writeWalls(walls)
	return t.commit()
}

// writeBalancing leads each new connection to an instance.
func (t routerTable) writeBalancing() {
	// The instances of all balancers are numbered through, and each draws a number from its own stretch.
	var instances []nftables.SetElement
	for _, b := range slices.Concat(t.upstreams, t.ports, t.services) {
		for _, to := range b.to {
			instances = append(instances, nftables.SetElement{Key: number(uint32(len(instances))), Val: endpointKey(to)})
		}
	}
	byNumber := t.set("instances", new(nftables.MustConcatSetType(addressType, portType)), instances, numberType)

	var offset uint32
	chainsOf := func(name string, balancers []balancer, key ...nftables.SetDatatype) words {
		var chains []nftables.SetElement
		for _, b := range balancers {
			verdict := &expr.Verdict{Kind: expr.VerdictAccept} // The walls refuse it.
			if len(b.to) > 0 {
				chain := t.chain(name + "-" + b.from.String())
				draw := &expr.Numgen{Register: first, Type: unix.NFT_NG_RANDOM, Modulus: uint32(len(b.to)), Offset: offset}
				t.rule(chain, words{draw}, mapped(byNumber, first), translate(expr.NATTypeDestNAT, b.from.Port() != 0))
				verdict = &expr.Verdict{Kind: expr.VerdictGoto, Chain: chain.Name}
				offset += uint32(len(b.to))
			}
			chains = append(chains, nftables.SetElement{Key: endpointKey(b.from)[:4*len(key)], VerdictData: verdict})
		}
		return mapped(t.set(name, &nftables.TypeVerdict, chains, key...), unix.NFT_REG_VERDICT)
	}
	toUpstream := chainsOf("upstream", t.upstreams, addressType, portType)
	toPort := chainsOf("port", t.ports, addressType, portType)
	toService := chainsOf("service", t.services, addressType)

	balancing := t.hook("balancing", nftables.ChainTypeNAT, nftables.ChainHookPrerouting, nftables.ChainPriorityNATDest)
	gateway := gatewayOf(t.subnet)
	for _, protocol := range portProtocols {
		t.rule(balancing, protocolIs(protocol), t.isForBalancing(), loadAddress(source, first), loadPort(second), toUpstream)
		t.rule(balancing, protocolIs(protocol), loadAddress(destination, first), loadPort(second), toPort)
		t.rule(balancing, protocolIs(protocol), addressIs(destination, expr.CmpOpEq, single(gateway)), portIs(dnsPort),
			loadAddress(source, first), isIn(t.enclosed), leadTo(netip.AddrPortFrom(gateway, enclosedDNSPort)))
	}
	t.rule(balancing, loadAddress(destination, first), toService)
}

func (t routerTable) isForBalancing() words {
	return addressIs(destination, expr.CmpOpEq, single(balancingAddressOf(t.subnet)))
}

// writeSources changes the sender where the answer would not come back through the router.
func (t routerTable) writeSources() {
	var loops []nftables.SetElement
	for _, own := range t.tenants {
		loops = append(loops, nftables.SetElement{Key: slices.Concat(own.address.AsSlice(), own.address.AsSlice())})
	}
	leaving := t.hook("leaving", nftables.ChainTypeNAT, nftables.ChainHookPostrouting, nftables.ChainPriorityNATSource)
	// That is so for an alloc that is led to itself, and for a client of a cluster port who is led to another node.
	t.rule(leaving, loadAddress(source, first), loadAddress(destination, second), isIn(t.set("loops", nil, loops, addressType, addressType)), masquerade)
	t.rule(leaving, linkIs(expr.MetaKeyOIFNAME, t.tunnel), addressIs(source, expr.CmpOpNeq, t.subnet),
		words{&expr.Immediate{Register: first, Data: hostAddressOf(t.subnet).AsSlice()}}, translate(expr.NATTypeSourceNAT, false))
}

// writeWalls judges each new connection, once it has been led to an instance.
func (t routerTable) writeWalls(walls *nftables.Chain) {
	var tenants, published, unknown []nftables.SetElement
	for _, own := range t.tenants {
		tenants = append(tenants, nftables.SetElement{Key: own.address.AsSlice(), Val: number(own.number)})
	}
	for _, to := range t.published {
		published = append(published, nftables.SetElement{Key: endpointKey(to)})
	}
	for _, pair := range t.unknown {
		unknown = append(unknown, nftables.SetElement{Key: slices.Concat(pair[0].AsSlice(), pair[1].AsSlice())})
	}
	tenantMap := t.set("tenants", &numberType, tenants, addressType)
	t.refuse(walls, t.isForBalancing())

	// What comes from another node has passed that node's walls, which hold for the allocs that it can know of.
	fromTunnel := linkIs(expr.MetaKeyIIFNAME, t.tunnel)
	t.rule(walls, fromTunnel, loadAddress(source, first), masked(ipNet(t.subnet).Mask), loadAddress(destination, second),
		isIn(t.set("unknown", nil, unknown, addressType, addressType)), drop)
	t.rule(walls, fromTunnel, loadAddress(destination, first), isIn(tenantMap), accept)
	t.rule(walls, fromTunnel, drop)

	fromHost, publishedPorts := linkIs(expr.MetaKeyIIFNAME, uplinkName), t.set("published", nil, published, addressType, portType)
	for _, protocol := range portProtocols {
		t.rule(walls, fromHost, protocolIs(protocol), loadAddress(destination, first), loadPort(second), isIn(publishedPorts), accept)
	}
	wasForBalancing := slices.Concat(words{&expr.Ct{Key: expr.CtKeyDST, Register: first}}, compare(expr.CmpOpEq, balancingAddressOf(t.subnet).AsSlice()))
	t.rule(walls, fromHost, wasForBalancing, accept)
	t.rule(walls, fromHost, drop)

	// The rest is from the node's own allocs.
	isOutbound := addressIs(destination, expr.CmpOpNeq, t.all)
	t.refuse(walls, slices.Concat(isOutbound, loadAddress(source, first), isIn(t.enclosed)))
	t.rule(walls, isOutbound, accept)
	t.writeRoutes(walls, tenantMap)
}

// writeRoutes lets the node's allocs connect to those that admit them, and reports what else they try.
func (t routerTable) writeRoutes(walls *nftables.Chain, tenantMap *nftables.Set) {
	var whole, byPort, services []nftables.SetElement
	for _, route := range t.routes {
		if route.to.Port() == 0 {
			whole = append(whole, nftables.SetElement{Key: slices.Concat(number(route.tenant), route.to.Addr().AsSlice())})
		} else {
			byPort = append(byPort, nftables.SetElement{Key: slices.Concat(number(route.tenant), endpointKey(route.to))})
		}
	}
	for _, b := range t.services {
		services = append(services, nftables.SetElement{Key: b.from.Addr().AsSlice()})
	}

	t.rule(walls, loadAddress(source, first), mapped(tenantMap, first), words{&expr.Meta{Key: expr.MetaKeyMARK, SourceRegister: true, Register: first}})
	tenantAndAddress := slices.Concat(words{&expr.Meta{Key: expr.MetaKeyMARK, Register: first}}, loadAddress(destination, second))
	t.rule(walls, tenantAndAddress, isIn(t.set("reachable", nil, whole, numberType, addressType)), accept)
	reachablePorts := t.set("reachable-ports", nil, byPort, numberType, addressType, portType)
	for _, protocol := range portProtocols {
		t.rule(walls, protocolIs(protocol), tenantAndAddress, loadPort(third), isIn(reachablePorts), accept)
	}

	// A service's address is still the destination only if it has no instance.
	t.refuse(walls, slices.Concat(loadAddress(destination, first), isIn(t.set("services", nil, services, addressType))))
	t.rule(walls, words{
		&expr.Limit{Type: expr.LimitTypePkts, Rate: missesPerSecond, Burst: missesPerSecond, Unit: expr.LimitTimeSecond},
		&expr.Log{Key: 1 << unix.NFTA_LOG_GROUP, Group: missGroup},
	})
	t.rule(walls, drop)
}

// refuse answers as a host does on which nothing listens.
func (t routerTable) refuse(chain *nftables.Chain, match words) {
	t.rule(chain, protocolIs(unix.IPPROTO_TCP), match, words{&expr.Reject{Type: unix.NFT_REJECT_TCP_RST}})
	t.rule(chain, match, words{&expr.Reject{Type: unix.NFT_REJECT_ICMP_UNREACH, Code: icmpPortUnreachable}})
}
