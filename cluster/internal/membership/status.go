package membership

import (
	"cmp"
	"math"
	"slices"

	"muster/cluster/internal/etcdnode"
	"muster/pb"
)

// Tolerance returns how many failures a cluster of that many members can take, once the
// voters have come to rest at the largest odd number that there are members and room for.
func (m *Manager) Tolerance(members int) int { return max(0, min(members, etcdnode.MaxMembers)-1) / 2 }

// Describe adds the members to a status, and what is wrong with them.
func (m *Manager) Describe(s *pb.ClusterStatus) {
	list := m.list()
	ownReport := m.config.OwnReport()

	s.FailureTolerance = uint32(max(0, list.tolerance()))

	m.mu.Lock()
	defer m.mu.Unlock()
	for _, entry := range list {
		record := m.recordLocked(entry.id)
		report := record.report
		if entry.leader {
			report = ownReport
		}
		s.Members = append(s.Members, describeMember(entry, report, record.lag))
	}
	slices.SortFunc(s.Members, func(a, b *pb.Member) int { return cmp.Compare(a.Name, b.Name) })

	// Causes come before their effects.
	s.Warnings = slices.Concat(
		m.disputeWarningsLocked(list),
		m.damageWarningsLocked(list),
		m.clockWarningsLocked(list),
		m.memberWarningsLocked(s, list),
		quorumWarnings(s, list.voterCount()),
		s.Warnings,
		m.unreachableWarningsLocked(),
	)
}

// describeMember takes a report that may be nil.
func describeMember(entry member, report *pb.MemberReport, lag uint64) *pb.Member {
	return &pb.Member{
		Name:               entry.name,
		PeerUrl:            entry.peerURL,
		Role:               entry.role(),
		Alive:              entry.health == alive,
		Lag:                uint32(lag),
		CertificateExpires: report.GetCertificateExpires(),
		SizeMib:            toMiB(report.GetSize()),
		InUseMib:           toMiB(report.GetInUse()),
		QuotaMib:           toMiB(report.GetQuota()),
	}
}

// toMiB rounds to one decimal place.
func toMiB(bytes int64) float64 { return math.Round(float64(bytes)/(1<<20)*10) / 10 }
