package membership

import (
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"muster/cluster/internal/etcdnode"
	"muster/cluster/internal/identity"
	"muster/internal/base/textfmt"
	"muster/pb"
)

// Past these limits, the status has a warning.
const (
	// maxLag is in raft entries.
	maxLag = 1000
	// maxQuotaUse is a fraction of the quota.
	maxQuotaUse = 0.8
	// maxClockSkew is well short of the day at which new certificates begin to be refused.
	maxClockSkew = time.Hour
)

// The methods in this file are called with m.mu held.

// disputeWarningsLocked tells of copies of the state that differ, with no majority for either.
func (m *Manager) disputeWarningsLocked(list memberList) []*pb.Warning {
	inDispute := map[string]bool{}
	undamaged := list.undamaged()
	for _, entry := range undamaged {
		report := m.recordLocked(entry.id).report
		for _, other := range undamaged {
			if report.GetDisputed() && slices.Contains(report.DiffersFrom, other.id) {
				inDispute[entry.name] = true
				inDispute[other.name] = true
			}
		}
	}
	if len(inDispute) == 0 {
		return nil
	}

	names := strings.Join(slices.Sorted(maps.Keys(inDispute)), ", ")
	return []*pb.Warning{{
		Kind:    pb.Problem_etcd_member,
		Problem: fmt.Sprintf("the copies of the state on nodes %s differ, and no majority says which is right", names),
		Cure: "start the members that are down, which settles it; or compare the copies with etcdctl, " +
			"then to keep the leader's, restart the other node with its etcd directory moved away, " +
			"or to keep another, stop the members and run `muster cluster recover` there",
	}}
}

// damageWarningsLocked tells of copies that have been outvoted, until they are replaced.
func (m *Manager) damageWarningsLocked(list memberList) []*pb.Warning {
	var warnings []*pb.Warning
	for _, entry := range list.filter(member.isDamaged) {
		warnings = append(warnings, &pb.Warning{
			Kind:    pb.Problem_etcd_member,
			Node:    entry.name,
			Problem: fmt.Sprintf("node %s holds a damaged copy of the state, and will not lead", entry.name),
			Cure:    "it is filled afresh as soon as the quorum can spare it, so start any voter that is down",
		})
	}
	for _, name := range slices.Sorted(maps.Keys(m.refilling)) {
		warnings = append(warnings, &pb.Warning{
			Kind:    pb.Problem_etcd_member,
			Node:    name,
			Problem: fmt.Sprintf("node %s held a damaged copy of the state, and is being filled afresh", name),
			Cure:    "check its disk and memory; the damaged copy is kept in etcd" + etcdnode.DamagedSuffix + " in its data directory",
		})
	}
	return warnings
}

// clockWarningsLocked tells of clocks that disagree with the leader's.
func (m *Manager) clockWarningsLocked(list memberList) []*pb.Warning {
	var warnings []*pb.Warning
	for _, name := range slices.Sorted(maps.Keys(m.lockedOut)) {
		warnings = append(warnings, &pb.Warning{
			Kind:    pb.Problem_clock,
			Node:    name,
			Problem: fmt.Sprintf("node %s is up, but its clock and the leader's disagree on whether a certificate is valid", name),
			Cure:    identity.ClockAdvice,
		})
	}

	for _, entry := range list {
		skew := m.recordLocked(entry.id).clockSkew
		if entry.health != alive || skew.Abs() <= maxClockSkew {
			continue
		}
		direction := "ahead of"
		if skew < 0 {
			direction = "behind"
		}
		warnings = append(warnings, &pb.Warning{
			Kind:    pb.Problem_clock,
			Node:    entry.name,
			Problem: fmt.Sprintf("the clock of node %s is %s %s the leader's", entry.name, textfmt.CoarseDuration(skew.Abs()), direction),
			Cure:    identity.ClockAdvice,
		})
	}
	return warnings
}

