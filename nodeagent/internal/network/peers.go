package network

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"net"
	"net/netip"
	"slices"
	"sync"
	"time"

	"golang.zx2c4.com/wireguard/wgctrl"
	"golang.zx2c4.com/wireguard/wgctrl/wgtypes"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"muster/internal/base/loop"
	"muster/pb"
)

// This file keeps the node's tunnels those that its tasks, and other nodes' tasks, need.

const (
	// keepalive holds a NAT's mapping open, so that a node behind one can be called.
	keepalive = 25 * time.Second
	// calleeDelay is how long the node that is called leaves the first handshake to the caller. Two that
	// cross would both fail. Its own is for when the caller's came too early, or cannot get through a NAT.
	calleeDelay = 50 * time.Millisecond
	// idleTunnel is how long a tunnel is kept that neither end wants, for the connections that it may still carry.
	idleTunnel = 10 * time.Minute

	resolveTimeout = 2 * time.Second
	reconnectPause = 100 * time.Millisecond
)

// followPeers keeps a stream to the leader open until ctx ends.
func (m *Manager) followPeers(ctx context.Context) {
	for ctx.Err() == nil {
		// Asking each leader keeps the node's addresses its own through a restore. The node's session reports what fails.
		sparePort := m.sparePort()
		if err := m.confirmAddresses(ctx); err == nil {
			m.streamPeers(ctx, sparePort)
		} else if status.Code(err) != codes.Unavailable {
			loop.Sleep(ctx, repairInterval)
		}
		loop.Sleep(ctx, reconnectPause)
	}
}

func (m *Manager) sparePort() uint32 {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.state.SparePort
}

// streamPeers returns when the stream breaks, or the leader must be told of another port than that.
func (m *Manager) streamPeers(ctx context.Context, sparePort uint32) {
	leader, err := m.config.Leader(ctx)
	if err != nil {
		return
	}
	ctx, cancel := context.WithCancel(ctx)
	var sender sync.WaitGroup
	defer sender.Wait()
	defer cancel()
	stream, err := pb.NewDispatcherClient(leader).WatchPeers(ctx)
	if err != nil {
		return
	}

	sender.Go(func() {
		defer cancel()
		m.sendInterests(ctx, stream, sparePort)
	})
	for {
		update, err := stream.Recv()
		if err != nil {
			return
		}
		for _, peer := range update.Peers {
			peer.Endpoint = resolveEndpoint(ctx, peer.Endpoint)
		}
		m.updatePeers(update.Peers)
	}
}

func (m *Manager) sendInterests(ctx context.Context, stream pb.Dispatcher_WatchPeersClient, sparePort uint32) {
	var sent *pb.PeerInterest
	for m.sparePort() == sparePort {
		m.mu.Lock()
		interest := &pb.PeerInterest{Called: m.applied.called, Inspected: m.applied.inspected, Held: slices.Sorted(maps.Keys(m.state.Peers))}
		m.mu.Unlock()
		interest.Tunnels = m.currentTunnelStates()
		if !proto.Equal(interest, sent) && stream.Send(interest) != nil {
			return
		}
		sent = interest

		select {
		case <-m.interestChanged:
		case <-ctx.Done():
			return
		}
	}
}

// resolveEndpoint returns IP:PORT, or "" if the node has to call first.
func resolveEndpoint(ctx context.Context, endpoint string) string {
	ctx, cancel := context.WithTimeout(ctx, resolveTimeout)
	defer cancel()
	host, port, _ := net.SplitHostPort(endpoint)
	addresses, _ := net.DefaultResolver.LookupNetIP(ctx, "ip", host)
	if len(addresses) == 0 {
		return ""
	}
	return net.JoinHostPort(addresses[0].Unmap().String(), port)
}

func (m *Manager) updatePeers(peers []*pb.Peer) {
	m.mu.Lock()
	defer m.mu.Unlock()
	for _, peer := range peers {
		m.state.Peers[peer.Subnet] = peer
	}
	for _, a := range m.state.Attachments {
		a.UnknownTo = slices.DeleteFunc(a.UnknownTo, func(subnet string) bool { return !m.state.Peers[subnet].GetOutOfTouch() })
	}
	m.applyOrLogLocked()
}

// tunnel is one peer as WireGuard has it.
type tunnel struct {
	node     string
	key      wgtypes.Key
	endpoint string
	// unwantedSince is zero while either end wants it.
	unwantedSince time.Time
}

