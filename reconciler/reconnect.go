package reconciler

import (
	"cmp"
	"slices"

	"muster/pb"
	"muster/store"
)

// This file decides which copy of a slot stays when a silent node is back, and its alloc has
// been replaced meanwhile.

// resolveDuplicates makes one decision among all of a slot's copies, if the node of one has
// just come back. It returns the copies that stay: the winner, and any canary that waits.
func (d *slotDiffer) resolveDuplicates(copies []*store.Alloc) []*store.Alloc {
	rivals := slices.DeleteFunc(slices.Clone(copies), d.isWaitingCanary)
	isBack := func(a *store.Alloc) bool { return a.State() == pb.Alloc_unknown && !d.onSilentNode(a) }
	if len(rivals) < 2 || !slices.ContainsFunc(rivals, isBack) {
		return copies
	}
	if len(rivals) == 2 && d.servesUntilTakeover(rivals[0], rivals[1]) {
		return copies
	}

	slices.SortFunc(rivals, func(a, b *store.Alloc) int {
		order, _ := d.compareCopies(a, b)
		return order
	})
	winner, losers := rivals[0], rivals[1:]
	for _, loser := range losers {
		_, verdict := d.compareCopies(winner, loser)
		d.stopSurplus(loser, verdict)
	}
	_, verdict := d.compareCopies(winner, losers[0])
	d.diff.returns = append(d.diff.returns, store.Reconnect{Alloc: store.AllocRefOf(winner), Verdict: verdict})

	return slices.DeleteFunc(copies, func(a *store.Alloc) bool { return a != winner && !d.isWaitingCanary(a) })
}

// stopSurplus stops a copy because another is kept, and records what decided between them.
func (d *slotDiffer) stopSurplus(a *store.Alloc, verdict pb.Intent_Verdict) {
	d.diff.stops = append(d.diff.stops, store.Stop{Alloc: store.AllocRefOf(a), Why: pb.Intent_surplus, Verdict: verdict})
}

// isWaitingCanary reports whether an alloc is a canary of a rollout that is held, and so is meant
// to be a second copy.
func (d *slotDiffer) isWaitingCanary(a *store.Alloc) bool {
	return a.Placed.Purpose == pb.Placed_canary && d.rolloutHeld(d.group) && !d.outdated(d.group, a)
}

// servesUntilTakeover reports whether old is an outdated copy that works, and next an
// up-to-date one that is starting. Then both stay until next can take over, as a canary would.
func (d *slotDiffer) servesUntilTakeover(old, next *store.Alloc) bool {
	oldWorks := !d.onSilentNode(old) && d.outdated(d.group, old) && available(old)
	nextStarts := !d.onSilentNode(next) && !d.outdated(d.group, next) && next.Status.GetHealth() == pb.Status_undecided
	return oldWorks && nextStarts
}

// compareCopies orders two copies with the one to keep first, and says what told them apart.
func (d *slotDiffer) compareCopies(a, b *store.Alloc) (int, pb.Intent_Verdict) {
	// A policy that names the copy to keep outranks health, but only between two
	// copies of one version.
	policy := d.group.spec().Disconnect.Reconcile
	namesCopy := policy == pb.Disconnect_keep_original || policy == pb.Disconnect_keep_replacement
	healthCounts := !namesCopy || d.outdated(d.group, a) != d.outdated(d.group, b)

	// The first of these that holds for only one of the two decides for that one.
	rules := []struct {
		verdict pb.Intent_Verdict
		holds   func(*store.Alloc) bool
	}{
		{verdict: pb.Intent_in_touch, holds: func(c *store.Alloc) bool { return !d.onSilentNode(c) }},
		{verdict: pb.Intent_already_healthy, holds: func(c *store.Alloc) bool { return healthCounts && available(c) }},
		{verdict: pb.Intent_current_version, holds: func(c *store.Alloc) bool { return !d.outdated(d.group, c) }},
		{verdict: pb.Intent_already_running, holds: reportedRunning},
		{verdict: pb.Intent_not_draining, holds: func(c *store.Alloc) bool { return d.drainOf(c) == nil }},
	}
	for _, rule := range rules {
		forA, forB := rule.holds(a), rule.holds(b)
		switch {
		case forA && !forB:
			return -1, rule.verdict
		case forB && !forA:
			return 1, rule.verdict
		}
	}

	if order, verdict := compareByPolicy(policy, a, b); order != 0 {
		return order, verdict
	}
	return originalFirst(a, b), pb.Intent_tie
}

// compareByPolicy orders two copies by the reconcile setting of their disconnect block.
func compareByPolicy(policy pb.Disconnect_Reconcile, a, b *store.Alloc) (int, pb.Intent_Verdict) {
	switch policy {
	case pb.Disconnect_keep_original:
		return originalFirst(a, b), pb.Intent_keep_original
	case pb.Disconnect_keep_replacement:
		return originalFirst(b, a), pb.Intent_keep_replacement
	case pb.Disconnect_longest_running:
		return lastTransition(a).Compare(lastTransition(b)), pb.Intent_longest_running
	default:
		return cmp.Compare(b.Placed.Score, a.Placed.Score), pb.Intent_best_score
	}
}

func reportedRunning(a *store.Alloc) bool { return a.Status.GetState() == pb.Status_running }

func originalFirst(a, b *store.Alloc) int { return cmp.Compare(a.Placed.Attempt, b.Placed.Attempt) }
