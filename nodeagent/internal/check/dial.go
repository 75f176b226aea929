package check

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"syscall"

	"muster/nodeagent/internal/hostport"
)

// This file makes a check's connections, and sees to it that they reach the alloc and nothing else.

// Container is where a published port leads.
type Container struct {
	Address netip.AddrPort
	// Pid is a process in the container's network namespace.
	Pid int
}

// dial connects to the target.
func (t Target) dial(ctx context.Context) (net.Conn, error) {
	if t.Dial != nil {
		conn, err := t.Dial(ctx, t.Address)
		if errors.Is(err, syscall.ECONNREFUSED) {
			return nil, fmt.Errorf("nothing listens at %s, the alloc's own address", t.Address)
		}
		return conn, err
	}
	address, err := t.reachableAddress(ctx)
	if err != nil {
		return nil, err
	}

	// Some servers close their listener when they have accepted a connection, so it is looked at before.
	dialer := net.Dialer{ControlContext: func(ctx context.Context, _, resolved string, _ syscall.RawConn) error {
		return t.verifyListener(ctx, resolved)
	}}
	conn, err := dialer.DialContext(ctx, "tcp", address)
	if err != nil {
		return nil, err
	}
	if err := t.verifyListener(ctx, conn.RemoteAddr().String()); err != nil {
		conn.Close()
		return nil, err
	}
	return conn, nil
}

// reachableAddress returns the target's address. If that is the node's and is on none of
// its interfaces, as behind a NAT, it returns the port at an address that is.
func (t Target) reachableAddress(ctx context.Context) (string, error) {
	if !t.OnNode {
		return t.Address, nil
	}
	host, port, err := net.SplitHostPort(t.Address)
	if err != nil {
		return "", err
	}
	listensOnOne := t.ListenIP.IsValid() && !t.ListenIP.IsUnspecified()
	whereItListens := net.JoinHostPort(t.ListenIP.String(), port)

	// A node that goes by a name publishes ports where it listens, whatever that name means to itself.
	_, notAnIP := netip.ParseAddr(host)
	if notAnIP != nil && t.Container != nil && listensOnOne {
		return whereItListens, nil
	}

	ips, err := net.DefaultResolver.LookupNetIP(ctx, "ip", host)
	switch {
	case slices.ContainsFunc(ips, hostport.IsLocal):
		return t.Address, nil
	case listensOnOne:
		return whereItListens, nil
	case err != nil:
		return "", err
	default:
		return net.JoinHostPort(hostport.Nearest(ips[0]).String(), port), nil
	}
}

// verifyListener has the target judge the socket that listens at IP:PORT, if this host has one.
func (t Target) verifyListener(ctx context.Context, address string) error {
	if t.Verify == nil {
		return nil
	}
	at, err := netip.ParseAddrPort(address)
	if err != nil || !hostport.IsLocal(at.Addr()) {
		return nil
	}
	if listener, found := hostport.Listener(at); found {
		return t.Verify(ctx, listener)
	}
	return nil
}

// probeTCP passes if the target accepts a connection. The engine's proxy for a published
// port accepts every one, so where that answers the container itself must accept one too.
func probeTCP(ctx context.Context, t Target) error {
	// On loopback the proxy always answers. The container goes first, since the proxy's
	// own connection would keep a server busy that takes one at a time.
	at, _ := netip.ParseAddrPort(t.Address)
	unconfirmed := t.Container
	if unconfirmed != nil && at.Addr().IsLoopback() {
		if err := unconfirmed.accepts(ctx, t); err != nil {
			return err
		}
		unconfirmed = nil
	}

	conn, err := t.dial(ctx)
	if err != nil {
		return err
	}
	defer conn.Close()
	if unconfirmed != nil && hostport.AcceptedHere(conn.LocalAddr().(*net.TCPAddr).AddrPort(), conn.RemoteAddr().(*net.TCPAddr).AddrPort()) {
		return unconfirmed.accepts(ctx, t)
	}
	return nil
}

// accepts returns an error unless something listens at the container's address. It takes half of the check's timeout at most.
func (c *Container) accepts(ctx context.Context, t Target) error {
	dialer := net.Dialer{Timeout: t.Spec.Timeout.AsDuration() / 2}
	conn, err := dialer.DialContext(ctx, "tcp", c.Address.String())
	if err == nil {
		conn.Close()
		return nil
	}
	// The host has no way into some networks, such as those of a rootless engine.
	if !errors.Is(err, syscall.ECONNREFUSED) && hostport.ListensInside(c.Pid, c.Address.Port()) {
		return nil
	}
	return fmt.Errorf("nothing listens at %s, the container's own address", c.Address)
}
