package network

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"os/exec"
	"slices"
	"strconv"
	"strings"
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
	toPorts := words{&expr.Verdict{Kind: expr.VerdictJump, Chain: ports.Name}}
	t.rule(arriving, addressIs(destination, expr.CmpOpNeq, loopback), isForLocalAddress, toPorts)
	t.rule(own, isForLocalAddress, toPorts)
	for _, f := range r.forwards {
		var atAddress words
		if f.from.Addr().IsValid() {
			atAddress = addressIs(destination, expr.CmpOpEq, single(f.from.Addr()))
		}
		for _, protocol := range portProtocols {
			t.rule(ports, protocolIs(protocol), portIs(f.from.Port()), atAddress, leadTo(f.to))
		}
	}

	toRouter := linkIs(expr.MetaKeyOIFNAME, r.link)
	leaving := t.hook("leaving", nftables.ChainTypeNAT, nftables.ChainHookPostrouting, nftables.ChainPriorityNATSource)
	t.rule(leaving, addressIs(source, expr.CmpOpEq, r.subnet), masquerade)
	t.rule(leaving, toRouter, addressIs(source, expr.CmpOpEq, loopback), masquerade)

	// The router is reached only through a published port, by the host itself and by a neighbour that uses it as a gateway.
	sending := t.hook("sending", nftables.ChainTypeFilter, nftables.ChainHookPostrouting, nftables.ChainPriorityFilter)
	t.rule(sending, toRouter, isAnswered, accept)
	t.rule(sending, toRouter, trackedAs(expr.CtKeySTATUS, destinationWasTranslated), accept)
	t.rule(sending, toRouter, drop)

	passing := t.hook("passing", nftables.ChainTypeFilter, nftables.ChainHookForward, nftables.ChainPriorityFilter)
	toOthers := slices.Concat(words{&expr.Meta{Key: expr.MetaKeyOIFNAME, Register: first}}, compare(expr.CmpOpNeq, []byte(hostNamePrefix)))
	for _, link := range r.guarded {
		t.rule(passing, linkIs(expr.MetaKeyIIFNAME, link), toOthers, drop)
	}

	if address := r.listen.Addr(); address.Is4() && !address.IsUnspecified() {
		tunnel := t.hook("tunnel", nftables.ChainTypeFilter, nftables.ChainHookInput, nftables.ChainPriorityFilter)
		isToPort := slices.Concat(protocolIs(unix.IPPROTO_UDP), portIs(r.listen.Port()))
		t.rule(tunnel, isToPort, isAnswered, accept)
		t.rule(tunnel, isToPort, addressIs(destination, expr.CmpOpNeq, single(address)), drop)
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

// Docker and most firewalls have iptables drop all that the host forwards, which no other table can overrule.
// So the node's link is let through there too. A host without that program has no such rules.

// iptablesRules returns the arguments that describe each of the node's rules.
func iptablesRules(link string) [][]string {
	return [][]string{{"-i", link, "-j", "ACCEPT"}, {"-o", link, "-j", "ACCEPT"}}
}

func iptables(args ...string) (output []byte, err error) {
	ctx, cancel := context.WithTimeout(context.Background(), iptablesTimeout)
	defer cancel()
	output, err = exec.CommandContext(ctx, "iptables", append([]string{"--wait"}, args...)...).CombinedOutput()
	if err == nil || errors.Is(err, exec.ErrNotFound) {
		return output, nil
	}
	return nil, fmt.Errorf("iptables: %w: %s", err, bytes.TrimSpace(output))
}

// allowForwarding adds the rules that are missing. They come first, but for the chain in which an operator has rules for containers.
func allowForwarding(link string) error {
	listing, err := iptables("--list-rules", "FORWARD")
	if listing == nil {
		return err
	}
	rules := slices.DeleteFunc(strings.Split(string(listing), "\n"), func(line string) bool { return !strings.HasPrefix(line, "-A ") })
	place := strconv.Itoa(slices.Index(rules, "-A FORWARD -j DOCKER-USER") + 2)
	for _, rule := range iptablesRules(link) {
		if !slices.Contains(rules, "-A FORWARD "+strings.Join(rule, " ")) {
			_, insertErr := iptables(append([]string{"--insert", "FORWARD", place}, rule...)...)
			err = errors.Join(err, insertErr)
		}
	}
	return err
}

func stopAllowingForwarding(link string) {
	for _, rule := range iptablesRules(link) {
		_, _ = iptables(append([]string{"--delete", "FORWARD"}, rule...)...) // It may not be there.
	}
}
