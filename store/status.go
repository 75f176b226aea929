package store

import (
	"slices"

	"google.golang.org/protobuf/proto"

	"muster/pb"
)

// StatusReport is what a node says of one alloc.
type StatusReport struct {
	Node   string
	Alloc  string
	Status *pb.Status
}

// PutStatuses commits reports in one transaction. Of several for one alloc, the
// last counts. It passes over a report that says nothing new, follows the
// alloc's end, or is about an alloc that is gone or is another node's. A claim
// is granted only while the alloc is wanted, and then for good. The end of a
// remnant deletes it.
func (s *Store) PutStatuses(reports []StatusReport) error {
	return s.update(s.ctx, func(state *State, t *txn) error {
		state.putStatuses(t, reports)
		return nil
	})
}

func (s *State) putStatuses(t *txn, reports []StatusReport) {
	seen := Set[string]{}
	for _, r := range slices.Backward(reports) {
		if remnant := s.remnants[r.Alloc]; remnant != nil && remnant.Node == r.Node && r.Status.Ended() {
			t.delete(remnant.Job.item(remnantKind, remnant.ID))
		}
		a := s.Alloc(r.Alloc)
		if a == nil || a.Placed.Node != r.Node || seen.Has(a.ID) {
			continue
		}
		seen.Add(a.ID)
		t.putStatus(a, r.Status)
	}
}

func (t *txn) putStatus(a *Alloc, status *pb.Status) {
	if status == nil || a.Status.Ended() {
		return
	}
	asksForClaim := status.Claimed && !a.Claimed()
	grantsClaim := asksForClaim && a.Wanted() && a.State() != pb.Alloc_unknown
	if claimed := a.Claimed() || grantsClaim; claimed != status.Claimed {
		status = proto.CloneOf(status)
		status.Claimed = claimed
	}
	if proto.Equal(a.Status, status) {
		return
	}

	job := a.Job.Key
	t.require(job.item(placedKind, a.ID), anyRevision)
	if asksForClaim {
		// A claim compares the intent and a take-back compares the status, so only one of the two commits.
		t.require(job.item(intentKind, a.ID), a.intentRevision)
	}
	t.put(job.item(statusKind, a.ID), status)
}
