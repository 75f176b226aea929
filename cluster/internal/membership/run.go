package membership

import (
	"context"
	"slices"
	"time"

	"muster/internal/base/loop"
	"muster/pb"
	"muster/store"
)

const (
	// shrinkDelay is how long standbys get to turn up before a voter is removed for want of one.
	shrinkDelay = 3 * time.Second
	// settleInterval is how often Run looks at the list while it is changing.
	settleInterval = 20 * time.Millisecond
)

// observation is the list as Run last saw it.
type observation struct {
	list  memberList
	since time.Time // when it last changed
}

// Run takes one step after another, and keeps the roles in the nodes' records current, until leadership ends.
func (m *Manager) Run() error {
	ctx := m.store.Context()
	last := observation{since: time.Now()}
	for {
		pause := CheckInInterval
		settled := m.reconcile(ctx, &last)
		if !settled {
			pause = settleInterval
		}

		select {
		case <-time.After(loop.UntilNextTick(pause)):
		case <-m.wake:
		case <-ctx.Done():
			return context.Cause(ctx)
		}
	}
}

// reconcile is one round of Run. It updates last, and reports whether the list is at rest.
func (m *Manager) reconcile(ctx context.Context, last *observation) (settled bool) {
	m.changeMu.Lock()
	defer m.changeMu.Unlock()

	list := m.list()
	if !slices.Equal(list, last.list) {
		*last = observation{list: list, since: time.Now()}
		close(m.listChanged) // The standbys that wait for a vacancy look again.
		m.listChanged = make(chan struct{})
		if err := m.recordRoles(list); err != nil {
			last.list = nil // This makes the next round try again.
		}
	}
	m.finishRefills(list)

	next := nextStep(list)
	tooEarly := next.action == shrink && time.Since(last.since) <= shrinkDelay
	stepping := next.action != none && !tooEarly
	if stepping {
		m.takeStep(ctx, list, next)
	}
	m.updatePeerURLs(ctx, list)
	return !stepping && len(list.learners(starting)) == 0
}

// takeStep leaves a step that fails to the next round. For example, etcd refuses to promote a learner that lags.
func (m *Manager) takeStep(ctx context.Context, list memberList, next step) {
	// etcd would pass a deposed leader's step on to its successor.
	if err := m.store.ConfirmLeadership(ctx); err != nil {
		return
	}

	switch next.action {
	case promote:
		_, _ = m.client.MemberPromote(ctx, next.member.id)
	case refill:
		m.beginRefill(ctx, list, next.member)
	case remove, shrink:
		if _, err := m.client.MemberRemove(ctx, next.member.id); err == nil {
			m.logRemoval(next.member)
		}
	}
}

// logRemoval tells of a member that was removed for being dead. Removing one that is alive is routine.
func (m *Manager) logRemoval(removed member) {
	if removed.health == alive {
		return
	}
	if removed.isUnstarted() {
		m.config.Log.Warn("a node did not start its etcd in time; check that it is reachable", "peer", removed.peerURL)
		return
	}
	m.config.Log.Warn("a dead member has lost its seat in etcd", "name", removed.name)
	m.logEvent("node %s is dead, and has lost its seat in etcd", removed.name)
}

// updatePeerURLs gives each entry in etcd's list the address that its member reports.
func (m *Manager) updatePeerURLs(ctx context.Context, list memberList) {
	for _, entry := range list {
		reported := m.reportedPeerURL(entry)
		if reported == "" || reported == entry.peerURL {
			continue
		}
		if _, err := m.client.MemberUpdate(ctx, entry.id, []string{reported}); err == nil {
			m.wakeRun()
		}
	}
}

// reportedPeerURL returns "" for a member that has not checked in.
func (m *Manager) reportedPeerURL(entry member) string {
	if entry.leader {
		return m.config.PeerURL
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.recordLocked(entry.id).report.GetPeerUrl()
}

// recordRoles writes to each node's record the role that it has in the list.
func (m *Manager) recordRoles(list memberList) error {
	roles := map[string]pb.NodeRecord_Role{}
	for _, entry := range list {
		roles[entry.name] = entry.role()
	}

	edits := map[string]store.NodeEdit{}
	m.store.View(func(state *store.State) {
		for _, node := range state.Nodes() {
			role, inEtcd := roles[node.Name]
			if !inEtcd {
				role = roleOutsideEtcd(node.Record)
			}
			if role != node.Record.Role {
				edits[node.Name] = setRole(role)
			}
		}
	})
	return m.store.EditNodes(time.Now(), edits)
}

func roleOutsideEtcd(record *pb.NodeRecord) pb.NodeRecord_Role {
	if record.Role == pb.NodeRecord_worker {
		return pb.NodeRecord_worker
	}
	return pb.NodeRecord_standby
}

func setRole(role pb.NodeRecord_Role) store.NodeEdit {
	return func(record *pb.NodeRecord) (event string, err error) {
		// A record with no id is that of a node which has just been removed.
		if record.Id != "" {
			record.Role = role
		}
		return "became a " + role.String(), nil
	}
}
