package membership

import (
	"context"
	"slices"
	"time"

	"muster/internal/auth/caller"
	"muster/internal/server/control"
	"muster/pb"
	"muster/store"
)

// CheckIn takes a member's report, and returns its order. For a standby, it returns only once there is a vacancy.
func (m *Manager) CheckIn(ctx context.Context, report *pb.MemberReport) (*pb.MemberOrder, error) {
	who := caller.Of(ctx)
	if err := m.checkReachable(ctx, who, report); err != nil {
		return nil, err
	}
	if report.EtcdId == 0 {
		return m.awaitVacancy(ctx, who.Node, report)
	}

	list := m.list()
	entry, listed := list.byID(report.EtcdId)
	if !listed {
		return m.orderForUnlisted(ctx, report)
	}

	m.recordReport(report)
	// Run acts at once on whatever the list did not show yet.
	if entry.health != alive || entry.peerURL != report.PeerUrl || entry.damaged != report.Damaged {
		m.wakeRun()
	}
	return &pb.MemberOrder{
		Defragment:  m.grantDefragment(list, report),
		Compare:     m.takeCompareOrder(report.EtcdId),
		RestartEtcd: m.mustRestart(report),
	}, nil
}

// orderForUnlisted answers a member that runs an etcd which is not in the list. The order to leave makes it
// set its data aside, so it is given only by a leader that is current, and not from before a restore.
func (m *Manager) orderForUnlisted(ctx context.Context, report *pb.MemberReport) (*pb.MemberOrder, error) {
	var epoch uint32
	m.store.View(func(state *store.State) { epoch = state.Cluster.Epoch })
	if err := m.store.ConfirmLeadership(ctx); err != nil {
		return nil, control.Status(err)
	}
	return &pb.MemberOrder{Leave: report.Epoch <= epoch && !m.list().has(report.EtcdId)}, nil
}

// recordReport updates the record of a member that is in the list.
func (m *Manager) recordReport(report *pb.MemberReport) {
	m.mu.Lock()
	defer m.mu.Unlock()
	record := m.recordLocked(report.EtcdId)

	// A member judges only itself, so each one that is newly found to differ is told to compare.
	for _, id := range report.DiffersFrom {
		if !slices.Contains(record.report.GetDiffersFrom(), id) {
			m.recordLocked(id).mustCompare = true
		}
	}

	record.report = report
	record.lag = record.committed - min(record.committed, report.AppliedIndex)
	record.committed = m.etcd.CommittedIndex()
	if report.Time != nil { // An earlier release sends none.
		record.clockSkew = time.Until(report.Time.AsTime())
	}
	if report.LeaderId == m.etcd.ID() {
		record.followedAt = time.Now()
	}

	if m.defragmenting == report.EtcdId {
		m.defragmenting = 0
		m.defragmentedAt = time.Now()
	}
}

// takeCompareOrder reports whether a member is to compare its copy. It says so once for each request.
func (m *Manager) takeCompareOrder(id uint64) bool {
	m.mu.Lock()
	defer m.mu.Unlock()
	record := m.recordLocked(id)
	ordered := record.mustCompare
	record.mustCompare = false
	return ordered
}
