package membership

import (
	"slices"
	"time"

	"muster/pb"
)

// isFragmented reports whether most of a member's database file is free, and that much is worth having back.
func isFragmented(report *pb.MemberReport) bool {
	free := report.GetSize() - report.GetInUse()
	worthwhile := min(report.GetQuota()/4, 64<<20)
	return free > max(report.GetInUse(), worthwhile)
}

// grantDefragment reports whether the member that sent a report is to defragment now. A member
// writes nothing meanwhile, so a leader of several voters first hands raft's leadership over.
func (m *Manager) grantDefragment(list memberList, report *pb.MemberReport) bool {
	if !isFragmented(report) {
		return false
	}
	voters := list.voters(alive)
	isLeaderOfSeveral := report.EtcdId == m.etcd.ID() && len(voters) != 1
	if !isLeaderOfSeveral {
		return m.reserveDefragment(list, report.EtcdId)
	}

	if m.isLeadersTurnToDefragment(list) {
		m.transferLeadership(voters)
	}
	return false
}

// reserveDefragment makes a member the one that defragments, if one may, and reports whether it did.
func (m *Manager) reserveDefragment(list memberList, id uint64) bool {
	m.mu.Lock()
	defer m.mu.Unlock()
	if !m.mayDefragmentLocked(list) {
		return false
	}
	m.defragmenting = id
	return true
}

// isLeadersTurnToDefragment has the leader go last, so that its successor need not hand over in turn.
func (m *Manager) isLeadersTurnToDefragment(list memberList) bool {
	m.mu.Lock()
	defer m.mu.Unlock()
	if !m.mayDefragmentLocked(list) {
		return false
	}
	others := list.voters(alive).without(m.etcd.ID())
	return !slices.ContainsFunc(others, func(voter member) bool { return isFragmented(m.recordLocked(voter.id).report) })
}

// mayDefragmentLocked allows one member at a time to defragment, with a pause after
// each, and only while all the voters are alive. m.mu must be held.
func (m *Manager) mayDefragmentLocked(list memberList) bool {
	current, listed := list.byID(m.defragmenting)
	inProgress := listed && current.health == alive
	allVotersAlive := len(list.voters(alive)) == list.voterCount()
	return !inProgress && allVotersAlive && time.Since(m.defragmentedAt) >= CheckInTimeout
}
