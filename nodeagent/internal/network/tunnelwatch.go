package network

import (
	"cmp"
	"context"
	"maps"
	"net"
	"net/netip"
	"slices"
	"strings"
	"time"

	"golang.zx2c4.com/wireguard/wgctrl"
	"golang.zx2c4.com/wireguard/wgctrl/wgtypes"
	"google.golang.org/protobuf/proto"

	"muster/internal/base/loop"
	"muster/pb"
)

// This file finds out which tunnels work. One does if something has lately come through it.

const (
	// lookInterval is how often the tunnels are looked at, and quickLookInterval how often while one is connecting.
	lookInterval      = 5 * time.Second
	quickLookInterval = 250 * time.Millisecond
	// connectTimeout is how long a new tunnel has for its first answer. WireGuard tries every 5 s.
	connectTimeout = 8 * time.Second
	// probeAfter is how long a tunnel may be quiet before the peer is sent something to answer, and silentAfter before it counts as silent.
	probeAfter  = 10 * time.Second
	silentAfter = 30 * time.Second
	// sessionLife is how long WireGuard uses the keys of one handshake.
	sessionLife = 3 * time.Minute
	// discardPort is where a probe goes. The peer's router answers that nothing listens there.
	discardPort = 9
)

// tunnelHistory is what has been seen of one tunnel.
type tunnelHistory struct {
	// heard is zero until something has come through since the tunnel was last wanted.
	wanted, heard time.Time
	received      int64
	state         pb.Tunnel_State
	since         time.Time
}

// update takes in what WireGuard says of the peer now.
func (h *tunnelHistory) update(peer wgtypes.Peer, isWanted bool, now time.Time) {
	if h.wanted.IsZero() || !isWanted {
		h.wanted = now
		h.heard = time.Time{}
	}
	// A handshake that the peer begins is counted as received even if the answer never gets there.
	if peer.ReceiveBytes != h.received && now.Sub(peer.LastHandshakeTime) < sessionLife {
		h.heard = now
	}
	h.received = peer.ReceiveBytes

	state := pb.Tunnel_silent
	switch {
	case !isWanted:
		state = pb.Tunnel_idle
	case now.Sub(h.heard) < silentAfter:
		state = pb.Tunnel_up
	case now.Sub(h.wanted) < connectTimeout:
		state = pb.Tunnel_connecting
	}
	if state != h.state {
		h.state = state
		h.since = now
	}
}

// watchTunnels keeps the tunnels' states current until ctx ends.
func (m *Manager) watchTunnels(ctx context.Context) {
	histories := map[wgtypes.Key]*tunnelHistory{}
	for ctx.Err() == nil {
		tunnels := m.lookAtTunnels(histories)
		m.setTunnelStates(tunnels)

		var again <-chan time.Time
		if slices.ContainsFunc(tunnels, func(t *pb.Tunnel) bool { return t.State == pb.Tunnel_connecting }) {
			again = time.After(quickLookInterval)
		} else if len(tunnels) > 0 {
			again = time.After(lookInterval)
		}
		select {
		case <-m.tunnelsChanged:
			loop.Sleep(ctx, quickLookInterval)
		case <-again:
		case <-ctx.Done():
		}
	}
}

// lookAtTunnels updates the histories, probes the tunnels that are quiet, and describes them all.
func (m *Manager) lookAtTunnels(histories map[wgtypes.Key]*tunnelHistory) []*pb.Tunnel {
	peers := map[wgtypes.Key]wgtypes.Peer{}
	_ = m.layout.withWireGuard(func(c *wgctrl.Client, name string) error { // With no answer, nothing has come through.
		device, err := c.Device(name)
		if err != nil {
			return err
		}
		for _, peer := range device.Peers {
			peers[peer.PublicKey] = peer
		}
		return nil
	})
	m.mu.Lock()
	current := maps.Clone(m.tunnels)
	m.mu.Unlock()

	var tunnels []*pb.Tunnel
	var quiet []netip.Addr
	now, earlier := time.Now(), maps.Clone(histories)
	clear(histories)
	for subnet, t := range current {
		h, peer := cmp.Or(earlier[t.key], &tunnelHistory{}), peers[t.key]
		histories[t.key] = h
		h.update(peer, t.unwantedSince.IsZero(), now)
		if h.state != pb.Tunnel_idle && now.Sub(h.heard) > probeAfter {
			quiet = append(quiet, gatewayOf(prefixOf(subnet)))
		}
		described := &pb.Tunnel{Peer: t.node, State: h.state, Since: pb.Time(h.since)}
		if peer.Endpoint != nil {
			described.Endpoint = peer.Endpoint.String()
		}
		tunnels = append(tunnels, described)
	}
	m.probe(quiet)
	slices.SortFunc(tunnels, func(a, b *pb.Tunnel) int { return strings.Compare(a.Peer, b.Peer) })
	return tunnels
}

func (m *Manager) probe(gateways []netip.Addr) {
	if len(gateways) == 0 {
		return
	}
	_ = m.layout.router().do(func() error { // A probe that is not sent is not answered.
		conn, err := net.ListenUDP("udp4", nil)
		if err != nil {
			return err
		}
		for _, gateway := range gateways {
			_, _ = conn.WriteToUDPAddrPort(nil, netip.AddrPortFrom(gateway, discardPort))
		}
		return conn.Close()
	})
}

func (m *Manager) setTunnelStates(tunnels []*pb.Tunnel) {
	isSame := func(a, b *pb.Tunnel) bool { return proto.Equal(a, b) }
	if !slices.EqualFunc(tunnels, m.currentTunnelStates(), isSame) {
		m.tunnelStates.Store(&tunnels)
		loop.Notify(m.interestChanged)
	}
}

func (m *Manager) currentTunnelStates() []*pb.Tunnel { return *m.tunnelStates.Load() }

// Trouble returns what is wrong with the node's tunnels and its cluster ports, or nil. It never waits.
func (m *Manager) Trouble() *pb.NetworkTrouble {
	trouble := &pb.NetworkTrouble{HeldPorts: *m.heldPorts.Load()}
	for _, t := range m.currentTunnelStates() {
		if t.State == pb.Tunnel_silent && len(trouble.SilentPeers) < pb.MaxSilentPeers {
			trouble.SilentPeers = append(trouble.SilentPeers, t.Peer)
		}
	}
	if proto.Size(trouble) == 0 {
		return nil
	}
	return trouble
}
