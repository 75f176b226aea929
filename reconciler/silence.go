package reconciler

import (
	"cmp"
	"slices"
	"time"

	"muster/pb"
	"muster/store"
)

// This file is about allocs whose node falls silent, and comes back.

// track keeps an alloc's intent in step with its node's state. It reports false
// if that ends the alloc.
func (s *survey) track(f *finding, g *groupSurvey, a *store.Alloc) bool {
	n, marked := s.state.Node(a.Placed.Node), a.Intent.GetUnknownUntil()
	switch {
	case n == nil:
		f.stop(a, pb.Intent_node_removed)
		return false
	case a.Ended():
		return false
	case a.Unheard && a.Status == nil, a.Placed.Claim && !a.Claimed() && !n.Ready():
		f.stop(a, pb.Intent_unacknowledged)
		return false
	case n.Ready():
		if marked != nil {
			f.returns = append(f.returns, store.Return{Alloc: store.RefOf(a)})
		}
		return true
	}

	until, lostAfter := pb.AsTime(marked), a.Group().GetDisconnect().GetLostAfter().AsDuration()
	if fence := s.fence(a); !fence.IsZero() {
		until = fence
	} else if marked == nil {
		until = pb.AsTime(n.Record.SilentSince).Add(lostAfter)
	} else if until.After(s.now) && !stillToCome(until, s.now, lostAfter) {
		until, marked = s.now.Add(lostAfter), nil
	}
	if f.due(until, s.now) {
		mayRun := a.Claimed() || a.Group().Exclusive() || g != nil && g.exclusive()
		f.stops = append(f.stops, store.Stop{Alloc: store.RefOf(a), Why: pb.Intent_node_down, MayRun: mayRun})
		return false
	}
	if marked == nil {
		f.unknown = append(f.unknown, store.Unknown{Alloc: store.RefOf(a), Until: until})
	}
	return true
}

// away reports whether an alloc's node is silent.
func (s *survey) away(a *store.Alloc) bool {
	n := s.state.Node(a.Placed.Node)
	return n != nil && !n.Ready()
}

// occupancy says whether a copy that may be running keeps another from starting.
func (s *survey) occupancy(f *finding, g *groupSurvey, id store.SlotID, slot *store.Slot) standing {
	result := empty
	// After a restore, the nodes get a while to tell of copies that the state does not know.
	if g.exclusive() && (s.state.Orphaned(s.job.Key, id) || !f.due(pb.AsTime(s.state.Cluster.GetRestoredAt()).Add(store.RestoreGrace), s.now)) {
		result = stranded
	}
	if a := s.formerCopy(g, id); a != nil && !s.away(a) {
		return vacating
	} else if a != nil {
		result = stranded
	}
	if s.remnantIn(f, g, id) != nil {
		result = stranded
	}
	for _, a := range slot.Allocs {
		switch {
		case s.awaitsFlap(f, g, a):
			result = stranded
		case !a.Assigned() || !g.exclusive() && !a.Group().Exclusive():
		case !s.away(a):
			return vacating
		case !g.replacesSilent() || !f.due(s.fence(a), s.now):
			result = stranded
		case (g.guarded || s.heldBack(g)) && !a.Group().GetDisconnect().GetReplace(): // the version that allows a second copy is not in force yet
			result = stranded
		case a.Wanted() && !s.fence(a).IsZero():
			// It may have been claimed and not begun. Until its loss is on record, a node that came back would start it.
			result = stranded
		}
	}
	return result
}

// fence returns when a silent node will have ended an alloc by itself. The
// node counts from a heartbeat that it sent before the leader found it silent.
func (s *survey) fence(a *store.Alloc) time.Time {
	after := a.Group().StopsAfter()
	if after == 0 {
		return time.Time{}
	}
	return pb.AsTime(s.state.Node(a.Placed.Node).Record.SilentSince).Add(after)
}

// remnantIn returns an alloc of a purged job of this name that may still run in the slot, or nil.
func (s *survey) remnantIn(f *finding, g *groupSurvey, id store.SlotID) *store.Remnant {
	remnants := s.state.RemnantsIn(s.job.Key, id)
	for _, name := range g.formerNames {
		remnants = slices.Concat(remnants, s.state.RemnantsIn(s.job.Key, store.SlotID{Group: name, Index: id.Index}))
	}
	for _, r := range remnants {
		n := s.state.Node(r.Node)
		if n == nil {
			continue
		}
		if n.Ready() || r.StopsAfter == nil || !f.due(pb.AsTime(n.Record.SilentSince).Add(r.StopsAfter.AsDuration()), s.now) {
			return r
		}
	}
	return nil
}

