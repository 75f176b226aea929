package reconciler

import (
	"slices"
	"time"

	"muster/pb"
	"muster/store"
)

// This file handles allocs whose node falls silent, and decides when a slot
// whose old copy may still be running can be filled again.

// onSilentNode reports whether the leader has not heard from an alloc's node within its timeout.
func (ix *jobIndex) onSilentNode(a *store.Alloc) bool {
	n := ix.state.Node(a.Placed.Node)
	return n != nil && !n.Ready()
}

// followNode keeps an assigned alloc's intent in step with the state of its node.
// It reports whether the alloc is still live after that.
func (d *slotDiffer) followNode(a *store.Alloc) bool {
	n := d.state.Node(a.Placed.Node)
	if n == nil {
		d.stop(a, pb.Intent_node_removed)
		return false
	}
	if a.Ended() {
		return false
	}

	// An alloc that its node has not taken up is taken back at once.
	unacknowledged := a.Unacknowledged && a.Status == nil
	unclaimed := a.Placed.Claim && !a.Claimed() && !n.Ready()
	if unacknowledged || unclaimed {
		d.stop(a, pb.Intent_unacknowledged)
		return false
	}

	if !n.Ready() {
		return d.followSilentNode(a, n)
	}
	if a.Intent.GetUnknownUntil() != nil {
		d.diff.returns = append(d.diff.returns, store.Reconnect{Alloc: store.AllocRefOf(a)})
	}
	return true
}

// followSilentNode marks an alloc as unknown, and at its deadline as lost. It reports whether the
// alloc is still live.
func (d *slotDiffer) followSilentNode(a *store.Alloc, n *store.Node) bool {
	deadline, stored := d.lossDeadline(a, n)
	if !d.hasCome(deadline) {
		if !stored {
			d.diff.unknown = append(d.diff.unknown, store.Unknown{Alloc: store.AllocRefOf(a), Until: deadline})
		}
		return true
	}

	// If it matters whether the alloc is really gone, it stays in its node's set
	// until the node says so.
	groupExclusive := d.group != nil && d.group.exclusive()
	mayRun := a.Claimed() || a.Group().Exclusive() || groupExclusive
	d.diff.stops = append(d.diff.stops, store.Stop{Alloc: store.AllocRefOf(a), Why: pb.Intent_node_down, MayRun: mayRun})
	return false
}

// lossDeadline returns when an alloc on a silent node is lost, and whether its intent already has a
// deadline that can stay.
func (d *slotDiffer) lossDeadline(a *store.Alloc, n *store.Node) (deadline time.Time, stored bool) {
	unknownUntil := a.Intent.GetUnknownUntil()
	if selfStop := d.selfStopTime(a); !selfStop.IsZero() {
		return selfStop, unknownUntil != nil
	}

	lostAfter := a.Group().GetDisconnect().GetLostAfter().AsDuration()
	if unknownUntil == nil {
		return pb.AsTime(n.Record.SilentSince).Add(lostAfter), false
	}

	deadline = pb.AsTime(unknownUntil)
	if tooFarAhead(deadline, d.now, lostAfter) {
		return d.now.Add(lostAfter), false
	}
	return deadline, true
}

// selfStopTime returns when a silent node will have ended an alloc by itself, under
// stop_on_client_after, or the zero time if it never will. It errs on the late side:
// the node counts from a heartbeat that it sent before the leader found it silent.
func (ix *jobIndex) selfStopTime(a *store.Alloc) time.Time {
	after := a.Group().StopsAfter()
	if after == 0 {
		return time.Time{}
	}
	return pb.AsTime(ix.state.Node(a.Placed.Node).Record.SilentSince).Add(after)
}

// waitForOldCopy reports whether a copy that may still be running keeps a vacant slot from
// being filled. If so, it returns slotAwaitingStop for a copy on a node that is in touch, or
// else slotAwaitingNode.
func (d *slotDiffer) waitForOldCopy() (state slotState, blocked bool) {
	awaitsNode := d.mayHaveOrphan()

	if a := d.copyUnderFormerName(d.group, d.id); a != nil {
		if !d.onSilentNode(a) {
			return slotAwaitingStop, true
		}
		awaitsNode = true
	}
	if d.liveRemnant() != nil {
		awaitsNode = true
	}

	for _, a := range d.slot.Allocs {
		switch {
		case d.waitsForFlappingNode(a):
			awaitsNode = true
		case !d.forbidsSecondCopy(a):
			continue
		case !d.onSilentNode(a):
			return slotAwaitingStop, true
		case !d.mayReplaceSilent(a):
			awaitsNode = true
		}
	}
	return slotAwaitingNode, awaitsNode
}

// mayHaveOrphan reports whether a slot that must not run twice may have a copy that the
// state does not know, because it has been restored. The nodes get a while to tell of such copies.
func (d *slotDiffer) mayHaveOrphan() bool {
	if !d.group.exclusive() {
		return false
	}
	return d.state.Orphaned(d.job.Key, d.id) || !d.hasCome(d.restoreGraceEnd())
}

// restoreGraceEnd returns the time by which the nodes of a restored cluster have
// reported what they run.
func (ix *jobIndex) restoreGraceEnd() time.Time {
	return pb.AsTime(ix.state.Cluster.GetRestoredAt()).Add(store.RestoreGrace)
}

// forbidsSecondCopy reports whether an alloc may be running, and either its own version or the
// slot's next one must not run twice.
func (d *slotDiffer) forbidsSecondCopy(a *store.Alloc) bool {
	if !a.Assigned() {
		return false
	}
	return d.group.exclusive() || a.Group().Exclusive()
}

// mayReplaceSilent reports whether another alloc may start in place of one that forbids a second
// copy, and whose node is silent.
func (d *slotDiffer) mayReplaceSilent(a *store.Alloc) bool {
	g := d.group
	if !g.replacesSilent() {
		return false
	}
	selfStop := d.selfStopTime(a)
	if !d.hasCome(selfStop) {
		return false
	}

	// The alloc's own replace = false holds until the version that drops it is in force.
	newVersionInForce := !g.guarded && !d.rolloutHeld(g)
	if !newVersionInForce && !a.Group().GetDisconnect().GetReplace() {
		return false
	}

	// The alloc may have been claimed and not begun. Until its loss is on record, a node that came
	// back would start it.
	lossUnrecorded := a.Wanted() && !selfStop.IsZero()
	return !lossUnrecorded
}

// liveRemnant returns an alloc of a purged job of this name that may still run in the slot, or nil.
func (d *slotDiffer) liveRemnant() *store.Remnant {
	remnants := d.state.RemnantsIn(d.job.Key, d.id)
	for _, name := range d.group.formerNames {
		remnants = slices.Concat(remnants, d.state.RemnantsIn(d.job.Key, store.SlotID{Group: name, Index: d.id.Index}))
	}

	for _, r := range remnants {
		n := d.state.Node(r.Node)
		if n == nil {
			continue
		}
		stopsByItself := !n.Ready() && r.StopsAfter != nil
		if !stopsByItself || !d.hasCome(pb.AsTime(n.Record.SilentSince).Add(r.StopsAfter.AsDuration())) {
			return r
		}
	}
	return nil
}