// unreachableWarningsLocked tells of members that check in, and that the leader cannot call.
func (m *Manager) unreachableWarningsLocked() []*pb.Warning {
	var warnings []*pb.Warning
	for _, name := range slices.Sorted(maps.Keys(m.unreached)) {
		if m.lockedOut[name] {
			continue // A warning about its clock gives the cause.
		}
		warnings = append(warnings, &pb.Warning{
			Kind:    pb.Problem_etcd_member,
			Node:    name,
			Problem: fmt.Sprintf("node %s cannot be reached at %s, and so cannot vote", name, m.unreached[name]),
			Cure:    "open that port, or restart the node with another --listen or --advertise",
		})
	}
	return warnings
}

// memberWarningsLocked gives the worst problem of each member in a status.
func (m *Manager) memberWarningsLocked(s *pb.ClusterStatus, list memberList) []*pb.Warning {
	var warnings []*pb.Warning
	for _, entry := range s.Members {
		if m.lockedOut[entry.Name] {
			continue // A warning about its clock gives the cause.
		}
		if !entry.Alive && m.mayBeRestartingLocked(s, list, entry.Name) {
			continue
		}
		if warning := memberWarning(s, entry); warning != nil {
			warnings = append(warnings, warning)
		}
	}
	return warnings
}

// memberWarning returns nil if nothing is wrong with the member.
func memberWarning(s *pb.ClusterStatus, entry *pb.Member) *pb.Warning {
	switch {
	case entry.Name == "":
		return &pb.Warning{
			Problem: fmt.Sprintf("the node at %s is taking a seat in etcd", entry.PeerUrl),
			Cure:    "if this lasts, open that port between the members",
		}
	case !entry.Alive:
		return &pb.Warning{
			Kind:    pb.Problem_etcd_member,
			Node:    entry.Name,
			Problem: fmt.Sprintf("the etcd of node %s does not answer", entry.Name),
			Cure:    fmt.Sprintf("start it, and check that its port %s can be reached; %s", entry.PeerUrl, replacementAdvice(s, entry.Name)),
		}
	case entry.Lag > maxLag:
		return &pb.Warning{
			Kind:    pb.Problem_etcd_member,
			Node:    entry.Name,
			Problem: fmt.Sprintf("node %s is %d changes behind", entry.Name, entry.Lag),
			Cure:    "check its disk and its network",
		}
	case entry.Name == s.Leader && entry.InUseMib > maxQuotaUse*entry.QuotaMib:
		return &pb.Warning{
			Kind: pb.Problem_database,
			Problem: fmt.Sprintf("the database holds %.0f of its %.0f MiB, past which it takes no new work",
				entry.InUseMib, entry.QuotaMib),
			Cure: "purge jobs that are not needed, lower keep_versions or keep_runs, or restart the members with a larger --quota",
		}
	case entry.CertificateExpires.AsTime().Before(time.Now()):
		return &pb.Warning{
			Kind:    pb.Problem_certificate,
			Node:    entry.Name,
			Problem: fmt.Sprintf("the certificate of node %s has expired", entry.Name),
			Cure:    "set its clock",
		}
	default:
		return nil
	}
}

// replacementAdvice says what becomes of the seat of a member that stays dead.
func replacementAdvice(s *pb.ClusterStatus, node string) string {
	if s.StandbysReady == 0 {
		return fmt.Sprintf("no standby is ready to take its seat, so if it is gone for good, "+
			"join another member and run `muster node remove %s`", node)
	}
	return fmt.Sprintf("a standby takes its seat after %s, or now with `muster node remove %s`",
		textfmt.Duration(s.Settings.ReplaceMemberAfter.AsDuration()), node)
}

// quorumWarnings tells of a cluster that cannot take another failure.
func quorumWarnings(s *pb.ClusterStatus, voters int) []*pb.Warning {
	if s.FailureTolerance > 0 {
		return nil
	}
	if voters == 1 {
		missing := textfmt.Count(max(1, 3-len(s.Members)), "more member")
		return []*pb.Warning{{
			Problem: "the cluster has one voter, and stops if that one does",
			Cure:    fmt.Sprintf("join %s, and meanwhile keep a `muster cluster backup`", missing),
			Advice:  true,
		}}
	}
	return []*pb.Warning{{
		Kind:    pb.Problem_quorum,
		Problem: "one more failure would cost the quorum",
		Cure:    "join more members, or bring back any voter that is down",
	}}
}
