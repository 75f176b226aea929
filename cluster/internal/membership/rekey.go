package membership

import (
	"slices"
	"time"

	"muster/pb"
)

// This file is what a rotation of the keys needs of the members that run etcd.

// restartTimeout is how long the others wait for a member that has been ordered to restart its etcd.
const restartTimeout = 30 * time.Second

// Lacking returns the names of the members whose last report does not pass a test. Those that
// are down are left out, as long as more than half of the voters pass: any later quorum has one of those.
func (m *Manager) Lacking(passes func(*pb.MemberReport) bool) []string {
	list, ownReport := m.list(), m.config.OwnReport()
	m.mu.Lock()
	defer m.mu.Unlock()

	var awaited, down []string
	passing := 0
	for _, entry := range list {
		record := m.recordLocked(entry.id)
		report := record.report
		if entry.leader {
			report = ownReport
		}
		switch {
		case report != nil && passes(report):
			if !entry.learner {
				passing++
			}
		case entry.isUnstarted() || entry.damaged:
		case entry.health == alive || time.Since(record.followedAt) < CheckInTimeout:
			awaited = append(awaited, entry.name)
		case !entry.learner:
			down = append(down, entry.name)
		}
	}
	if passing <= list.voterCount()/2 {
		awaited = append(awaited, down...)
	}
	slices.Sort(awaited)
	return awaited
}

// RestartEtcds has one member after another restart an etcd that trusts an earlier generation, and the leader last.
// It is to be called again and again. It returns the name of the member whose turn it is, or "" once all have had theirs.
func (m *Manager) RestartEtcds(generation uint32) string {
	isCurrent := func(r *pb.MemberReport) bool { return r.GetEtcdKeyGeneration() >= generation }
	list, outdated := m.list(), m.Lacking(isCurrent)
	m.mu.Lock()
	defer m.mu.Unlock()

	if entry, listed := list.byID(m.restart.id); listed && time.Since(m.restart.ordered) < restartTimeout {
		isBack := entry.health == alive && isCurrent(m.recordLocked(entry.id).report)
		if !isBack {
			return entry.name
		}
	}
	if len(outdated) == 0 {
		return ""
	}

	due := list.filter(func(entry member) bool { return entry.health == alive && slices.Contains(outdated, entry.name) })
	if len(due) == 0 {
		return outdated[0] // It has yet to check in with this leader.
	}
	next := due[0]
	if followers := due.without(m.etcd.ID()); len(followers) > 0 {
		next = followers[0]
	}
	m.restart = restartOrder{id: next.id, generation: generation, ordered: time.Now()}
	return next.name
}

// restartOrder says which member is to restart its etcd, unless that trusts the generation already.
type restartOrder struct {
	id         uint64
	generation uint32
	ordered    time.Time
}

func (m *Manager) mustRestart(report *pb.MemberReport) bool {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.restart.id == report.EtcdId && report.EtcdKeyGeneration < m.restart.generation && report.KeyGeneration >= m.restart.generation
}

// mayBeRestartingLocked reports whether a member has been silent for no longer than a restart for new keys takes. m.mu must be held.
func (m *Manager) mayBeRestartingLocked(s *pb.ClusterStatus, list memberList, name string) bool {
	entry, _ := list.find(func(entry member) bool { return entry.name == name })
	return s.Keys.GetRotation() != "" && time.Since(m.recordLocked(entry.id).followedAt) < 2*CheckInTimeout
}
