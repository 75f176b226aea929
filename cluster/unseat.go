package cluster

import (
	"context"
	"slices"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"muster/internal/base/loop"
	"muster/store"
)

// This file holds the leader's answer to a person who removes a node.

// Tolerance counts on the voters resting at the largest odd number that there are members and seats for.
func (m *membership) Tolerance(members int) int { return max(0, min(members, maxSeats)-1) / 2 }

// Unseat calls forget first, so that the node cannot ask for its seat again.
func (m *membership) Unseat(ctx context.Context, node string, forget func() error) error {
	m.changing.Lock()
	defer m.changing.Unlock()
	defer loop.Poke(m.news)
	r := m.roll()
	switch i := slices.IndexFunc(r, func(one member) bool { return one.name == node }); {
	case i < 0:
		return forget()
	case r[i].leader:
		return m.abdicate(ctx, r)
	case r.without(r[i].id).tolerance() < 0:
		return m.whileUnsure(store.Refusal("without node "+node+" no more than half of the voters would be up; remove the dead ones first"), r)
	default:
		if err := forget(); err != nil {
			return err
		}
		_, _ = m.seat.client.MemberRemove(ctx, r[i].id) // failing that, it is overdue
		return nil
	}
}

// abdicate hands the lead over, so that the caller's retry finds a leader that can remove this node.
func (m *membership) abdicate(ctx context.Context, r roll) error {
	heirs := r.voters(alive).without(uint64(m.seat.server.MemberID()))
	heirs = slices.DeleteFunc(heirs, func(one member) bool { return one.damaged })
	if learners := r.learners(alive); len(r.allVoters()) == 1 && len(learners) > 0 {
		if _, err := m.seat.client.MemberPromote(ctx, learners[0].id); err != nil {
			return status.Error(codes.Unavailable, "no other member has caught up yet")
		}
		heirs = learners[:1]
	}
	if len(heirs) == 0 {
		return m.whileUnsure(store.Refusal("node "+m.seat.Name+" is the only member that is up, so the cluster would end with it; join another first"), r)
	}
	m.seat.handOver(heirs.ids())
	return status.Error(codes.Unavailable, "the lead is being handed over")
}

// whileUnsure turns a refusal into a call to try again, if some member has had no time yet to check in.
func (m *membership) whileUnsure(refusal error, r roll) error {
	m.mu.Lock()
	defer m.mu.Unlock()
	if slices.ContainsFunc(r, func(one member) bool { return one.vigour != alive && time.Since(m.hearing(one.id).well) < aliveFor }) {
		return status.Error(codes.Unavailable, "the leader has yet to hear from every member")
	}
	return refusal
}
