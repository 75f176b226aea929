package dispatcher

import (
	"context"
	"errors"
	"net/netip"
	"slices"
	"strings"
	"sync"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"muster/internal/auth/caller"
	"muster/internal/base/loop"
	"muster/pb"
	"muster/store"
)

// This file tells each node of the peers that it needs tunnels to: those that its tasks
// call, and those whose tasks call it. Nothing of it is stored. Nodes tell each new leader again.

// peerHub connects the nodes' WatchPeers calls. The zero value has none.
type peerHub struct {
	mu sync.Mutex // guards the fields below, and those of each peerStream
	// streams is by the subnet of the node that has the stream, and watchers by a subnet that it hears of.
	streams  map[netip.Prefix]*peerStream
	watchers map[netip.Prefix]store.Set[*peerStream]
	// subnets has each node's subnet as its watchers were last told, since that is gone from the state with the node.
	subnets map[string]netip.Prefix
}

// peerStream is one node's call.
type peerStream struct {
	own   netip.Prefix
	ready chan struct{}

	watched, called, inspected store.Set[netip.Prefix]
	dirty                      store.Set[netip.Prefix]
	// sent has what the node was last told of each subnet, unless it may have forgotten that.
	sent map[netip.Prefix]*pb.Peer
	// tunnels are as the node has last described them.
	tunnels []*pb.Tunnel
}

var errSubnetGone = errors.New("the node's subnet has been taken back")

func newPeerStream(own netip.Prefix) *peerStream {
	return &peerStream{own: own, ready: make(chan struct{}, 1), dirty: store.Set[netip.Prefix]{}, sent: map[netip.Prefix]*pb.Peer{}}
}

// WatchPeers implements pb.DispatcherServer.
func (d *Dispatcher) WatchPeers(stream pb.Dispatcher_WatchPeersServer) error {
	ctx, end := context.WithCancelCause(stream.Context())
	defer end(nil)
	who := caller.Of(ctx)
	var own netip.Prefix
	d.store.View(func(state *store.State) { own, _ = netip.ParsePrefix(state.Subnet(who.Node).GetPrefix()) })
	if !own.IsValid() {
		return status.Error(codes.FailedPrecondition, "the node has no subnet")
	}
	s := newPeerStream(own)
	d.peers.open(s, who.Node)
	defer d.peers.close(s)

	// These two may be blocked in the stream, which closes only when this function returns.
	go func() {
		for ctx.Err() == nil {
			interest, err := stream.Recv()
			if err != nil {
				end(err)
				return
			}
			d.peers.setInterest(s, interest)
		}
	}()
	go func() { end(d.sendPeers(ctx, who, s, stream)) }()

	<-ctx.Done()
	return status.Error(codes.Unavailable, context.Cause(ctx).Error())
}

func (d *Dispatcher) sendPeers(ctx context.Context, who caller.Caller, s *peerStream, stream pb.Dispatcher_WatchPeersServer) error {
	for {
		select {
		case <-s.ready:
		case <-ctx.Done():
			return nil
		}

		var enrolled, hasSubnet bool
		update := &pb.PeerUpdate{}
		d.store.View(func(state *store.State) {
			enrolled = isEnrolled(state, who)
			hasSubnet = state.Subnet(who.Node).GetPrefix() == s.own.String()
			update.Peers = d.peers.takeChanged(state, s)
		})
		if !enrolled {
			return errRemoved
		}
		if !hasSubnet {
			return errSubnetGone
		}
		if len(update.Peers) == 0 {
			continue
		}
		if err := stream.Send(update); err != nil {
			return err
		}
	}
}

func (h *peerHub) open(s *peerStream, node string) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.streams == nil {
		h.streams = map[netip.Prefix]*peerStream{}
		h.watchers = map[netip.Prefix]store.Set[*peerStream]{}
		h.subnets = map[string]netip.Prefix{}
	}
	h.streams[s.own] = s
	h.subnets[node] = s.own
	for other := range h.watchers[s.own] {
		if other.called.Has(s.own) {
			s.mark(other.own)
		}
	}
}

// close tells no one, so a node whose agent is down keeps the tunnels that it has.
func (h *peerHub) close(s *peerStream) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.watch(s, nil)
	s.dirty = nil
	if h.streams[s.own] == s {
		delete(h.streams, s.own)
	}
}

func (s *peerStream) mark(subnet netip.Prefix) {
	s.dirty.Add(subnet)
	loop.Notify(s.ready)
}

