package network

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"os/exec"
	"slices"
	"time"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"
)

// This file has the node's rules on the host: for outbound access, and for published ports.

const (
	// destinationWasTranslated is IPS_DST_NAT, a bit of a connection's status.
	destinationWasTranslated = 1 << 5
	iptablesTimeout          = 10 * time.Second
)

var loopback = netip.MustParsePrefix("127.0.0.0/8")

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
	isForHost := slices.Concat(words{&expr.Fib{Register: first, FlagDADDR: true, ResultADDRTYPE: true}}, compare(expr.CmpOpEq, number(unix.RTN_LOCAL)))
	toPorts := words{&expr.Verdict{Kind: expr.VerdictJump, Chain: ports.Name}}
	t.rule(arriving, addressIs(destination, expr.CmpOpNeq, loopback), isForHost, toPorts)
	t.rule(own, isForHost, toPorts)
	for _, f := range r.forwards {
		var atAddress words
		if f.from.Addr().IsValid() {
			atAddress = addressIs(destination, expr.CmpOpEq, single(f.from.Addr()))
		}
		for _, protocol := range portProtocols {
			t.rule(ports, protocolIs(protocol), portIs(f.from.Port()), atAddress, words{
				&expr.Immediate{Register: first, Data: f.to.Addr().AsSlice()},
				&expr.Immediate{Register: second, Data: portBytes(f.to.Port())},
				&expr.NAT{Type: expr.NATTypeDestNAT, Family: unix.NFPROTO_IPV4, RegAddrMin: first, RegProtoMin: second, Specified: true},
			})
		}
	}

	toRouter := linkIs(expr.MetaKeyOIFNAME, r.link)
	leaving := t.hook("leaving", nftables.ChainTypeNAT, nftables.ChainHookPostrouting, nftables.ChainPriorityNATSource)
	t.rule(leaving, addressIs(source, expr.CmpOpEq, r.subnet), masquerade)
	t.rule(leaving, toRouter, addressIs(source, expr.CmpOpEq, loopback), masquerade)

	// A neighbour that uses the host as its gateway gets no further than any other client.
	passing := t.hook("passing", nftables.ChainTypeFilter, nftables.ChainHookForward, nftables.ChainPriorityFilter)
	t.rule(passing, toRouter, isAnswered, accept)
	t.rule(passing, toRouter, trackedAs(expr.CtKeySTATUS, destinationWasTranslated), accept)
	t.rule(passing, toRouter, drop)
	toOthers := slices.Concat(words{&expr.Meta{Key: expr.MetaKeyOIFNAME, Register: first}}, compare(expr.CmpOpNeq, []byte(hostNamePrefix)))
	for _, link := range r.guarded {
		t.rule(passing, linkIs(expr.MetaKeyIIFNAME, link), toOthers, drop)
	}

	if address := r.listen.Addr(); address.Is4() && !address.IsUnspecified() {
		tunnel := t.hook("tunnel", nftables.ChainTypeFilter, nftables.ChainHookInput, nftables.ChainPriorityFilter)
		t.rule(tunnel, protocolIs(unix.IPPROTO_UDP), portIs(r.listen.Port()), addressIs(destination, expr.CmpOpNeq, single(address)), drop)
	}
	return t.commit()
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

// Docker and most firewalls have iptables drop all that the host forwards, which no other table can overrule.
// So the node's link is let through there too. A host without that program has no such rules.

// iptablesRules returns the arguments that describe each of the node's rules.
func iptablesRules(link string) [][]string {
	return [][]string{{"FORWARD", "-i", link, "-j", "ACCEPT"}, {"FORWARD", "-o", link, "-j", "ACCEPT"}}
}

func iptables(verb string, rule []string) error {
	ctx, cancel := context.WithTimeout(context.Background(), iptablesTimeout)
	defer cancel()
	output, err := exec.CommandContext(ctx, "iptables", append([]string{"--wait", verb}, rule...)...).CombinedOutput()
	if err == nil || errors.Is(err, exec.ErrNotFound) {
		return nil
	}
	return fmt.Errorf("iptables: %w: %s", err, bytes.TrimSpace(output))
}

func allowForwarding(link string) error {
	var errs []error
	for _, rule := range iptablesRules(link) {
		if iptables("--check", rule) != nil {
			errs = append(errs, iptables("--insert", rule))
		}
	}
	return errors.Join(errs...)
}

func stopAllowingForwarding(link string) {
	for _, rule := range iptablesRules(link) {
		_ = iptables("--delete", rule) // It may not be there.
	}
}
