package network

import (
	"cmp"
	"net/netip"
	"slices"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"
)

// This file has the node's rules on the host: for outbound access, and for published ports.

// destinationWasTranslated is IPS_DST_NAT, a bit of a connection's status.
const destinationWasTranslated = 1 << 5

var loopback = netip.MustParsePrefix("127.0.0.0/8")

// isToNamedNetwork matches the bridge of such a network of Docker's. Its name is "br-" and 12 digits, as long as a name can be.
var isToNamedNetwork = slices.Concat(
	exprs{&expr.Meta{Key: expr.MetaKeyOIFNAME, Register: reg0}},
	compare(expr.CmpOpEq, []byte("br-")),
	exprs{&expr.Bitwise{SourceRegister: reg0 + 3, DestRegister: reg0, Len: 4, Mask: []byte{0, 0, 0xff, 0}, Xor: make([]byte, 4)}},
	compare(expr.CmpOpNeq, nativeBytes(0)),
)

// hostRules is what the node's table on the host says.
type hostRules struct {
	link   string
	subnet netip.Prefix
	// listen is where the node listens. WireGuard listens on every address, so its port is closed on the others.
	listen   netip.AddrPort
	forwards []forward
	// guarded are the links that are to forward only to routers of Muster's.
	guarded []string
}

func (r hostRules) write(conn *nftables.Conn) error {
	t := newTable(conn, r.link)
	arriving := t.hook("arriving", nftables.ChainTypeNAT, nftables.ChainHookPrerouting, nftables.ChainPriorityNATDest)
	own := t.hook("own", nftables.ChainTypeNAT, nftables.ChainHookOutput, nftables.ChainPriorityNATDest)
	ports := t.chain("ports")
	toPorts := exprs{&expr.Verdict{Kind: expr.VerdictJump, Chain: ports.Name}}
	t.rule(arriving, addressIs(destinationOffset, expr.CmpOpNeq, loopback), isForLocalAddress, toPorts)
	t.rule(own, isForLocalAddress, toPorts)
	for _, f := range r.forwards {
		var atAddress exprs
		if f.from.Addr().IsValid() {
			atAddress = addressIs(destinationOffset, expr.CmpOpEq, single(f.from.Addr()))
		}
		for _, protocol := range portProtocols {
			t.rule(ports, protocolIs(protocol), portIs(f.from.Port()), atAddress, leadTo(f.to))
		}
	}

	toRouter := linkIs(expr.MetaKeyOIFNAME, r.link)
	leaving := t.hook("leaving", nftables.ChainTypeNAT, nftables.ChainHookPostrouting, nftables.ChainPriorityNATSource)
	t.rule(leaving, addressIs(sourceOffset, expr.CmpOpEq, r.subnet), masquerade)
	t.rule(leaving, toRouter, addressIs(sourceOffset, expr.CmpOpEq, loopback), masquerade)

	// The router is reached only through a published port, by the host itself and by a neighbour that uses it as a gateway.
	sending := t.hook("sending", nftables.ChainTypeFilter, nftables.ChainHookPostrouting, nftables.ChainPriorityFilter)
	t.rule(sending, toRouter, isAnswered, accept)
	t.rule(sending, toRouter, trackedAs(expr.CtKeySTATUS, destinationWasTranslated), accept)
	t.rule(sending, toRouter, drop)

	passing := t.hook("passing", nftables.ChainTypeFilter, nftables.ChainHookForward, nftables.ChainPriorityFilter)
	// Docker keeps containers out of its named networks, but for their published ports.
	fromRouterToNamed := slices.Concat(linkIs(expr.MetaKeyIIFNAME, r.link), isToNamedNetwork)
	t.rule(passing, fromRouterToNamed, isAnswered, accept)
	t.rule(passing, fromRouterToNamed, trackedAs(expr.CtKeySTATUS, destinationWasTranslated), accept)
	t.rule(passing, fromRouterToNamed, drop)
	toOthers := slices.Concat(exprs{&expr.Meta{Key: expr.MetaKeyOIFNAME, Register: reg0}}, compare(expr.CmpOpNeq, []byte(hostNamePrefix)))
	for _, link := range r.guarded {
		t.rule(passing, linkIs(expr.MetaKeyIIFNAME, link), toOthers, drop)
	}

	if address := r.listen.Addr(); address.Is4() && !address.IsUnspecified() {
		tunnel := t.hook("tunnel", nftables.ChainTypeFilter, nftables.ChainHookInput, nftables.ChainPriorityFilter)
		isToPort := slices.Concat(protocolIs(unix.IPPROTO_UDP), portIs(r.listen.Port()))
		t.rule(tunnel, isToPort, isAnswered, accept)
		t.rule(tunnel, isToPort, addressIs(destinationOffset, expr.CmpOpNeq, single(address)), drop)
	}
	return t.commit()
}

// changedSince returns the host's ports that lead elsewhere than under earlier rules, which may be nil.
func (r hostRules) changedSince(old *hostRules) []netip.AddrPort {
	sides := map[forward]int{}
	for _, f := range slices.Concat(r.forwards, cmp.Or(old, &hostRules{}).forwards) {
		sides[f]++
	}
	var changed []netip.AddrPort
	for f, count := range sides {
		if count == 1 {
			changed = append(changed, f.from)
		}
	}
	return changed
}

func hasTable(conn *nftables.Conn, name string) bool {
	_, err := conn.ListTableOfFamily(name, nftables.TableFamilyIPv4)
	return err == nil
}

func deleteTable(name string) error {
	conn, err := nftables.New()
	if err != nil {
		return err
	}
	conn.DelTable(conn.AddTable(&nftables.Table{Family: nftables.TableFamilyIPv4, Name: name}))
	return conn.Flush()
}
