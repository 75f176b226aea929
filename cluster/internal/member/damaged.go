package member

import (
	"context"
	"errors"
	"time"

	"golang.org/x/sync/errgroup"

	"muster/cluster/internal/etcdnode"
	"muster/cluster/internal/verify"
	"muster/internal/base/loop"
)

const (
	// verdictTimeout is how long a member that cannot read its copy waits to learn whether that is damaged.
	verdictTimeout = time.Minute
	// promotionTimeout bounds each try of a damaged lone voter to promote a learner.
	promotionTimeout = time.Minute
)

// errCompared says that a copy which could not be read is worth another try.
var errCompared = errors.New("this member's copy of the state has been compared with the others'")

// runDamaged keeps a member with a damaged copy voting until the leader removes it from etcd.
func (m *Member) runDamaged(ctx context.Context, r *Replica) error {
	return m.runWithoutMirror(ctx, r, func(ctx context.Context) error { return m.refuseLeadership(ctx, r.Etcd) })
}

// runUnreadable keeps a member whose copy could not be loaded voting, until it is known whether the copy is damaged.
func (m *Member) runUnreadable(ctx context.Context, r *Replica, loadErr error) error {
	m.Log.Info("cannot read this member's copy of the state; comparing it with the others'", "cause", loadErr)
	return m.runWithoutMirror(ctx, r, func(ctx context.Context) error { return awaitVerdict(ctx, r, loadErr) })
}

// runWithoutMirror checks in with the leader while it runs wait. The member still votes, because its
// log has checksums of its own. But it reads nothing from the state, and so learns who leads from the others.
func (m *Member) runWithoutMirror(ctx context.Context, r *Replica, wait func(context.Context) error) error {
	m.publish(nil)
	m.Finder.Start()

	group, ctx := errgroup.WithContext(ctx)
	group.Go(func() error { return m.checkInLoop(ctx, r) })
	group.Go(func() error { return wait(ctx) })
	return group.Wait()
}

// awaitVerdict returns what the verifier finds out about an unreadable copy, or loadErr if it finds out nothing.
func awaitVerdict(ctx context.Context, r *Replica, loadErr error) error {
	for {
		select {
		case <-r.Verifier.Damaged():
			return verify.ErrDamaged
		case <-r.Verifier.Trusted():
			// The bad value may have been overwritten as the member caught up.
			return errCompared
		case <-time.After(verdictTimeout):
			// In a dispute the member stays, because the quorum may need its vote.
			if !r.Verifier.IsDisputed() {
				return loadErr
			}
		case <-r.Etcd.Stopping():
			return errLeftEtcd
		case <-ctx.Done():
			return nil
		}
	}
}

// refuseLeadership passes raft's leadership on whenever this member has it, until the member is removed from etcd.
func (m *Member) refuseLeadership(ctx context.Context, etcd *etcdnode.Server) error {
	for {
		elected := etcd.LeaderChanged()
		if etcd.IsLeader() {
			if len(etcd.Voters()) == 1 {
				m.promoteSuccessor(ctx, etcd)
			}
			etcd.TransferLeadership(etcd.Voters())
		}

		select {
		case <-elected:
		case <-time.After(loop.UntilNextTick(pollWithLeader)):
		case <-etcd.Stopping():
			return errLeftEtcd
		case <-ctx.Done():
			return nil
		}
	}
}

// promoteSuccessor gives a lone voter, which its learners have outvoted, a voter to hand over to.
func (m *Member) promoteSuccessor(ctx context.Context, etcd *etcdnode.Server) {
	for _, learner := range etcd.StartedPeers() {
		if err := m.promoteIfUp(ctx, etcd, learner); err == nil {
			return
		}
	}
}

func (m *Member) promoteIfUp(ctx context.Context, etcd *etcdnode.Server, learner etcdnode.Member) error {
	ctx, cancel := context.WithTimeout(ctx, promotionTimeout)
	defer cancel()

	// etcd would promote a dead learner, and lose the quorum. One that gives a hash is up and has caught up.
	if _, err := verify.FetchHash(ctx, m.Dialer, learner, 0); err != nil {
		return err
	}
	_, err := etcd.Client().MemberPromote(ctx, learner.ID)
	return err
}
