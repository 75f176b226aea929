package member

import (
	"context"
	"time"

	"muster/cluster/internal/leaderconn"
	"muster/cluster/internal/membership"
	"muster/internal/base/loop"
	"muster/pb"
	"muster/store"
)

// These say how often raft is asked who leads, while someone does and while no one
// does. etcd announces a new leader, but not that a partition has taken leadership away.
const (
	pollWithLeader    = 500 * time.Millisecond
	pollWithoutLeader = 100 * time.Millisecond
)

// Leadership is one period in which this node leads the cluster. It is not raft's
// term: a node may begin and end several while raft has it as leader.
type Leadership interface {
	leaderconn.Handler
	// Done is closed when the leadership is over, for example because a part of it has failed.
	Done() <-chan struct{}
	// End ends the leadership if it is not over, and waits for all its parts.
	End()
}

func isOver(l Leadership) bool {
	select {
	case <-l.Done():
		return true
	default:
		return false
	}
}

// followRaft leads while this member is raft's leader and its copy of the state is trusted, and
// keeps the Tracker pointed at whoever leads. If its etcd knows no leader for long, or is stalled, it starts the Finder.
func (m *Member) followRaft(ctx context.Context, r *Replica) error {
	var leadership Leadership // nil unless this node leads
	stepDown := func() {
		if leadership != nil {
			m.Tracker.Clear()
			leadership.End()
			leadership = nil
		}
	}
	defer stepDown()

	leaderSeenAt := time.Now()
	suspect := false // another node has claimed to lead, and this etcd has yet to show that it keeps up
	for {
		elected := r.Etcd.LeaderChanged()
		suspect = suspect && !r.Etcd.IsCurrent(ctx)
		raftLeader := r.Etcd.Leader()
		if suspect {
			raftLeader = 0
			leaderSeenAt = time.Time{}
		}
		isRaftLeader := raftLeader == r.Etcd.ID()

		if !isRaftLeader {
			stepDown()
		}
		if leadership != nil && isOver(leadership) {
			stepDown()
		}

		var trusted <-chan struct{} // nil once the copy is trusted
		if !r.Verifier.IsTrusted() {
			trusted = r.Verifier.Trusted()
		} else if isRaftLeader && leadership == nil {
			r.Etcd.EnsureClusterVersion()
			leadership = m.Lead(ctx, r)
		}

		var record *pb.LeaderRecord
		var cluster *pb.ClusterRecord
		stateChanged := r.Mirror.View(func(state *store.State) {
			record = state.Leader
			cluster = state.Cluster
			m.OnKeyState(state.Rotation.Keys)
		})
		restoredElsewhere := cluster != nil && cluster.Epoch < m.Tracker.Epoch()
		if restoredElsewhere {
			return errLeftEtcd
		}

		view := &pb.LeaderView{Members: membership.Addresses(r.Etcd, r.Mirror), Epoch: cluster.GetEpoch()}
		// Another node leads once raft has elected it and it has written its record.
		anotherLeads := !isRaftLeader && raftLeader != 0 && record.GetEtcdId() == raftLeader
		var leadershipOver <-chan struct{}
		if leadership != nil {
			view.Leader = m.Addresses.Advertised
			leadershipOver = leadership.Done()
		} else if anotherLeads {
			view.Leader = record.GetAddress()
		}

		poll := pollWithoutLeader
		if view.Leader == "" {
			m.trackNoLeader(view, time.Since(leaderSeenAt))
		} else {
			m.trackLeader(view, leadership)
			leaderSeenAt = time.Now()
			poll = pollWithLeader
			stateChanged = nil // The next poll is soon enough for a change to the members' addresses.
		}

		select {
		case <-stateChanged:
		case <-elected:
		case <-m.Tracker.Disputed():
			suspect = true
		case <-trusted:
		case <-leadershipOver:
		case <-time.After(loop.UntilNextTick(poll)):
		case <-r.Etcd.Stopping():
			return errLeftEtcd
		case <-ctx.Done():
			return nil
		}
	}
}

// trackLeader publishes a view that has a leader. leadership is nil unless that is this node.
func (m *Member) trackLeader(view *pb.LeaderView, leadership Leadership) {
	m.Finder.Stop()
	if leadership != nil {
		m.Tracker.SetLocal(view, leadership, m.Addresses.Local)
	} else {
		m.Tracker.SetRemote(view)
	}
	m.Identity.SetMembers(view.Members)
}

// trackNoLeader publishes a view that has had no leader for the given time. Once
// that is longer than an election takes, it leaves the Tracker to the Finder.
func (m *Member) trackNoLeader(view *pb.LeaderView, elapsed time.Duration) {
	if elapsed > leaderconn.ElectionTimeout {
		m.Finder.Start()
	}
	if !m.Finder.IsRunning() {
		m.Tracker.SetRemote(view)
	}
}
