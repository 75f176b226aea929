package membership

import (
	"context"
	"slices"
	"strings"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"muster/cluster/internal/authz"
	"muster/pb"
	"muster/store"
)

// awaitVacancy holds a standby's check-in until it has been added to etcd.
func (m *Manager) awaitVacancy(ctx context.Context, node string, report *pb.MemberReport) (*pb.MemberOrder, error) {
	for {
		if err := m.checkFeatures(report); err != nil {
			return nil, err
		}
		initialCluster, retry, err := m.tryAdd(ctx, node, report.PeerUrl)
		if err != nil {
			return nil, status.Error(codes.Unavailable, err.Error())
		}
		if initialCluster != "" {
			return &pb.MemberOrder{InitialCluster: initialCluster}, nil
		}

		select {
		case <-retry:
		case <-ctx.Done():
			return nil, ctx.Err()
		}
	}
}

// tryAdd adds a node as a learner, and returns the cluster that its etcd is to join. If
// the node must wait, it returns a channel that is closed when another try is worthwhile.
func (m *Manager) tryAdd(ctx context.Context, node, peerURL string) (initialCluster string, retry <-chan struct{}, err error) {
	m.changeMu.Lock()
	defer m.changeMu.Unlock()

	var known bool
	m.store.View(func(state *store.State) { known = state.Node(node) != nil })
	if !known {
		return "", nil, authz.ErrRemoved
	}
	list, err := m.removeLostEntries(ctx, node, peerURL)
	if err != nil {
		return "", nil, err
	}

	// The node has an entry already if it was added before, and has not started its etcd yet.
	_, added := list.find(func(entry member) bool { return entry.isUnstarted() && entry.peerURL == peerURL })
	if !added {
		if !m.canAdd(list) {
			return "", m.listChanged, nil
		}
		if err := m.config.CheckOwnCopy(ctx); err != nil {
			return "", nil, err
		}
		if _, err := m.client.MemberAddAsLearner(ctx, []string{peerURL}); err != nil {
			return "", nil, err
		}
		m.wakeRun()
	}
	return formatInitialCluster(list, node, peerURL), nil, nil
}

// removeLostEntries removes what a standby has left in etcd's list, and returns the rest. A
// standby has no etcd data, so an entry in its name, or a dead one at its address, is lost for good.
func (m *Manager) removeLostEntries(ctx context.Context, node, peerURL string) (memberList, error) {
	list := m.list()
	lost := list.filter(func(entry member) bool {
		if entry.leader {
			return false
		}
		isDown := entry.health == dead || entry.health == overdue
		deadAtAddress := !entry.isUnstarted() && entry.peerURL == peerURL && isDown
		return entry.name == node || deadAtAddress
	})

	for _, entry := range lost {
		if _, err := m.client.MemberRemove(ctx, entry.id); err != nil {
			return nil, err
		}
		list = list.without(entry.id)
	}
	return list, nil
}

// canAdd reports whether there is a vacancy, and the list is not about to change. etcd refuses a
// joiner whose list is out of date, so nodes join one at a time, and not while the leader's address is stale.
func (m *Manager) canAdd(list memberList) bool {
	anotherIsJoining := slices.ContainsFunc(list, member.isUnstarted)
	_, leaderHasMoved := list.find(func(entry member) bool { return entry.leader && entry.peerURL != m.config.PeerURL })
	return list.vacancies() > 0 && !anotherIsJoining && !leaderHasMoved
}

// formatInitialCluster returns a joining node and the started members, in the form of etcd's --initial-cluster.
func formatInitialCluster(list memberList, node, peerURL string) string {
	entries := []string{node + "=" + peerURL}
	for _, entry := range list {
		if !entry.isUnstarted() {
			entries = append(entries, entry.name+"="+entry.peerURL)
		}
	}
	return strings.Join(entries, ",")
}