func (h *peerHub) setInterest(s *peerStream, interest *pb.PeerInterest) {
	called, inspected := subnetSet(interest.Called), subnetSet(interest.Inspected)
	watched := subnetSet(slices.Concat(interest.Called, interest.Held, interest.Inspected))
	h.mu.Lock()
	defer h.mu.Unlock()
	if s.dirty == nil {
		return // It has been closed.
	}

	for _, either := range []store.Set[netip.Prefix]{watched, s.watched} {
		for subnet := range either {
			isNewlyCalled := called.Has(subnet) && !s.called.Has(subnet)
			if isNewlyCalled || !s.watched.Has(subnet) || inspected.Has(subnet) != s.inspected.Has(subnet) {
				delete(s.sent, subnet)
				s.mark(subnet)
			}
			if other := h.streams[subnet]; other != nil && called.Has(subnet) != s.called.Has(subnet) {
				other.mark(s.own)
			}
		}
	}
	if s.watched == nil { // Its peers have taken it to be calling.
		for other := range h.watchers[s.own] {
			other.mark(s.own)
		}
	}
	s.called, s.inspected = called, inspected
	s.tunnels = interest.Tunnels
	h.watch(s, watched)
}

// watch replaces the subnets whose changes a stream hears of. The caller holds h.mu.
func (h *peerHub) watch(s *peerStream, subnets store.Set[netip.Prefix]) {
	for subnet := range s.watched {
		delete(h.watchers[subnet], s)
		if len(h.watchers[subnet]) == 0 {
			delete(h.watchers, subnet)
		}
	}
	for subnet := range subnets {
		if h.watchers[subnet] == nil {
			h.watchers[subnet] = store.Set[*peerStream]{}
		}
		h.watchers[subnet].Add(s)
	}
	s.watched = subnets
}

func subnetSet(texts []string) store.Set[netip.Prefix] {
	set := store.Set[netip.Prefix]{}
	for _, text := range texts {
		if prefix, err := netip.ParsePrefix(text); err == nil {
			set.Add(prefix)
		}
	}
	return set
}

// applyDelta marks the peers that may have changed. It is called in a view.
func (h *peerHub) applyDelta(state *store.State, delta *store.Delta) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if len(h.streams) == 0 {
		return
	}

	for node := range delta.Nodes {
		now, _ := netip.ParsePrefix(state.Subnet(node).GetPrefix())
		for _, subnet := range []netip.Prefix{h.subnets[node], now} {
			for s := range h.watchers[subnet] {
				s.mark(subnet)
			}
		}
		if s := h.streams[h.subnets[node]]; s != nil && s.own != now {
			loop.Notify(s.ready)
		}
		if !now.IsValid() {
			delete(h.subnets, node)
		}
	}
	for node := range delta.AllocNodes {
		subnet := h.subnets[node]
		for s := range h.watchers[subnet] {
			if s.inspected.Has(subnet) {
				s.mark(subnet)
			}
		}
	}
}

// takeChanged returns those of a stream's marked peers that are news to it. It is called in a view.
func (h *peerHub) takeChanged(state *store.State, s *peerStream) []*pb.Peer {
	h.mu.Lock()
	defer h.mu.Unlock()
	var peers []*pb.Peer
	for subnet := range s.dirty {
		if peer := h.describe(state, s, subnet); !proto.Equal(peer, s.sent[subnet]) {
			s.sent[subnet] = peer
			peers = append(peers, peer)
		}
	}
	clear(s.dirty)
	return peers
}

// describe returns a peer as a stream is to see it. The caller holds h.mu.
func (h *peerHub) describe(state *store.State, s *peerStream, subnet netip.Prefix) *pb.Peer {
	peer := &pb.Peer{Subnet: subnet.String()}
	n := state.SubnetNode(subnet)
	if n == nil {
		return peer
	}
	h.subnets[n.Name] = subnet
	peer.Node = n.Name
	peer.PublicKey = state.Subnet(n.Name).PublicKey
	peer.Endpoint = state.TunnelEndpoint(n)
	peer.OutOfTouch = !n.Ready() || n.Record.AwayUntil != nil
	if other := h.streams[subnet]; other != nil && other.watched != nil {
		peer.Calling = other.called.Has(s.own)
	} else {
		// It may be calling all the same, since its tasks and its ports outlive its agent.
		peer.Calling = n.PrivateAllocs > 0 || state.ServesOthers(n)
	}
	if s.inspected.Has(subnet) {
		peer.Residents = residentsOf(state, n)
	}
	return peer
}

func residentsOf(state *store.State, n *store.Node) []*pb.Resident {
	var residents []*pb.Resident
	for _, a := range n.Assigned {
		if address := state.PrivateAddress(a); address != "" {
			resident := a.Group().Resident(a.Job.Key.Namespace, a.Job.Key.Name, a.Placed)
			resident.Address = address
			residents = append(residents, resident)
		}
	}
	slices.SortFunc(residents, func(a, b *pb.Resident) int { return strings.Compare(a.Address, b.Address) })
	return residents
}

// Tunnels returns a node's tunnels as it has last described them, or none if it has no stream. It is called in a view.
func (d *Dispatcher) Tunnels(state *store.State, node string) []*pb.Tunnel {
	subnet, _ := netip.ParsePrefix(state.Subnet(node).GetPrefix())
	d.peers.mu.Lock()
	defer d.peers.mu.Unlock()
	if s := d.peers.streams[subnet]; s != nil {
		return s.tunnels
	}
	return nil
}
