package network

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"net"
	"net/netip"
	"os"
	"slices"

	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"muster/nodeagent/internal/hostport"
	"muster/pb"
)

// This file is what an alloc's runner asks of the network.

// Reserve gives an alloc its address, unless it has one. On a node with no other, it waits for a leader,
// which hands out the subnet. On a full one it waits for an alloc that has been told to stop.
func (m *Manager) Reserve(ctx context.Context, allocID string, resident *pb.Resident) error {
	if err := m.checkSubnet(ctx); err != nil {
		return err
	}
	for {
		m.mu.Lock()
		reserved, changed := m.reserveLocked(allocID, resident), m.changed
		m.mu.Unlock()
		if reserved {
			break
		}
		select {
		case <-changed:
		case <-ctx.Done():
			return ctx.Err()
		}
	}

	// The address is on disk before it is used, so that no later agent gives it to another.
	err := m.saveIf(func(saved, _ *pb.NetworkState) bool { return saved.Attachments[allocID] == nil })
	if err == nil {
		m.addresses.Store(allocID, addressOf(resident.Address))
	}
	return err
}

// reserveLocked fills in the resident's address, and reports false if none is free.
func (m *Manager) reserveLocked(allocID string, resident *pb.Resident) bool {
	if a := m.state.Attachments[allocID]; a != nil {
		resident.Address = a.Resident.Address
		return true
	}

	address := freeAddress(m.state)
	if !address.IsValid() {
		return false
	}
	resident.Address = address.String()
	a := &pb.Attachment{Resident: proto.CloneOf(resident)}
	for _, subnet := range slices.Sorted(maps.Keys(m.state.Peers)) {
		if m.state.Peers[subnet].OutOfTouch {
			a.UnknownTo = append(a.UnknownTo, subnet)
		}
	}
	m.state.LastAddress = resident.Address
	m.state.Attachments[allocID] = a
	return true
}

// checkSubnet sees that the node has a subnet that it can use.
func (m *Manager) checkSubnet(ctx context.Context) error {
	select {
	case <-m.isResumed:
	case <-ctx.Done():
		return ctx.Err()
	}
	m.mu.Lock()
	err, isFirst := cmp.Or(m.damage, m.wrongSubnet), len(m.state.Attachments) == 0
	m.mu.Unlock()
	if m.damage != nil || !isFirst {
		return err
	}
	if err := m.confirmSubnet(ctx); err != nil {
		return errors.New(status.Convert(err).Message())
	}

	// The host is given a route to the subnet, which would take those addresses from every program on it.
	m.mu.Lock()
	subnet := prefixOf(m.state.Subnet.Prefix)
	m.mu.Unlock()
	clashes := routesInto(subnet)
	if subnet.Contains(m.config.Advertised) {
		clashes = append(clashes, single(m.config.Advertised))
	}
	if len(clashes) > 0 {
		return fmt.Errorf("the node's subnet of the private network, %s, clashes with the host's %s; "+
			"choose another with `muster cluster set network_range=CIDR`", subnet, clashes[0])
	}
	return os.MkdirAll(string(m.layout), 0o700)
}

// freeAddress returns the first that no alloc has, going round from the last one. It returns the zero Addr if there is none.
func freeAddress(state *pb.NetworkState) netip.Addr {
	subnet := prefixOf(state.Subnet.Prefix)
	taken := map[netip.Addr]bool{}
	for _, a := range state.Attachments {
		taken[addressOf(a.Resident.Address)] = true
	}

	address := addressOf(state.LastAddress)
	for range pb.MaxPrivateAllocs {
		if address = address.Next(); !subnet.Contains(address) || address == hostAddressOf(subnet) {
			address = gatewayOf(subnet).Next()
		}
		if !taken[address] {
			return address
		}
	}
	return netip.Addr{}
}

// Alloc describes what an alloc that has an address asks of the network.
type Alloc struct {
	ID         string
	Ports      []*pb.PublishedPort
	Upstreams  []*pb.Upstream
	NoOutbound bool
	// LoopbackPorts maps each of its ports that is led to its loopback to the port there.
	LoopbackPorts map[uint32]uint32
	// HostNameservers are IPv4 addresses at which its DNS queries are answered as if they had gone to the router.
	HostNameservers []netip.Addr
	// Namespace is the one that it is to have, if that is made by another, as by a container engine.
	Namespace *os.File
}

