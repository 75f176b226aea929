package cluster

import (
	"context"
	"net"
	"slices"
	"strings"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"muster/internal/auth/caller"
	"muster/internal/auth/pki"
	"muster/internal/base/loop"
	"muster/internal/server/control"
	"muster/pb"
	"muster/store"
)

// This file holds the leader's answers to members that check in.

// CheckIn implements pb.MembershipServer.
func (m *membership) CheckIn(ctx context.Context, report *pb.MemberReport) (*pb.MemberOrder, error) {
	if err := m.dialBack(ctx, caller.Of(ctx), report); err != nil {
		return nil, err
	}
	if report.EtcdId == 0 {
		return m.awaitVacancy(ctx, caller.Of(ctx).Node, report.PeerUrl)
	}
	var epoch uint32
	m.store.View(func(state *store.State) { epoch = state.Cluster.Epoch })
	if r := m.roll(); slices.Contains(r.ids(), report.EtcdId) {
		m.hear(r, report)
		return &pb.MemberOrder{Defragment: m.mayDefragment(r, report), Compare: m.takeCompareOrder(report.EtcdId)}, nil
	}
	// Only a leader that is current, and not of the time before a restore, may have data set aside.
	if err := m.store.Confirm(ctx); err != nil {
		return nil, control.Status(err)
	}
	return &pb.MemberOrder{Leave: report.Epoch <= epoch && !slices.Contains(m.roll().ids(), report.EtcdId)}, nil
}

