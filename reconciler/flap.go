package reconciler

import (
	"time"

	"muster/pb"
	"muster/store"
)

// This file is about a node that keeps falling silent. Its work would be
// replaced and taken back each time, so it is replaced once, for good.

// flapWait is how long the work of such a node waits for it, if the job always keeps the original.
const flapWait = time.Minute

func (s *survey) flapping(a *store.Alloc) bool { return s.state.Node(a.Placed.Node).Record.Flapping }

// leaveFlappingNode hands a slot over from an original on a flapping node to its
// replacement, once that is as good. It returns the copies that are left to assess.
func (s *survey) leaveFlappingNode(f *finding, g *groupSurvey, copies []*store.Alloc) []*store.Alloc {
	if len(copies) != 2 || g.spec().Disconnect.Reconcile == pb.Disconnect_keep_original {
		return copies
	}
	original, replacement := copies[0], copies[1]
	steady := !s.away(replacement) && !s.flapping(replacement)
	switch {
	case !s.flapping(original) || s.away(original) || !steady || replacement.Placed.Purpose != pb.Placed_no_purpose:
		return copies
	case available(replacement) || !original.Serving():
		f.stops = append(f.stops, store.Stop{Alloc: store.RefOf(original), Why: pb.Intent_surplus, Verdict: pb.Intent_not_flapping})
		return copies[1:]
	case replacement.Status.GetHealth() == pb.Status_undecided:
		return copies[:1] // both run until the replacement has its verdict
	}
	return copies
}

// awaitsFlap reports whether a slot waits for an alloc on a flapping node, since a replacement would only be stopped again.
func (s *survey) awaitsFlap(f *finding, g *groupSurvey, a *store.Alloc) bool {
	if !a.Wanted() || !s.away(a) || !s.flapping(a) || g.spec().Disconnect.Reconcile != pb.Disconnect_keep_original {
		return false
	}
	until := pb.AsTime(s.state.Node(a.Placed.Node).Record.SilentSince).Add(flapWait)
	return !f.due(until, s.now)
}
