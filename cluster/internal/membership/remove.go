package membership

import (
	"context"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"muster/store"
)

// RemoveMember takes a node that a user removes out of etcd, if it is there, unless the cluster cannot do
// without it. It first calls forget, which deletes the node's record, so that the node cannot be added again.
func (m *Manager) RemoveMember(ctx context.Context, node string, forget func() error) error {
	m.changeMu.Lock()
	defer m.changeMu.Unlock()
	defer m.wakeRun()

	list := m.list()
	entry, listed := list.find(func(entry member) bool { return entry.name == node })
	if !listed {
		return forget()
	}
	if entry.leader {
		return m.handOver(ctx, list)
	}
	if !list.without(entry.id).hasQuorum() {
		return m.refuse(list, "without node "+node+" no more than half of the voters would be up; remove the dead ones first")
	}

	if err := forget(); err != nil {
		return err
	}
	// If this fails, Run removes the entry, because a member with no record is overdue.
	_, _ = m.client.MemberRemove(ctx, entry.id)
	return nil
}

// handOver passes raft's leadership on, so that the caller's retry finds a leader that can remove this node.
// It always returns an error, which is Unavailable if the retry is worthwhile.
func (m *Manager) handOver(ctx context.Context, list memberList) error {
	successors := list.voters(alive).without(m.etcd.ID()).undamaged()
	if learners := list.learners(alive); list.voterCount() == 1 && len(learners) > 0 {
		if _, err := m.client.MemberPromote(ctx, learners[0].id); err != nil {
			return status.Error(codes.Unavailable, "no other member has caught up yet")
		}
		successors = learners[:1]
	}
	if len(successors) == 0 {
		return m.refuse(list,
			"node "+m.config.NodeName+" is the only member that is up, so the cluster would end with it; join another first")
	}

	m.transferLeadership(successors)
	return status.Error(codes.Unavailable, "the lead is being handed over")
}

// refuse returns a refusal with the given reason. If some member only seems to be down,
// because it has had no time to check in yet, it asks the caller to try again instead.
func (m *Manager) refuse(list memberList, reason string) error {
	m.mu.Lock()
	defer m.mu.Unlock()
	for _, entry := range list {
		if entry.health != alive && time.Since(m.recordLocked(entry.id).followedAt) < CheckInTimeout {
			return status.Error(codes.Unavailable, "the leader has yet to hear from every member")
		}
	}
	return store.Refusal(reason)
}