// Attach links an alloc's namespace to the router, and publishes its ports. It may be repeated.
// It reports whether the alloc had another namespace, which is now cut off.
func (m *Manager) Attach(ctx context.Context, alloc Alloc) (replaced bool, err error) {
	if !m.IsAttached(alloc.ID) {
		if err := checkPorts(alloc.Ports); err != nil {
			return false, err
		}
	}
	if replaced, err = m.link(alloc); err != nil {
		return replaced, err
	}
	if err := m.connectHost(); err != nil {
		return replaced, err
	}
	// A later agent must find the alloc's ports and walls as they are now.
	m.mu.Lock()
	linked := proto.CloneOf(m.state.Attachments[alloc.ID])
	m.mu.Unlock()
	err = m.saveIf(func(saved, _ *pb.NetworkState) bool {
		return !proto.Equal(settingsOf(saved.Attachments[alloc.ID]), settingsOf(linked))
	})
	m.awaitUpstreams(ctx, linked)
	return replaced, err
}

// settingsOf returns the part of an attachment that comes from Attach.
func settingsOf(a *pb.Attachment) *pb.Attachment {
	return &pb.Attachment{Ports: a.GetPorts(), Upstreams: a.GetUpstreams(), NoOutbound: a.GetNoOutbound()}
}

// link makes an alloc's namespace, and before it the router if this is the first.
func (m *Manager) link(alloc Alloc) (replaced bool, err error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	a := m.state.Attachments[alloc.ID]
	if a == nil {
		return false, errors.New("the alloc has left the private network")
	}
	own := m.layout.alloc(alloc.ID)
	if err := m.bringUpLocked(); err != nil {
		return false, err
	}

	// The walls stand before the link is there.
	a.Ports = alloc.Ports
	a.Upstreams = alloc.Upstreams
	a.NoOutbound = alloc.NoOutbound
	m.takeAnswersLocked()
	if err := m.applyLocked(); err != nil {
		return false, err
	}

	address := addressOf(a.Resident.Address)
	if replaced = alloc.Namespace != nil && own.exists() && !own.is(alloc.Namespace); replaced {
		m.layout.removeAlloc(alloc.ID, address)
	}
	if err := m.layout.ensureAlloc(alloc.ID, alloc.Namespace, address, m.kernel.mtu); err != nil {
		return replaced, err
	}
	rules := allocRules{Alloc: alloc, all: m.applied.rules.all, subnet: m.applied.rules.subnet}
	return replaced, own.do(rules.write)
}

// checkPorts refuses to publish a port that a program on the host serves. The rules would take its clients from it.
func checkPorts(ports []*pb.PublishedPort) error {
	if len(ports) == 0 {
		return nil
	}
	servers := hostport.Servers()
	for _, port := range ports {
		if addressOf(port.HostAddress).Is6() {
			return fmt.Errorf("the private network publishes ports only over IPv4, and the node listens on %s", port.HostAddress)
		}
		if servers.Has(endpoint(port.HostAddress, port.HostPort)) {
			return fmt.Errorf("another program holds port %d", port.HostPort)
		}
	}
	return nil
}

// open brings the router up for the cluster ports, unless it is.
func (m *Manager) open(ctx context.Context) error {
	m.mu.Lock()
	isUp := m.kernel != nil
	m.mu.Unlock()
	if !isUp {
		if err := m.checkSubnet(ctx); err != nil {
			return err
		}
		m.mu.Lock()
		err := m.bringUpLocked()
		m.mu.Unlock()
		if err != nil {
			return err
		}
	}
	return m.connectHost()
}

// connectHost has the host pass on what is for the router, and what comes from it.
func (m *Manager) connectHost() error {
	m.mu.Lock()
	k := m.kernel
	m.mu.Unlock()
	if k == nil {
		return nil
	}
	k.allowOnce.Do(func() {
		link := m.layout.hostName()
		if err := errors.Join(allowForwarding(link), setFirewalldZone("--add-interface", link)); err != nil {
			m.config.Log.Warn("the host's firewall may keep tasks from the world outside", "error", err)
		}
	})
	return m.guardLinks()
}

// IsAttached reports whether an alloc has its namespace.
func (m *Manager) IsAttached(allocID string) bool { return m.layout.alloc(allocID).exists() }

// SetOpenings changes what an alloc is open to, as a new version may without a restart.
func (m *Manager) SetOpenings(allocID string, openings []*pb.Opening) {
	isSame := func(a, b *pb.Opening) bool { return proto.Equal(a, b) }
	m.mu.Lock()
	defer m.mu.Unlock()
	if a := m.state.Attachments[allocID]; a != nil && !slices.EqualFunc(a.Resident.Openings, openings, isSame) {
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
