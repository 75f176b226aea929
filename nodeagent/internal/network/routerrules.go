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
	// noOutbound has the allocs with no outbound access.
	noOutbound *nftables.Set
}

// write replaces the router's rules. tunnel names its link to the other nodes.
func (r routerRules) write(conn *nftables.Conn, tunnel string) error {
	t := routerTable{routerRules: r, table: newTable(conn, "muster"), tunnel: tunnel}
	var noOutbound []nftables.SetElement
	for _, own := range r.senders {
		if own.noOutbound {
			noOutbound = append(noOutbound, nftables.SetElement{Key: own.address.AsSlice()})
		}
	}
	t.noOutbound = t.set("no-outbound", nil, noOutbound, addressType)

	// No packet may have a source that lies behind another link than the one that it came by.
	arriving := t.hook("arriving", nftables.ChainTypeFilter, nftables.ChainHookPrerouting, nftables.ChainPriorityRaw)
	t.rule(arriving, exprs{&expr.Fib{Register: reg0, FlagSADDR: true, FlagIIF: true, ResultOIF: true}}, compare(expr.CmpOpEq, nativeBytes(0)), drop)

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
			instances = append(instances, nftables.SetElement{Key: nativeBytes(uint32(len(instances))), Val: endpointKey(to)})
		}
	}
	byNumber := t.set("instances", new(nftables.MustConcatSetType(addressType, portType)), instances, numberType)

	var offset uint32
	chainsOf := func(name string, balancers []balancer, key ...nftables.SetDatatype) exprs {
		var chains []nftables.SetElement
		for _, b := range balancers {
			verdict := &expr.Verdict{Kind: expr.VerdictAccept} // The walls refuse it.
			if len(b.to) > 0 {
				chain := t.chain(name + "-" + b.from.String())
				draw := &expr.Numgen{Register: reg0, Type: unix.NFT_NG_RANDOM, Modulus: uint32(len(b.to)), Offset: offset}
				t.rule(chain, exprs{draw}, mapped(byNumber, reg0), translate(expr.NATTypeDestNAT, b.from.Port() != 0))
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
		t.rule(balancing, protocolIs(protocol), t.isForBalancing(), loadAddress(sourceOffset, reg0), loadPort(reg1), toUpstream)
		t.rule(balancing, protocolIs(protocol), loadAddress(destinationOffset, reg0), loadPort(reg1), toPort)
		t.rule(balancing, protocolIs(protocol), addressIs(destinationOffset, expr.CmpOpEq, single(gateway)), portIs(dnsPort),
			loadAddress(sourceOffset, reg0), isIn(t.noOutbound), leadTo(netip.AddrPortFrom(gateway, innerDNSPort)))
	}
	t.rule(balancing, loadAddress(destinationOffset, reg0), toService)
}

func (t routerTable) isForBalancing() exprs {
	return addressIs(destinationOffset, expr.CmpOpEq, single(balancingAddressOf(t.subnet)))
}

// writeSources changes the sender where the answer would not come back through the router.
func (t routerTable) writeSources() {
	var loops []nftables.SetElement
	for _, own := range t.senders {
		loops = append(loops, nftables.SetElement{Key: slices.Concat(own.address.AsSlice(), own.address.AsSlice())})
	}
	leaving := t.hook("leaving", nftables.ChainTypeNAT, nftables.ChainHookPostrouting, nftables.ChainPriorityNATSource)
	// That is so for an alloc that is led to itself, and for a client of a cluster port who is led to another node.
	t.rule(leaving, loadAddress(sourceOffset, reg0), loadAddress(destinationOffset, reg1), isIn(t.set("loops", nil, loops, addressType, addressType)), masquerade)
	t.rule(leaving, linkIs(expr.MetaKeyOIFNAME, t.tunnel), addressIs(sourceOffset, expr.CmpOpNeq, t.subnet),
		exprs{&expr.Immediate{Register: reg0, Data: hostAddressOf(t.subnet).AsSlice()}}, translate(expr.NATTypeSourceNAT, false))
}

// writeWalls judges each new connection, once it has been led to an instance.
func (t routerTable) writeWalls(walls *nftables.Chain) {
	var senders, published, unknown []nftables.SetElement
	for _, own := range t.senders {
		senders = append(senders, nftables.SetElement{Key: own.address.AsSlice(), Val: nativeBytes(own.class)})
	}
	for _, to := range t.published {
		published = append(published, nftables.SetElement{Key: endpointKey(to)})
	}
	for _, pair := range t.unknown {
		unknown = append(unknown, nftables.SetElement{Key: slices.Concat(pair[0].AsSlice(), pair[1].AsSlice())})
	}
	classes := t.set("classes", &numberType, senders, addressType)
	t.refuse(walls, t.isForBalancing())

	// What comes from another node has passed that node's walls, which hold for the allocs that it can know of.
	fromTunnel := linkIs(expr.MetaKeyIIFNAME, t.tunnel)
	t.rule(walls, fromTunnel, loadAddress(sourceOffset, reg0), masked(ipNet(t.subnet).Mask), loadAddress(destinationOffset, reg1),
		isIn(t.set("unknown", nil, unknown, addressType, addressType)), drop)
	t.rule(walls, fromTunnel, loadAddress(destinationOffset, reg0), isIn(classes), accept)
	t.rule(walls, fromTunnel, drop)

	fromHost, publishedPorts := linkIs(expr.MetaKeyIIFNAME, uplinkName), t.set("published", nil, published, addressType, portType)
	for _, protocol := range portProtocols {
		t.rule(walls, fromHost, protocolIs(protocol), loadAddress(destinationOffset, reg0), loadPort(reg1), isIn(publishedPorts), accept)
	}
	wasForBalancing := slices.Concat(exprs{&expr.Ct{Key: expr.CtKeyDST, Register: reg0}}, compare(expr.CmpOpEq, balancingAddressOf(t.subnet).AsSlice()))
	t.rule(walls, fromHost, wasForBalancing, accept)
	t.rule(walls, fromHost, drop)

	// The rest is from the node's own allocs.
	isOutbound := addressIs(destinationOffset, expr.CmpOpNeq, t.all)
	t.refuse(walls, slices.Concat(isOutbound, loadAddress(sourceOffset, reg0), isIn(t.noOutbound)))
	t.rule(walls, isOutbound, accept)
	t.writeRoutes(walls, classes)
}

// writeRoutes lets the node's allocs connect to those that admit them, and reports what else they try.
func (t routerTable) writeRoutes(walls *nftables.Chain, classes *nftables.Set) {
	var whole, byPort, services []nftables.SetElement
	for _, route := range t.routes {
		if route.to.Port() == 0 {
			whole = append(whole, nftables.SetElement{Key: slices.Concat(nativeBytes(route.class), route.to.Addr().AsSlice())})
		} else {
			byPort = append(byPort, nftables.SetElement{Key: slices.Concat(nativeBytes(route.class), endpointKey(route.to))})
		}
	}
	for _, b := range t.services {
		services = append(services, nftables.SetElement{Key: b.from.Addr().AsSlice()})
	}

	t.rule(walls, loadAddress(sourceOffset, reg0), mapped(classes, reg0), exprs{&expr.Meta{Key: expr.MetaKeyMARK, SourceRegister: true, Register: reg0}})
	classAndAddress := slices.Concat(exprs{&expr.Meta{Key: expr.MetaKeyMARK, Register: reg0}}, loadAddress(destinationOffset, reg1))
	t.rule(walls, classAndAddress, isIn(t.set("reachable", nil, whole, numberType, addressType)), accept)
	reachablePorts := t.set("reachable-ports", nil, byPort, numberType, addressType, portType)
	for _, protocol := range portProtocols {
		t.rule(walls, protocolIs(protocol), classAndAddress, loadPort(reg2), isIn(reachablePorts), accept)
	}

	// A service's address is still the destination only if it has no instance.
	t.refuse(walls, slices.Concat(loadAddress(destinationOffset, reg0), isIn(t.set("services", nil, services, addressType))))
	t.rule(walls, exprs{
		&expr.Limit{Type: expr.LimitTypePkts, Rate: missesPerSecond, Burst: missesPerSecond, Unit: expr.LimitTimeSecond},
		&expr.Log{Key: 1 << unix.NFTA_LOG_GROUP, Group: missGroup},
	})
	t.rule(walls, drop)
}

// refuse answers as a host does on which nothing listens.
func (t routerTable) refuse(chain *nftables.Chain, match exprs) {
	t.rule(chain, protocolIs(unix.IPPROTO_TCP), match, exprs{&expr.Reject{Type: unix.NFT_REJECT_TCP_RST}})
	t.rule(chain, match, exprs{&expr.Reject{Type: unix.NFT_REJECT_ICMP_UNREACH, Code: icmpPortUnreachable}})
}
