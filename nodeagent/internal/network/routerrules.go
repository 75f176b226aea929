package network

import (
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
)

// write replaces the router's rules. tunnel names its link to the other nodes.
func (r routerRules) write(conn *nftables.Conn, tunnel string) error {
	t := newTable(conn, "muster")

	// No packet may have a source that lies behind another link than the one that it came by.
	arriving := t.hook("arriving", nftables.ChainTypeFilter, nftables.ChainHookPrerouting, nftables.ChainPriorityRaw)
	t.rule(arriving, words{&expr.Fib{Register: first, FlagSADDR: true, FlagIIF: true, ResultOIF: true}}, compare(expr.CmpOpEq, number(0)), drop)

	services := r.writeServices(t)
	r.writeWalls(t, tunnel, services)
	return t.commit()
}

// writeServices returns a map that has each service's address as a key.
func (r routerRules) writeServices(t *table) *nftables.Set {
	// The instances of all services are numbered through, and each service draws a number from its own stretch.
	var instances, chains, loops []nftables.SetElement
	for _, b := range r.services {
		for _, instance := range b.instances {
			instances = append(instances, nftables.SetElement{Key: number(uint32(len(instances))), Val: instance.AsSlice()})
		}
	}
	byNumber := t.set("instances", &nftables.TypeIPAddr, instances, nftables.TypeMark)

	var offset uint32
	var addresses []nftables.SetElement
	for _, b := range r.services {
		addresses = append(addresses, nftables.SetElement{Key: b.address.AsSlice()})
		if len(b.instances) == 0 {
			continue
		}
		chain := t.chain("service-" + b.address.String())
		draw := &expr.Numgen{Register: first, Type: unix.NFT_NG_RANDOM, Modulus: uint32(len(b.instances)), Offset: offset}
		t.rule(chain, words{draw}, mapped(byNumber, first), words{&expr.NAT{Type: expr.NATTypeDestNAT, Family: unix.NFPROTO_IPV4, RegAddrMin: first}})
		chains = append(chains, nftables.SetElement{Key: b.address.AsSlice(), VerdictData: &expr.Verdict{Kind: expr.VerdictGoto, Chain: chain.Name}})
		offset += uint32(len(b.instances))
	}
	balancing := t.hook("balancing", nftables.ChainTypeNAT, nftables.ChainHookPrerouting, nftables.ChainPriorityNATDest)
	t.rule(balancing, loadAddress(destination, first), mapped(t.set("balanced", &nftables.TypeVerdict, chains, nftables.TypeIPAddr), unix.NFT_REG_VERDICT))

	// An alloc that is led to itself must see another sender, or it would answer past the router.
	for _, own := range r.tenants {
		loops = append(loops, nftables.SetElement{Key: slices.Concat(own.address.AsSlice(), own.address.AsSlice())})
	}
	looping := t.hook("looping", nftables.ChainTypeNAT, nftables.ChainHookPostrouting, nftables.ChainPriorityNATSource)
	t.rule(looping, loadAddress(source, first), loadAddress(destination, second),
		isIn(t.set("loops", nil, loops, nftables.TypeIPAddr, nftables.TypeIPAddr)), masquerade)

	return t.set("services", nil, addresses, nftables.TypeIPAddr)
}

// writeWalls judges each new connection, once it has been led to an instance.
func (r routerRules) writeWalls(t *table, tunnel string, services *nftables.Set) {
	var tenants, whole, byPort, published []nftables.SetElement
	for _, own := range r.tenants {
		tenants = append(tenants, nftables.SetElement{Key: own.address.AsSlice(), Val: number(own.number)})
	}
	for _, route := range r.routes {
		key := slices.Concat(number(route.tenant), route.to.Addr().AsSlice())
		if route.to.Port() == 0 {
			whole = append(whole, nftables.SetElement{Key: key})
		} else {
			byPort = append(byPort, nftables.SetElement{Key: slices.Concat(key, portPart(route.to.Port()))})
		}
	}
	for _, to := range r.published {
		published = append(published, nftables.SetElement{Key: slices.Concat(to.Addr().AsSlice(), portPart(to.Port()))})
	}
	address, port, mark := nftables.TypeIPAddr, nftables.TypeInetService, nftables.TypeMark
	tenantMap := t.set("tenants", &mark, tenants, address)
	reachable := t.set("reachable", nil, whole, mark, address)
	reachablePorts := t.set("reachable-ports", nil, byPort, mark, address, port)
	publishedPorts := t.set("published", nil, published, address, port)

	walls := t.hook("walls", nftables.ChainTypeFilter, nftables.ChainHookForward, nftables.ChainPriorityFilter)
	t.rule(walls, isAnswered, accept)

	// What comes from another node has passed that node's walls.
	fromTunnel, fromHost := linkIs(expr.MetaKeyIIFNAME, tunnel), linkIs(expr.MetaKeyIIFNAME, uplinkName)
	t.rule(walls, fromTunnel, loadAddress(destination, first), isIn(tenantMap), accept)
	t.rule(walls, fromTunnel, drop)
	for _, protocol := range portProtocols {
		t.rule(walls, fromHost, protocolIs(protocol), loadAddress(destination, first), loadPort(second), isIn(publishedPorts), accept)
	}
	t.rule(walls, fromHost, drop)

	// The rest is from the node's own allocs.
	t.rule(walls, addressIs(destination, expr.CmpOpNeq, r.all), accept)
	t.rule(walls, loadAddress(source, first), mapped(tenantMap, first), words{&expr.Meta{Key: expr.MetaKeyMARK, SourceRegister: true, Register: first}})
	tenantAndAddress := slices.Concat(words{&expr.Meta{Key: expr.MetaKeyMARK, Register: first}}, loadAddress(destination, second))
	t.rule(walls, tenantAndAddress, isIn(reachable), accept)
	for _, protocol := range portProtocols {
		t.rule(walls, protocolIs(protocol), tenantAndAddress, loadPort(third), isIn(reachablePorts), accept)
	}

	hasNoInstance := slices.Concat(loadAddress(destination, first), isIn(services))
	t.rule(walls, protocolIs(unix.IPPROTO_TCP), hasNoInstance, words{&expr.Reject{Type: unix.NFT_REJECT_TCP_RST}})
	t.rule(walls, hasNoInstance, words{&expr.Reject{Type: unix.NFT_REJECT_ICMP_UNREACH, Code: icmpPortUnreachable}})
	t.rule(walls, words{
		&expr.Limit{Type: expr.LimitTypePkts, Rate: missesPerSecond, Burst: missesPerSecond, Unit: expr.LimitTimeSecond},
		&expr.Log{Key: 1 << unix.NFTA_LOG_GROUP, Group: missGroup},
	})
	t.rule(walls, drop)
}
