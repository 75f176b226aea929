package reconciler

import (
	"cmp"
	"slices"

	"muster/pb"
	"muster/store"
)

// This file moves a service's allocs off drained nodes. A slot gets a successor
// on another node, and its old alloc stops once that is healthy.

// drainState is how far a slot has come in leaving a drained node. It is apart
// from the slot's state, since the slot serves all the while.
type drainState int

const (
	// drainIdle is the state of a slot that is not on a drained node, or that cannot move
	// yet. It may wait for a canary's promotion, or back off after a successor that failed.
	drainIdle drainState = iota
	drainNeedsSuccessor
	// drainMigrating is the state of a slot whose successor is not healthy yet.
	drainMigrating
)

// isLeavingNode reports whether a slot is being taken off a drained node.
func (g *groupIndex) isLeavingNode(id store.SlotID) bool {
	return g.toMigrate.has(id) || g.migrating.has(id)
}

// drainOf returns the drain of an alloc's node, or nil.
func (ix *jobIndex) drainOf(a *store.Alloc) *pb.Drain {
	return ix.state.Node(a.Placed.Node).Record.Drain
}

// pastDrainDeadline reports whether an alloc has outlasted the deadline of a drain. A system job's
// has none, as it stops last.
func (d *slotDiffer) pastDrainDeadline(a *store.Alloc) bool {
	deadline := d.drainOf(a).GetDeadline()
	return deadline != nil && !a.IsSystem() && d.hasCome(deadline.AsTime())
}

// diffDrain hands a slot over from a primary on a drained node to its successor.
// It returns the primary after that, and those of the extra allocs that it leaves to other rules.
func (d *slotDiffer) diffDrain(primary *store.Alloc, extras []*store.Alloc) (*store.Alloc, []*store.Alloc) {
	if primary.IsSystem() || d.drainOf(primary) == nil {
		return primary, extras
	}
	held := d.group.guarded && d.rolloutHeld(d.group)
	if held && d.isUnpromotedCanary(primary) {
		return primary, extras // A canary is not moved. It gets the fallback beside it.
	}

	i := slices.IndexFunc(extras, func(a *store.Alloc) bool { return a.Placed.Purpose == pb.Placed_migration })
	if i >= 0 {
		successor := extras[i]
		return d.diffSuccessor(primary, successor), slices.Delete(extras, i, i+1)
	}

	if len(extras) > 0 && !held {
		return primary, extras // A canary that may take over soon is successor enough.
	}
	if last := d.slot.Last(); failedByItself(last) && last.Placed.Purpose == pb.Placed_migration {
		record := d.recordFailure()
		if !d.mayRetry(record) {
			return primary, extras
		}
	}
	d.diff.drain = drainNeedsSuccessor
	return primary, extras
}

// diffSuccessor stops the primary if its successor is available, and returns the one of the two
// that fills the slot.
func (d *slotDiffer) diffSuccessor(primary, successor *store.Alloc) *store.Alloc {
	if available(successor) {
		d.stop(primary, pb.Intent_drained)
		return successor
	}

	d.diff.drain = drainMigrating
	if d.successorHasWrongVersion(primary, successor) {
		d.stop(successor, pb.Intent_replaced)
	}
	return primary
}

// successorHasWrongVersion reports whether the slot would now get a successor of
// another version. Nothing else is a reason to give up one that is starting.
func (d *slotDiffer) successorHasWrongVersion(primary, successor *store.Alloc) bool {
	g := d.group

	// It would take a version that has failed to one more slot.
	newToSlot := !d.isOldVersion(g, successor.Version()) && d.isOldVersion(g, primary.Version())
	if d.inputs.deploymentFailed && g.guarded && newToSlot {
		return true
	}

	// It is outdated, and the rollout may go on. Under a guard, one that this change placed was
	// given the fallback on purpose.
	meantAsFallback := g.guarded && successor.Placed.Change >= d.inputs.change
	return d.outdated(g, successor) && !d.rolloutHeld(g) && !meantAsFallback
}

// migrationResult is what has come of the attempt to move one slot.
type migrationResult int

const (
	migrationBegun migrationResult = iota
	// migrationSkipped says that this slot cannot move now, though others may.
	migrationSkipped
	// migrationBlocked says that there is no room, for this slot or for those after it.
	migrationBlocked
)

// migrate gives the slots on drained nodes successors, as fast as the migrate block allows.
func (p *pass) migrate(g *groupIndex) {
	if g.toMigrate.len() == 0 || g.noRoomToMigrate != nil {
		return
	}

	remaining := int(g.spec().Migrate.GetMaxParallel()) - g.migrating.len()
	warmingPeers := g.countWarmingIn(&g.toMigrate)
	for id := range g.toMigrate.all {
		if remaining <= 0 || p.full() || p.pullWaits[g].slots >= maxPullWaits {
			return
		}
		result := p.migrateSlot(g, id, warmingPeers)
		if result == migrationBlocked {
			return
		}
		if result == migrationBegun {
			remaining--
		}
	}
}

// migrateSlot starts a successor beside a slot's alloc. Where two copies cannot run side by side,
// it stops the old one first.
func (p *pass) migrateSlot(g *groupIndex, id store.SlotID, warmingPeers int) migrationResult {
	old := p.diffSlot(id).primary
	req := g.requestOfSlot(id).WithoutQuota()
	noRoom := func() *pb.Waiting { return p.noRoomToReplace(g, req, id, "to leave node "+old.Placed.Node) }

	spot, fits := p.findSpot(req, id, p.job.Slots[id].Last())
	switch {
	case fits && mayOverlap(req, old):
		p.place(req, id, spot, pb.Placed_migration)
		return migrationBegun
	case !fits && p.homeOf(req, id) != nil:
		// The slot waits for its own node, which says nothing of the other slots.
		reason := noRoom()
		g.noRoomToMigrate = cmp.Or(g.noRoomToMigrate, reason)
		return migrationSkipped
	case !fits && !req.HasDistinctConstraint():
		g.noRoomToMigrate = noRoom()
		return migrationBlocked
	}

	// Either two copies must never run, or a distinct constraint may leave no room for both.
	if !p.mayTakeDown(g, id, g.spec().Migrate.GetMaxParallel(), warmingPeers) {
		// The slot also waits for room, because with room for both it would not need the budget.
		if !fits && g.noRoomToMigrate == nil {
			g.noRoomToMigrate = noRoom()
		}
		return migrationSkipped
	}

	switch p.replace(g, req, id, old, pb.Intent_drained) {
	case replaceLacksRoom:
		g.noRoomToMigrate = noRoom()
		return migrationBlocked
	case replaceBegun:
		p.takeDown(g, id)
	case replaceAwaitsPull:
		// The slot has its turn, and still serves.
	}
	return migrationBegun
}
