package cluster

import (
	"cmp"
	"encoding/pem"
	"fmt"
	"maps"
	"math"
	"slices"
	"strings"
	"time"

	"muster/internal/auth/pki"
	"muster/internal/base/textfmt"
	"muster/pb"
)

// farBehind is the lag, in raft entries, that is worth a warning.
const farBehind = 1000

// Describe adds the members to a status, and what is wrong with them.
func (m *membership) Describe(s *pb.ClusterStatus) {
	r := m.roll()
	_, caExpires := pki.Validity(m.seat.identity.credentials().Ca)
	s.FailureTolerance, s.CaExpires = uint32(max(0, r.tolerance())), pb.Time(caExpires)
	s.Ca = string(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: m.seat.identity.credentials().Ca}))
	mib := func(bytes int64) float64 { return math.Round(float64(bytes)/(1<<20)*10) / 10 }
	own := m.seat.condition()
	m.mu.Lock()
	for _, one := range r {
		h := m.hearing(one.id)
		report := h.report
		if one.leader {
			report = own
		}
		s.Members = append(s.Members, &pb.Member{
			Name: one.name, PeerUrl: one.peerURL, Role: one.role(), Alive: one.vigour == alive, Lag: uint32(h.lag), CertificateExpires: report.GetCertificateExpires(),
			SizeMib: mib(report.GetSize()), InUseMib: mib(report.GetInUse()), QuotaMib: mib(report.GetQuota()),
		})
	}
	for _, node := range slices.Sorted(maps.Keys(m.unreached)) {
		if m.lockedOut[node] {
			continue
		}
		s.Warnings = append(s.Warnings, &pb.Warning{
			Problem: fmt.Sprintf("node %s cannot be reached at %s, and so cannot vote", node, m.unreached[node]),
			Cure:    "open that port, or restart the node with another --listen or --advertise",
		})
	}
	causes := slices.Concat(m.copyWarnings(r), m.clockWarnings(r))
	lockedOut := maps.Clone(m.lockedOut)
	m.mu.Unlock()
	slices.SortFunc(s.Members, func(a, b *pb.Member) int { return cmp.Compare(a.Name, b.Name) })
	s.Warnings = slices.Concat(causes, warnings(s, len(r.allVoters()), lockedOut), s.Warnings)
}

// copyWarnings tells of the copies of the state that differ. It is called with m.mu held.
func (m *membership) copyWarnings(r roll) (all []*pb.Warning) {
	inDispute := map[string]bool{}
	sound := slices.DeleteFunc(slices.Clone(r), func(one member) bool { return one.damaged })
	for _, one := range sound {
		report := m.hearing(one.id).report
		for _, other := range sound {
			if report.GetDisputed() && slices.Contains(report.DiffersFrom, other.id) {
				inDispute[one.name], inDispute[other.name] = true, true
			}
		}
	}
	if len(inDispute) > 0 {
		all = append(all, &pb.Warning{
			Problem: fmt.Sprintf("the copies of the state on nodes %s differ, and no majority says which is right", strings.Join(slices.Sorted(maps.Keys(inDispute)), ", ")),
			Cure: "start the members that are down, which settles it; or compare the copies with etcdctl, then to keep the leader's, " +
				"restart the other node with its etcd directory moved away, or to keep another, stop the members and run `muster cluster recover` there",
		})
	}
	for _, one := range r {
		if one.damaged {
			all = append(all, &pb.Warning{
				Problem: fmt.Sprintf("node %s holds a damaged copy of the state, and will not lead", one.name),
				Cure:    "it is filled afresh as soon as the quorum can spare it, so start any voter that is down",
			})
		}
	}
	for _, name := range slices.Sorted(maps.Keys(m.refilling)) {
		all = append(all, &pb.Warning{
			Problem: fmt.Sprintf("node %s held a damaged copy of the state, and is being filled afresh", name),
			Cure:    "check its disk and memory; the damaged copy is kept in etcd" + damagedSuffix + " in its data directory",
		})
	}
	return all
}

func warnings(s *pb.ClusterStatus, voters int, lockedOut map[string]bool) (all []*pb.Warning) {
	warn := func(cure, format string, args ...any) {
		all = append(all, &pb.Warning{Problem: fmt.Sprintf(format, args...), Cure: cure})
	}
	for _, m := range s.Members {
		switch {
		case m.Name == "":
			warn("if this lasts, open that port between the members", "the node at %s is taking a seat in etcd", m.PeerUrl)
		case lockedOut[m.Name]: // clockWarnings has the cause
		case !m.Alive:
			warn(fmt.Sprintf("start it, and check that its port %s can be reached; a standby takes its seat after %s, or now with `muster node remove %s`",
				m.PeerUrl, textfmt.Duration(s.Settings.ReplaceMemberAfter.AsDuration()), m.Name), "the etcd of node %s does not answer", m.Name)
		case m.Lag > farBehind:
			warn("check its disk and its network", "node %s is %d changes behind", m.Name, m.Lag)
		case m.Name == s.Leader && m.InUseMib > 0.8*m.QuotaMib:
			warn("purge jobs that are not needed, lower keep_versions or keep_runs, or restart the members with a larger --quota",
				"the database holds %.0f of its %.0f MiB, past which it takes no new work", m.InUseMib, m.QuotaMib)
		case m.CertificateExpires.AsTime().Before(time.Now()):
			warn("set its clock", "the certificate of node %s has expired", m.Name)
		}
	}
	if s.FailureTolerance == 0 && voters == 1 {
		warn(fmt.Sprintf("join %s, and meanwhile keep a `muster cluster backup`", textfmt.Count(max(1, 3-len(s.Members)), "more member")),
			"the cluster has one voter, and stops if that one does")
		all[len(all)-1].Advice = true
	} else if s.FailureTolerance == 0 {
		warn("join more members, or bring back any voter that is down", "one more failure would cost the quorum")
	}
	return all
}