// applyTunnelsLocked gives WireGuard the peers that differ from those that it has, and forgets those that nobody wants.
func (m *Manager) applyTunnelsLocked() error {
	var removals, additions []wgtypes.PeerConfig
	var callers []wgtypes.Key
	next := map[string]tunnel{}
	for subnet, peer := range m.state.Peers {
		old, had := m.tunnels[subnet]
		key, err := wgtypes.NewKey(peer.PublicKey)
		_, isCalled := slices.BinarySearch(m.applied.called, subnet)
		t := tunnel{node: peer.Node, key: key, endpoint: peer.Endpoint}
		if !isCalled && !peer.Calling {
			t.unwantedSince = cmp.Or(old.unwantedSince, time.Now())
		}

		isKept := err == nil && (t.unwantedSince.IsZero() || (had && time.Since(t.unwantedSince) < idleTunnel))
		if !isKept {
			if !isCalled && !slices.Contains(m.applied.inspected, subnet) {
				delete(m.state.Peers, subnet)
			}
			continue
		}
		next[subnet] = t
		if had && old.key == t.key && old.endpoint == t.endpoint {
			continue
		}
		additions = append(additions, peerConfig(subnet, t, isCalled))
		if !isCalled {
			callers = append(callers, key)
		}
	}
	for subnet, old := range m.tunnels {
		if next[subnet].key != old.key {
			removals = append(removals, wgtypes.PeerConfig{PublicKey: old.key, Remove: true})
		}
	}

	if err := m.configurePeers(slices.Concat(removals, additions)); err != nil {
		return err
	}
	if !maps.Equal(m.tunnels, next) {
		m.tunnels = next
		loop.Notify(m.tunnelsChanged)
	}
	if len(callers) > 0 {
		m.timers.Go(func() {
			time.Sleep(calleeDelay)
			m.beginHandshakes(callers)
		})
	}
	return nil
}

// peerConfig describes a peer. Setting a keepalive begins a handshake.
func peerConfig(subnet string, t tunnel, beginsHandshake bool) wgtypes.PeerConfig {
	config := wgtypes.PeerConfig{PublicKey: t.key, ReplaceAllowedIPs: true, AllowedIPs: []net.IPNet{*ipNet(prefixOf(subnet))}}
	if endpoint, err := netip.ParseAddrPort(t.endpoint); err == nil {
		config.Endpoint = net.UDPAddrFromAddrPort(endpoint)
	}
	if beginsHandshake {
		config.PersistentKeepaliveInterval = new(keepalive)
	}
	return config
}

func (m *Manager) beginHandshakes(keys []wgtypes.Key) {
	var peers []wgtypes.PeerConfig
	for _, key := range keys {
		peers = append(peers, wgtypes.PeerConfig{PublicKey: key, UpdateOnly: true, PersistentKeepaliveInterval: new(keepalive)})
	}
	_ = m.configurePeers(peers) // If the helper has gone, the next is given all of its peers afresh.
}

func (m *Manager) configurePeers(peers []wgtypes.PeerConfig) error {
	if len(peers) == 0 {
		return nil
	}
	return m.layout.withWireGuard(func(c *wgctrl.Client, name string) error {
		return c.ConfigureDevice(name, wgtypes.Config{Peers: peers})
	})
}

// adoptTunnelsLocked gives a new helper its key and its port, and notes which peers an old one has.
// Those keep the endpoints that they have been heard from, which behind a NAT are not the ones that they name.
func (m *Manager) adoptTunnelsLocked() error {
	m.tunnels = map[string]tunnel{}
	return m.layout.withWireGuard(func(c *wgctrl.Client, name string) error {
		device, err := c.Device(name)
		if err != nil {
			return err
		}
		for _, peer := range device.Peers {
			for _, allowed := range peer.AllowedIPs {
				m.tunnels[allowed.String()] = tunnel{key: peer.PublicKey, endpoint: m.state.Peers[allowed.String()].GetEndpoint()}
			}
		}

		return m.setKeyAndPortLocked(c, device)
	})
}

// setKeyAndPortLocked has WireGuard listen on the node's own port, or if that is taken on a spare one.
func (m *Manager) setKeyAndPortLocked(c *wgctrl.Client, device *wgtypes.Device) error {
	key, own, spare := wgtypes.Key(m.state.PrivateKey), int(m.config.Listen.Port()), int(m.state.SparePort)
	// An agent that runs only to stop the tasks listens nowhere, and leaves the tunnel its port.
	if device.PrivateKey == key && (own == 0 || device.ListenPort == cmp.Or(spare, own)) {
		return nil
	}

	var err error
	for _, port := range []int{own, spare, 0} {
		if err = c.ConfigureDevice(device.Name, wgtypes.Config{PrivateKey: &key, ListenPort: &port}); err == nil {
			break
		}
	}
	if err == nil {
		device, err = c.Device(device.Name)
	}
	if err != nil {
		return fmt.Errorf("the tunnel cannot listen for UDP: %w", err)
	}
	m.state.SparePort = 0
	if device.ListenPort != own {
		m.state.SparePort = uint32(device.ListenPort)
		m.config.Log.Warn("another program has the tunnel's UDP port, so it takes a spare one", "port", own, "spare", device.ListenPort)
	}
	return nil
}
