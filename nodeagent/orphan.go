package nodeagent

import (
	"cmp"
	"slices"

	"muster/nodeagent/internal/allocrunner"
	"muster/pb"
)

// When a cluster is restored to an earlier state, a node may be running allocs that the
// state does not know. Those are orphans. They run on until an operator dismisses them.

// maxOrphans bounds the orphans that a node lists. The rest show as those go.
const maxOrphans = 500

// orphanedBy reports whether an alloc that an update leaves out is to run on all the
// same. last is the stamp of the update before it.
func (e *allocEntry) orphanedBy(update *pb.SetUpdate, last *pb.SetStamp) bool {
	assignment := e.held.Assignment
	if e.runner == nil || slices.Contains(update.Dismiss, assignment.Alloc) {
		return false
	}
	if e.held.Orphan {
		return true
	}

	restored := update.Stamp.Epoch != last.GetEpoch()
	stopping := e.held.Released || assignment.Stop
	// An alloc that still waits for the answer to its claim is stopped, since no leader will give that now.
	return restored && !stopping && allocrunner.ClaimSettled(assignment)
}

// orphans lists the orphans that run, in order of id.
func (s *allocSet) orphans() []*pb.Orphan {
	var orphans []*pb.Orphan
	s.eachLive(func(entry *allocEntry) {
		if entry.held.Orphan {
			alloc := entry.runner.Alloc()
			orphans = append(orphans, &pb.Orphan{Alloc: alloc.ID(), Namespace: alloc.Job.Namespace, Job: alloc.Job.Name, Placed: alloc.Placed})
		}
	})
	slices.SortFunc(orphans, func(a, b *pb.Orphan) int { return cmp.Compare(a.Alloc, b.Alloc) })
	return orphans[:min(len(orphans), maxOrphans)]
}
