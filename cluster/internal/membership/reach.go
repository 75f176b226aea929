package membership

import (
	"context"
	"errors"
	"net"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"muster/cluster/internal/identity"
	"muster/cluster/internal/leaderconn"
	"muster/cluster/internal/transport"
	"muster/internal/auth/caller"
	"muster/internal/auth/pki"
	"muster/pb"
)

// endpoint is where a member says that it can be reached.
type endpoint struct {
	peerURL string
	// runsEtcd says that it listens on etcd's port too, and not only on the port for calls.
	runsEtcd bool
}

// checkReachable checks, once for each endpoint, that a member can be reached where it says
// that it is. One that can only dial out would look healthy, and be of no use as a voter.
func (m *Manager) checkReachable(ctx context.Context, who caller.Caller, report *pb.MemberReport) error {
	reported := endpoint{peerURL: report.PeerUrl, runsEtcd: report.EtcdId != 0}
	m.mu.Lock()
	checked := m.reached[who.Node] == reported
	m.mu.Unlock()
	if checked || who.Node == m.config.NodeName {
		return nil
	}

	nodeAddress := transport.NodeAddress(reported.peerURL)
	_, nodeID, err := leaderconn.Ask(ctx, m.config.Dialer, nodeAddress)
	m.RecordCall(who.Node, err)
	if nodeID != who.NodeID {
		return m.recordUnreachable(who.Node, nodeAddress, err)
	}
	if reported.runsEtcd {
		etcdAddress := transport.EtcdAddress(reported.peerURL)
		if err := probePort(ctx, etcdAddress); err != nil {
			return m.recordUnreachable(who.Node, etcdAddress, err)
		}
	}

	m.mu.Lock()
	defer m.mu.Unlock()
	delete(m.unreached, who.Node)
	m.reached[who.Node] = reported
	return nil
}

func probePort(ctx context.Context, address string) error {
	dialer := net.Dialer{Timeout: time.Second}
	conn, err := dialer.DialContext(ctx, "tcp", address)
	if err != nil {
		return err
	}
	conn.Close()
	return nil
}

// recordUnreachable notes the address for the status, and returns the error for the member.
// cause is nil if another node answered there.
func (m *Manager) recordUnreachable(node, address string, cause error) error {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.unreached[node] = address

	if errors.Is(cause, pki.ErrCertificateDates) {
		return status.Error(codes.FailedPrecondition,
			"this node's clock and the leader's disagree on whether a certificate is valid; "+identity.ClockAdvice)
	}
	return status.Errorf(codes.FailedPrecondition,
		"the leader cannot reach this node at %s; open that port, or give another address in --listen or --advertise", address)
}

// RecordCall notes whether the leader's last call to a node failed for the dates of a certificate.
// A node whose clock is far off fails every handshake, and the status would otherwise show it as down.
func (m *Manager) RecordCall(node string, err error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if errors.Is(err, pki.ErrCertificateDates) {
		m.lockedOut[node] = true
	} else {
		delete(m.lockedOut, node)
	}
}