// dialBack checks, once for each address, that the others can reach a member where it says
// that it is. One that can only dial out would look well, and be of no use as a voter.
func (m *membership) dialBack(ctx context.Context, who caller.Caller, report *pb.MemberReport) error {
	m.mu.Lock()
	checked := m.reached[who.Node] == reach{report.PeerUrl, report.EtcdId != 0}
	m.mu.Unlock()
	if checked || who.Node == m.seat.Name {
		return nil
	}
	etcd := strings.TrimPrefix(report.PeerUrl, "https://")
	address := nodeAddress(report.PeerUrl)
	_, id, askErr := m.seat.ask(ctx, address, false)
	m.noteHandshake(who.Node, askErr)
	reached := id == who.NodeID
	if reached && report.EtcdId != 0 {
		conn, err := (&net.Dialer{Timeout: time.Second}).DialContext(ctx, "tcp", etcd)
		if address, reached = etcd, err == nil; reached {
			conn.Close()
		}
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	if !reached {
		m.unreached[who.Node] = address
		if pki.IsDateError(askErr) {
			return status.Error(codes.FailedPrecondition, "this node's clock and the leader's disagree on whether a certificate is valid; "+clockAdvice)
		}
		return status.Errorf(codes.FailedPrecondition, "the leader cannot reach this node at %s; open that port, or give another address in --listen or --advertise", address)
	}
	delete(m.unreached, who.Node)
	m.reached[who.Node] = reach{report.PeerUrl, report.EtcdId != 0}
	return nil
}

// reach is where a member has been reached, and whether that included its etcd.
type reach struct {
	peerURL string
	seated  bool
}

func (m *membership) hear(r roll, report *pb.MemberReport) {
	m.mu.Lock()
	defer m.mu.Unlock()
	h := m.hearing(report.EtcdId)
	m.passOnDifferences(h.report, report)
	h.report, h.lag, h.committed = report, h.committed-min(h.committed, report.AppliedIndex), m.seat.server.CommittedIndex()
	if report.Time != nil { // an earlier release sends none
		h.clockSkew = time.Until(report.Time.AsTime())
	}
	if report.LeaderId == uint64(m.seat.server.MemberID()) {
		h.well = time.Now()
	}
	if m.defragmenting == report.EtcdId {
		m.defragmenting, m.defragmented = 0, time.Now()
	}
	if !slices.ContainsFunc(r, func(one member) bool {
		return one.id == report.EtcdId && one.vigour == alive && one.peerURL == report.PeerUrl && one.damaged == report.Damaged
	}) {
		loop.Poke(m.news)
	}
}

// fragmented reports whether most of a database's file is free, and that is worth having back.
func fragmented(report *pb.MemberReport) bool {
	return report.GetSize()-report.GetInUse() > max(report.GetInUse(), min(report.GetQuota()/4, 64<<20))
}

// mayDefragment lets one member at a time, while all the other voters are well.
// A member writes nothing meanwhile, so a leader of several first hands the lead over.
func (m *membership) mayDefragment(r roll, report *pb.MemberReport) bool {
	voters := r.voters(alive)
	m.mu.Lock()
	busy := slices.Contains(slices.Concat(voters, r.learners(alive)).ids(), m.defragmenting)
	if busy || !fragmented(report) || len(voters) < len(r.allVoters()) || time.Since(m.defragmented) < aliveFor {
		m.mu.Unlock()
		return false
	}
	if report.EtcdId != uint64(m.seat.server.MemberID()) || len(voters) == 1 {
		m.defragmenting = report.EtcdId
		m.mu.Unlock()
		return true
	}
	// The successor should not have to hand over in its turn.
	last := !slices.ContainsFunc(voters.without(report.EtcdId), func(one member) bool { return fragmented(m.hearing(one.id).report) })
	m.mu.Unlock()
	if last {
		m.seat.handOver(voters.ids())
	}
	return false
}

func (m *membership) awaitVacancy(ctx context.Context, node, peerURL string) (*pb.MemberOrder, error) {
	for {
		initialCluster, vacancy, err := m.offerSeat(ctx, node, peerURL)
		if err != nil {
			return nil, status.Error(codes.Unavailable, err.Error())
		}
		if initialCluster != "" {
			return &pb.MemberOrder{InitialCluster: initialCluster}, nil
		}
		select {
		case <-vacancy:
		case <-ctx.Done():
			return nil, ctx.Err()
		}
	}
}

// offerSeat adds the node as a learner, or returns when to ask again. Nodes enter
// one at a time, because etcd refuses one whose list is out of date.
func (m *membership) offerSeat(ctx context.Context, node, peerURL string) (initialCluster string, again <-chan struct{}, err error) {
	m.changing.Lock()
	defer m.changing.Unlock()
	var known bool
	if m.store.View(func(state *store.State) { known = state.Node(node) != nil }); !known {
		return "", nil, errRemoved
	}
	r := m.roll()
	// A node that asks has no etcd data, so a seat in its name, or at its address, is one that has been lost.
	for _, one := range r {
		if !one.leader && (one.name == node || one.name != "" && one.peerURL == peerURL && one.vigour <= dead) {
			if _, err := m.seat.client.MemberRemove(ctx, one.id); err != nil {
				return "", nil, err
			}
			r = r.without(one.id)
		}
	}
	unstarted := func(one member) bool { return one.name == "" }
	if !slices.ContainsFunc(r, func(one member) bool { return unstarted(one) && one.peerURL == peerURL }) {
		moving := func(one member) bool { return one.leader && one.peerURL != m.seat.addresses.peerURL.String() }
		if r.seatsFree() <= 0 || slices.ContainsFunc(r, unstarted) || slices.ContainsFunc(r, moving) {
			return "", m.vacancy, nil
		}
		if err := m.seat.verifier.checkSource(ctx); err != nil {
			return "", nil, err
		}
		if _, err := m.seat.client.MemberAddAsLearner(ctx, []string{peerURL}); err != nil {
			return "", nil, err
		}
		loop.Poke(m.news)
	}
	entries := []string{node + "=" + peerURL}
	for _, one := range slices.DeleteFunc(r, unstarted) {
		entries = append(entries, one.name+"="+one.peerURL)
	}
	return strings.Join(entries, ","), nil, nil
}