// contest is the one decision among a slot's copies when the node of one is
// back. It returns those that stay: the winner, and a canary that waits.
func (s *survey) contest(f *finding, g *groupSurvey, copies []*store.Alloc) []*store.Alloc {
	isCanary := func(a *store.Alloc) bool {
		return a.Placed.Purpose == pb.Placed_canary && s.heldBack(g) && !s.outdated(g, a)
	}
	rivals := slices.DeleteFunc(slices.Clone(copies), isCanary)
	back := func(a *store.Alloc) bool { return a.State() == pb.Alloc_unknown && !s.away(a) }
	if len(rivals) < 2 || !slices.ContainsFunc(rivals, back) {
		return copies
	}
	// An old copy that works serves until a new one that is starting can take over, as it would from a canary.
	old, next := rivals[0], rivals[1]
	starting := !s.away(next) && !s.outdated(g, next) && next.Status.GetHealth() == pb.Status_undecided
	if len(rivals) == 2 && starting && !s.away(old) && s.outdated(g, old) && available(old) {
		return copies
	}
	slices.SortFunc(rivals, func(a, b *store.Alloc) int {
		order, _ := s.prefer(g, a, b)
		return order
	})
	winner := rivals[0]
	for _, loser := range rivals[1:] {
		_, verdict := s.prefer(g, winner, loser)
		f.stops = append(f.stops, store.Stop{Alloc: store.RefOf(loser), Why: pb.Intent_surplus, Verdict: verdict})
	}
	_, verdict := s.prefer(g, winner, rivals[1])
	f.returns = append(f.returns, store.Return{Alloc: store.RefOf(winner), Verdict: verdict})
	return slices.DeleteFunc(copies, func(a *store.Alloc) bool { return a != winner && !isCanary(a) })
}

// prefer orders two copies, the one to keep first, and says what told them apart.
func (s *survey) prefer(g *groupSurvey, a, b *store.Alloc) (int, pb.Intent_Verdict) {
	// A policy that names a copy outranks health only between two of one version.
	policy := g.spec().Disconnect.Reconcile
	named := policy == pb.Disconnect_keep_original || policy == pb.Disconnect_keep_replacement
	byHealth := !named || s.outdated(g, a) != s.outdated(g, b)
	for _, rule := range []struct {
		verdict pb.Intent_Verdict
		holds   func(*store.Alloc) bool
	}{
		{pb.Intent_in_touch, func(c *store.Alloc) bool { return !s.away(c) }},
		{pb.Intent_already_healthy, func(c *store.Alloc) bool { return byHealth && available(c) }},
		{pb.Intent_current_version, func(c *store.Alloc) bool { return !s.outdated(g, c) }},
		{pb.Intent_already_running, func(c *store.Alloc) bool { return c.Status.GetState() == pb.Status_running }},
		{pb.Intent_not_draining, func(c *store.Alloc) bool { return s.state.Node(c.Placed.Node).Record.Drain == nil }},
	} {
		if first, second := rule.holds(a), rule.holds(b); first && !second {
			return -1, rule.verdict
		} else if second && !first {
			return 1, rule.verdict
		}
	}

	originalFirst := cmp.Compare(a.Placed.Attempt, b.Placed.Attempt)
	var order int
	var verdict pb.Intent_Verdict
	switch policy {
	case pb.Disconnect_keep_original:
		order, verdict = originalFirst, pb.Intent_keep_original
	case pb.Disconnect_keep_replacement:
		order, verdict = -originalFirst, pb.Intent_keep_replacement
	case pb.Disconnect_longest_running:
		order, verdict = endOf(a).Compare(endOf(b)), pb.Intent_longest_running // which for a live alloc is its last start
	default:
		order, verdict = cmp.Compare(b.Placed.Score, a.Placed.Score), pb.Intent_best_score
	}
	if order == 0 {
		return originalFirst, pb.Intent_tie
	}
	return order, verdict
}
