package network

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"strings"

	"google.golang.org/grpc/status"

	"muster/pb"
)

// This file is what an alloc's runner asks of the network.

// Alloc describes an alloc that is to be on the network.
type Alloc struct {
	ID, Namespace string
	Openings      []*pb.Opening
	Ports         []*pb.PublishedPort
}

// Attach gives an alloc its namespace and its address, and publishes its ports. It may be repeated.
// On a node with no other, it waits for a leader, which hands out the subnet.
func (m *Manager) Attach(ctx context.Context, alloc Alloc) error {
	select {
	case <-m.isResumed:
	case <-ctx.Done():
		return ctx.Err()
	}
	if err := m.checkSubnet(ctx); err != nil {
		return err
	}
	if err := os.MkdirAll(string(m.layout), 0o700); err != nil {
		return err
	}

	// The address is on disk before it is used, so that no later agent gives it to another.
	address, err := m.reserve(alloc)
	if err == nil {
		err = m.saveUnless(func(saved, _ *pb.NetworkState) bool { return saved.Attachments[alloc.ID] != nil })
	}
	if err == nil {
		err = m.link(alloc.ID, address)
	}
	if err != nil {
		return err
	}
	m.allowOnce.Do(func() {
		if err := allowForwarding(m.layout.hostName()); err != nil {
			m.config.Log.Warn("the host's firewall may keep tasks from the world outside", "error", err)
		}
	})
	return m.guardLinks()
}

// checkSubnet sees that the node has a subnet that it can use.
func (m *Manager) checkSubnet(ctx context.Context) error {
	m.mu.Lock()
	err, isFirst := m.unusable, len(m.state.Attachments) == 0
	m.mu.Unlock()
	if err != nil || !isFirst {
		return err
	}
	if err := m.confirmSubnet(ctx); err != nil {
		return errors.New(status.Convert(err).Message())
	}

	// The host is given a route to the subnet, which would take those addresses from every program on it.
	m.mu.Lock()
	subnet := prefixOf(m.state.Subnet.Prefix)
	m.mu.Unlock()
	clashes := clashingRoutes(subnet)
	if subnet.Contains(m.config.Advertised) {
		clashes = append(clashes, "the node's own address")
	}
	if len(clashes) > 0 {
		return fmt.Errorf("the node's subnet of the private network, %s, clashes with %s; "+
			"choose another with `muster cluster set network_range=`", subnet, strings.Join(clashes, ", "))
	}
	return nil
}

// link makes an alloc's namespace, and before it the router if this is the first.
func (m *Manager) link(allocID string, address netip.Addr) error {
	m.mu.Lock()
	defer m.mu.Unlock()
	if err := m.bringUpLocked(); err != nil {
		return err
	}
	if err := m.layout.ensureAlloc(allocID, address, m.kernel.mtu); err != nil {
		return err
	}
	m.addresses.Store(allocID, address)
	return m.applyLocked()
}

func (m *Manager) reserve(alloc Alloc) (netip.Addr, error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	a := m.state.Attachments[alloc.ID]
	if a == nil {
		address := freeAddress(m.state)
		if !address.IsValid() {
			return address, fmt.Errorf("the node has %d allocs on the private network, which is the limit", MaxAllocs)
		}
		m.state.LastAddress = address.String()
		a = &pb.Attachment{Resident: &pb.Resident{Address: address.String(), Namespace: alloc.Namespace}}
		m.state.Attachments[alloc.ID] = a
	}
	a.Resident.Openings = alloc.Openings
	a.Ports = alloc.Ports
	return addressOf(a.Resident.Address), nil
}

// freeAddress returns the first that no alloc has, going round from the last one. It returns the zero Addr if there is none.
func freeAddress(state *pb.NetworkState) netip.Addr {
	subnet := prefixOf(state.Subnet.Prefix)
	taken := map[netip.Addr]bool{}
	for _, a := range state.Attachments {
		taken[addressOf(a.Resident.Address)] = true
	}

	address := addressOf(state.LastAddress)
	for range MaxAllocs {
		if address = address.Next(); !subnet.Contains(address) || address == hostAddressOf(subnet) {
			address = gatewayOf(subnet).Next()
		}
		if !taken[address] {
			return address
		}
	}
	return netip.Addr{}
}

// SetOpenings changes what an alloc is open to, as a new version may without a restart.
func (m *Manager) SetOpenings(allocID string, openings []*pb.Opening) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if a := m.state.Attachments[allocID]; a != nil {
		a.Resident.Openings = openings
		m.applyOrLogLocked()
	}
}

// Detach takes an alloc off the network, if it is on it.
func (m *Manager) Detach(allocID string) {
	m.mu.Lock()
	defer m.mu.Unlock()
	a := m.state.Attachments[allocID]
	if a == nil {
		return
	}
	m.layout.removeAlloc(allocID, addressOf(a.Resident.Address))
	delete(m.state.Attachments, allocID)
	m.addresses.Delete(allocID)
	m.refreshLocked()
}

// Address returns an alloc's address, or the zero Addr if it has none. It never waits.
func (m *Manager) Address(allocID string) netip.Addr {
	stored, _ := m.addresses.Load(allocID)
	address, _ := stored.(netip.Addr)
	return address
}

// Nameserver returns where an alloc with that address sends its DNS queries.
func Nameserver(address netip.Addr) netip.Addr { return gatewayOf(pb.SubnetOf(address)) }

// Namespace returns the path of an alloc's network namespace.
func (m *Manager) Namespace(allocID string) string { return string(m.layout.alloc(allocID)) }

// Dial connects to IP:PORT from the router, which reaches every port of the node's allocs.
func (m *Manager) Dial(ctx context.Context, address string) (conn net.Conn, err error) {
	err = m.layout.router().do(func() error {
		conn, err = new(net.Dialer).DialContext(ctx, "tcp4", address)
		return err
	})
	return conn, err
}
