package health

import (
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"muster/internal/base/textfmt"
	"muster/internal/health/problem"
	"muster/pb"
	"muster/store"
)

// authorityWarning is how long before its expiry the cluster's authority is a problem.
const authorityWarning = 180 * 24 * time.Hour

// Node returns a node's problems, the worst first.
func (j Judge) Node(n *store.Node) []*pb.Problem {
	problems := j.Network(n)
	add := func(kind pb.Problem_Kind, summary, cause, cure string) *pb.Problem {
		p := nodeProblem(n, kind, summary, cause, cure)
		problems = append(problems, p)
		return p
	}

	record := n.Record
	if !n.Ready() {
		p := add(pb.Problem_node_down, "is "+record.State.String(), record.Cause,
			"start its agent, or if it is gone for good, run `muster node remove "+n.Name+"`")
		p.Since = record.SilentSince
		// One that is about to open its first session, or was emptied to be turned off, is missed by nothing.
		isJoining := !n.HasInfo() && record.State != pb.NodeRecord_down && record.SilentSince == nil
		if isJoining || n.Drained() && record.Role == pb.NodeRecord_worker {
			p.Severity = pb.Problem_notice
		}
	} else if record.Flapping {
		p := add(pb.Problem_flapping_node, "keeps falling silent", "work prefers other nodes meanwhile", "check its network and its load")
		p.Since = record.BackSince
	}

	if record.DiskPressure != "" {
		cure := "free some of its disk"
		if record.DiskPressure == pb.DiskStalled {
			cure = "look for the disk's fault in the node's kernel log"
		}
		add(pb.Problem_disk, "takes no new work", record.DiskPressure, cure)
	}
	if record.RenewalFailure != "" {
		add(pb.Problem_certificate, "cannot renew its certificate", record.RenewalFailure,
			"mend that before the certificate expires; the node tries again by itself")
	}
	if holdups := DrainHoldups(n); len(holdups) > 0 {
		p := add(pb.Problem_held_drain, "cannot finish its drain yet", strings.Join(holdups, "; "),
			"give that work what it waits for, or end the drain with `muster node undrain "+n.Name+"`")
		p.Since = record.Drain.Began
		if len(holdups) > 1 {
			p.Details = holdups
		}
	}
	if len(record.Orphans) > 0 {
		var orphans []string
		for _, o := range record.Orphans {
			orphans = append(orphans, fmt.Sprintf("%.8s of %s", o.Alloc, o.Job))
		}
		p := add(pb.Problem_orphans, "runs "+textfmt.Count(len(orphans), "orphan")+" from before the restore",
			textfmt.JoinFirst(orphans, 10), "submit their jobs again, and end each with `muster alloc stop ALLOC`")
		p.Since = j.State.Cluster.GetRestoredAt()
	}
	if IsOutdated(j.State, n) {
		add(pb.Problem_etcd_member, "is too old to hold the cluster's data", "it lacks "+
			strings.Join(j.State.FeaturesMissingFrom(record.Info.Features), ", "), "upgrade it")
	}
	return j.finish(problems, j.State.ToldProblems())
}

// IsOutdated reports whether a node is a member that lacks a feature which the stored records use.
func IsOutdated(state *store.State, n *store.Node) bool {
	isMember := n.Record.Role != pb.NodeRecord_worker
	return isMember && n.HasInfo() && len(state.FeaturesMissingFrom(n.Record.Info.Features)) > 0
}

// Cluster returns the problems of etcd, of clocks and of the authority, the worst first.
func (j Judge) Cluster(status *pb.ClusterStatus) []*pb.Problem {
	var problems []*pb.Problem
	for _, w := range status.Warnings {
		// Of a node that is down, it is no news that its etcd does not answer.
		node := j.State.Node(w.Node)
		followsFromSilence := w.Kind == pb.Problem_etcd_member && node != nil && !node.Ready()
		if w.Kind == pb.Problem_no_kind || followsFromSilence {
			continue
		}
		problems = append(problems, &pb.Problem{
			Kind:     w.Kind,
			Severity: pb.Problem_warning,
			Node:     w.Node,
			Summary:  clusterSummaries[w.Kind],
			Cause:    w.Problem,
			Cure:     w.Cure,
			Link:     problem.Path("nodes"),
		})
	}

	if expires := pb.AsTime(status.CaExpires); !expires.IsZero() && expires.Sub(j.Now) < authorityWarning {
		problems = append(problems, &pb.Problem{
			Kind:     pb.Problem_certificate,
			Severity: pb.Problem_critical,
			Summary:  "the cluster's authority is running out",
			Cause:    "its certificate is valid until " + expires.UTC().Format(time.DateOnly),
			Cure:     "move the jobs to a new cluster before then",
			Since:    pb.Time(expires.Add(-authorityWarning)),
			Link:     problem.Path("nodes"),
		})
	}
	return j.finish(problems, j.State.ToldProblems())
}

var clusterSummaries = map[pb.Problem_Kind]string{
	pb.Problem_etcd_member: "a member of etcd is not well",
	pb.Problem_quorum:      "the quorum is at risk",
	pb.Problem_database:    "the database is nearly full",
	pb.Problem_clock:       "a clock is wrong",
	pb.Problem_certificate: "a certificate is not valid",
}

// DrainHoldups says what a node's drain waits for, other than successors that are starting.
func DrainHoldups(n *store.Node) []string {
	if n.Record.Drain == nil || len(n.Assigned) == 0 {
		return nil
	}
	if !n.Ready() {
		return []string{fmt.Sprintf("node %s is %s; its tasks stop when it is back", n.Name, n.Record.State)}
	}

	holdups := store.Set[string]{}
	seen := store.Set[*store.Job]{}
	for _, a := range n.Assigned {
		if !a.Wanted() || a.IsSystem() || seen.Has(a.Job) {
			continue
		}
		seen.Add(a.Job)
		if a.Placed.Run != "" {
			holdups.Add(a.Job.Key.Name + " is batch work, and has until the deadline to finish")
		}
		for _, w := range a.Job.Waiting {
			if holdup := holdupOf(a.Job, w); holdup != "" {
				holdups.Add(holdup)
			}
		}
	}
	return slices.Sorted(maps.Keys(holdups))
}

// holdupOf says how a job's waiting slots keep its allocs from leaving a node, or returns "" if they do not.
func holdupOf(job *store.Job, w *pb.Waiting) string {
	group := job.GroupName(w.Group)
	if w.Kind == pb.Waiting_no_room_to_replace {
		return fmt.Sprintf("%s fits nowhere %s", group, w.Reason)
	}
	if w.Kind == pb.Waiting_pulling {
		return fmt.Sprintf("%s runs on until its images have been pulled: %s", group, w.Reason)
	}
	saysMore := func(other *pb.Waiting) bool {
		return other.Group == w.Group && other.Kind == pb.Waiting_no_room_to_replace
	}
	if w.Kind == pb.Waiting_no_room && w.Run == "" && !slices.ContainsFunc(job.Waiting, saysMore) {
		return fmt.Sprintf("%s has no room for all of its allocs as it is; `muster why %s` explains", group, job.Key.Name)
	}
	return ""
}
