package member

import (
	"context"
	"math/rand/v2"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"muster/cluster/internal/authz"
	"muster/cluster/internal/etcdnode"
	"muster/cluster/internal/membership"
	"muster/internal/auth/pki"
	"muster/internal/base/loop"
	"muster/pb"
	"muster/store"
)

// firstCheckInPause doubles up to membership.CheckInInterval. Check-ins are quick at
// first, and after each election, because the leader may be waiting to promote this member.
const firstCheckInPause = 10 * time.Millisecond

// Report returns what the member tells the leader at a check-in. r is nil for a standby.
func (m *Member) Report(r *Replica) *pb.MemberReport {
	// Every member reports these fields, whether or not it runs etcd.
	report := &pb.MemberReport{PeerUrl: m.Addresses.PeerURL.String(), Features: pb.FeatureNames()}
	if r == nil {
		return report
	}

	report.EtcdId = r.Etcd.ID()
	report.LeaderId = r.Etcd.Leader()
	report.AppliedIndex = r.Etcd.AppliedIndex()
	report.Size = r.Etcd.Size()
	report.InUse = r.Etcd.SizeInUse()
	report.Quota = m.Quota

	_, expires := pki.Validity(m.Identity.Credentials().Certificate)
	report.CertificateExpires = pb.Time(expires)
	report.Time = pb.Time(time.Now())

	saved := m.Identity.SavedCredentials()
	report.KeyGeneration = saved.Generation
	if saved.Next != nil {
		report.NextCaHash = pki.Hash(saved.Next.Ca)
	}
	report.EtcdKeyGeneration = m.etcdKeyGeneration.Load()

	r.Verifier.Describe(report)
	if r.Mirror != nil {
		r.Mirror.View(func(state *store.State) { report.Epoch = state.Cluster.GetEpoch() })
	}
	return report
}

// checkIn waits until there is a leader, sends it a report, and returns its order. r is nil for a standby.
func (m *Member) checkIn(ctx context.Context, r *Replica) (*pb.MemberOrder, error) {
	leader, err := m.Tracker.AwaitConn(ctx)
	if err != nil {
		return nil, err
	}

	order, err := pb.NewMembershipClient(leader).CheckIn(ctx, m.Report(r))
	if authz.IsRemovedStatus(err) {
		m.OnRemoved()
	}
	if status.Code(err) == codes.FailedPrecondition {
		m.warnCannotVote.Do(func() { m.Log.Warn("this node cannot vote", "cause", status.Convert(err).Message()) })
	}
	return order, err
}

// awaitVacancy checks in as a standby. It returns the cluster to join, or "" if ctx ends first.
func (m *Member) awaitVacancy(ctx context.Context) (initialCluster string) {
	for {
		order, err := m.checkIn(ctx, nil)
		if err == nil {
			return order.InitialCluster
		}
		if !loop.Sleep(ctx, 100*time.Millisecond+rand.N(400*time.Millisecond)) {
			return ""
		}
	}
}

// checkInLoop reports to the leader and obeys its orders, until ctx ends or the order is to leave etcd or restart it.
func (m *Member) checkInLoop(ctx context.Context, r *Replica) error {
	pause := firstCheckInPause
	for {
		if _, err := m.Tracker.AwaitConn(ctx); err != nil {
			return nil // It fails only when ctx ends.
		}
		_, leaderChanged := m.Tracker.Get()

		callCtx, cancel := context.WithTimeout(ctx, membership.CheckInTimeout)
		order, _ := m.checkIn(callCtx, r) // With no answer, there is no order to obey.
		cancel()

		if order.GetLeave() {
			return errLeftEtcd
		}
		if order.GetRestartEtcd() {
			return errNewKeys
		}
		if order.GetDefragment() {
			m.defragment(r.Etcd)
		}
		if order.GetCompare() {
			r.Verifier.CompareSoon()
		}

		select {
		case <-time.After(loop.UntilNextTick(pause)):
		case <-leaderChanged:
			pause = firstCheckInPause
		case <-ctx.Done():
			return nil
		}
		pause = min(2*pause, membership.CheckInInterval)
	}
}

func (m *Member) defragment(etcd *etcdnode.Server) {
	sizeBefore := etcd.Size()
	began := time.Now()
	if err := etcd.Defragment(); err != nil {
		m.Log.Warn("cannot defragment the database", "error", err)
		return
	}
	m.Log.Debug("defragmented the database", "from", sizeBefore, "to", etcd.Size(), "took", time.Since(began))
}
