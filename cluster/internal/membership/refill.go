package membership

import (
	"context"
	"slices"

	"muster/cluster/internal/leaderconn"
	"muster/cluster/internal/transport"
	"muster/store"
)

// beginRefill removes a member with a damaged copy from etcd. A failure is left to the next round.
func (m *Manager) beginRefill(ctx context.Context, list memberList, damaged member) {
	if !damaged.learner && !m.quorumAnswers(ctx, list.without(damaged.id)) {
		return
	}
	if _, err := m.client.MemberRemove(ctx, damaged.id); err != nil {
		return
	}

	m.mu.Lock()
	m.refilling[damaged.name] = damaged.id
	m.mu.Unlock()

	m.config.Log.Warn("a member's copy of the state is damaged; filling it afresh", "name", damaged.name)
	m.logEvent("node %s held a damaged copy of the state, and is being filled afresh", damaged.name)
}

// quorumAnswers reports whether most of the voters in a list follow this leader right now.
// A check-in vouches for a member for seconds, in which it may have died.
func (m *Manager) quorumAnswers(ctx context.Context, list memberList) bool {
	following := 0
	for _, voter := range list.voters(alive) {
		if voter.leader || m.followsNow(ctx, voter) {
			following++
		}
	}
	return 2*following > list.voterCount()
}

// followsNow asks a member who leads.
func (m *Manager) followsNow(ctx context.Context, voter member) bool {
	view, _, err := leaderconn.Ask(ctx, m.config.Dialer, transport.NodeAddress(voter.peerURL))
	return err == nil && view.Leader == m.config.Address
}

// finishRefills stops tracking the nodes that hold a new copy, and those that will get none.
func (m *Manager) finishRefills(list memberList) {
	noVacancy := list.vacancies() <= 0 && !slices.ContainsFunc(list, member.isUnstarted)

	var filled []string
	m.store.View(func(state *store.State) {
		m.mu.Lock()
		defer m.mu.Unlock()
		for name, oldID := range m.refilling {
			entry, rejoined := list.find(func(entry member) bool { return entry.name == name && entry.id != oldID })
			staysStandby := !rejoined && noVacancy
			switch {
			case rejoined && entry.health == alive:
				filled = append(filled, name)
				delete(m.refilling, name)
			case staysStandby || state.Node(name) == nil:
				delete(m.refilling, name)
			}
		}
	})

	for _, name := range filled {
		m.logEvent("node %s holds a fresh copy of the state", name)
	}
}
