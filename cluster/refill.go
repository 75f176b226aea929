package cluster

import (
	"context"
	"errors"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"

	"muster/internal/base/loop"
	"muster/pb"
	"muster/store"
)

// This file replaces a copy of the state that the verifier has found damaged.
// The member stops using it and reports the damage. The leader removes the member
// from etcd as soon as the quorum can spare it. The member then sets its data
// aside and asks for a seat, as any does that has lost one.

// verdictTimeout is how long a member that cannot read its copy waits to learn whether that is damaged.
const verdictTimeout = time.Minute

var (
	errDamaged = errors.New("this member's copy of the state is damaged")
	// errCompared says that a copy which could not be read is worth another try.
	errCompared = errors.New("this member's copy of the state has been compared with the others'")
)

// holdUnreadable holds the seat of a copy that could not be loaded, until it is known whether that is for damage.
func (s *seat) holdUnreadable(ctx context.Context, f *finder, cause error) error {
	s.Log.Info("cannot read this member's copy of the state; comparing it with the others'", "cause", cause)
	return s.holdWithoutMirror(ctx, f, func(ctx context.Context) error {
		for {
			select {
			case <-s.verifier.damaged.done:
				return errDamaged
			case <-s.verifier.trusted.done: // the value may have been overwritten as the member caught up
				return errCompared
			case <-time.After(verdictTimeout):
				if !s.verifier.disputed() { // in a dispute, the quorum may need this member's vote
					return cause
				}
			case <-s.server.StoppingNotify():
				return errUnseated
			case <-ctx.Done():
				return nil
			}
		}
	})
}

// awaitDamage returns errDamaged, or nil if ctx ends first.
func (s *seat) awaitDamage(ctx context.Context) error {
	select {
	case <-s.verifier.damaged.done:
		return errDamaged
	case <-ctx.Done():
		return nil
	}
}

// holdWithoutMirror checks in with the leader while it runs wait. The member still
// votes, since its log has checksums of its own, but it reads nothing from the
// state, and so learns who leads from the others.
func (s *seat) holdWithoutMirror(ctx context.Context, f *finder, wait func(context.Context) error) error {
	s.seated.Store(nil)
	f.start()
	group, ctx := errgroup.WithContext(ctx)
	group.Go(func() error { return s.checkIn(ctx) })
	group.Go(func() error { return wait(ctx) })
	return group.Wait()
}

// refuseLead passes raft's lead on whenever this member has it, until the member loses its seat.
func (s *seat) refuseLead(ctx context.Context) error {
	for {
		elected := s.server.LeaderChangedNotify()
		if isRaftLeader(s.server) {
			if len(votersOf(s.server)) == 1 {
				s.promoteSuccessor(ctx)
			}
			s.handOver(votersOf(s.server))
		}
		select {
		case <-elected:
		case <-time.After(loop.Beat(ledLook)):
		case <-s.server.StoppingNotify():
			return errUnseated
		case <-ctx.Done():
			return nil
		}
	}
}

// promoteSuccessor gives a lone voter, which its learners have outvoted, a voter to hand over to.
func (s *seat) promoteSuccessor(ctx context.Context) {
	for _, learner := range startedPeers(s.server) {
		attempt, cancel := context.WithTimeout(ctx, verdictTimeout)
		// etcd would promote a dead learner, and lose the quorum. One that gives a hash is up and has caught up.
		_, err := s.fetchHash(attempt, learner, 0)
		if err == nil {
			_, err = s.client.MemberPromote(attempt, uint64(learner.ID))
		}
		cancel()
		if err == nil {
			return
		}
	}
}

// passOnDifferences has each member compare its copy that another has newly found
// to differ, since a member judges only itself. It is called with m.mu held.
func (m *membership) passOnDifferences(previous, report *pb.MemberReport) {
	for _, id := range report.DiffersFrom {
		if !slices.Contains(previous.GetDiffersFrom(), id) {
			m.hearing(id).mustCompare = true
		}
	}
}

// takeCompareOrder reports whether a member is to compare its copy, once for each request.
func (m *membership) takeCompareOrder(id uint64) bool {
	m.mu.Lock()
	defer m.mu.Unlock()
	h := m.hearing(id)
	ordered := h.mustCompare
	h.mustCompare = false
	return ordered
}

// beginRefill removes a damaged member from etcd. A failure is left to the next round.
func (m *membership) beginRefill(ctx context.Context, r roll, damaged member) {
	if !damaged.learner && !m.quorumAnswers(ctx, r.without(damaged.id)) {
		return
	}
	if _, err := m.seat.client.MemberRemove(ctx, damaged.id); err != nil {
		return
	}
	m.mu.Lock()
	m.refilling[damaged.name] = damaged.id
	m.mu.Unlock()
	m.seat.Log.Warn("a member's copy of the state is damaged; filling it afresh", "name", damaged.name)
	m.logEvent("node %s held a damaged copy of the state, and is being filled afresh", damaged.name)
}

// quorumAnswers reports whether most of the voters follow this leader right now.
// A check-in vouches for a member for seconds, in which it may have died.
func (m *membership) quorumAnswers(ctx context.Context, r roll) bool {
	following := 0
	for _, voter := range r.voters(alive) {
		if voter.leader {
			following++
		} else if view, _, _ := m.seat.ask(ctx, nodeAddress(voter.peerURL), false); view.GetLeader() == m.seat.addresses.advertised {
			following++
		}
	}
	return 2*following > len(r.allVoters())
}

// finishRefills takes note of the nodes that hold a new copy, or will get none.
func (m *membership) finishRefills(r roll) {
	joining := slices.ContainsFunc(r, func(one member) bool { return one.name == "" })
	noSeatLeft := r.seatsFree() <= 0 && !joining
	var filled []string
	m.store.View(func(state *store.State) {
		m.mu.Lock()
		defer m.mu.Unlock()
		for name, oldID := range m.refilling {
			i := slices.IndexFunc(r, func(one member) bool { return one.name == name && one.id != oldID })
			switch {
			case i >= 0 && r[i].vigour == alive:
				filled = append(filled, name)
				delete(m.refilling, name)
			case i < 0 && noSeatLeft, state.Node(name) == nil:
				delete(m.refilling, name)
			}
		}
	})
	for _, name := range filled {
		m.logEvent("node %s holds a fresh copy of the state", name)
	}
}
