package reconciler

import (
	"time"

	"muster/pb"
	"muster/store"
)

// This file handles a node that keeps falling silent. Its work would be replaced
// and taken back each time, so it is replaced once, for good.

// flappingWait is how long the work of a flapping node waits for it, if the job
// always keeps the original.
const flappingWait = time.Minute

func (ix *jobIndex) onFlappingNode(a *store.Alloc) bool {
	return ix.state.Node(a.Placed.Node).Record.Flapping
}

func (g *groupIndex) keepsOriginal() bool {
	return g.spec().Disconnect.Reconcile == pb.Disconnect_keep_original
}

// leaveFlappingNode hands a slot over from an original on a flapping node that is back to
// its replacement, once that is as good. It returns the copies that are left for the other rules.
func (d *slotDiffer) leaveFlappingNode(copies []*store.Alloc) []*store.Alloc {
	if len(copies) != 2 || d.group.keepsOriginal() {
		return copies
	}

	original, replacement := copies[0], copies[1]
	backOnFlappingNode := d.onFlappingNode(original) && !d.onSilentNode(original)
	onSteadyNode := !d.onFlappingNode(replacement) && !d.onSilentNode(replacement)
	if !backOnFlappingNode || !onSteadyNode || replacement.Placed.Purpose != pb.Placed_no_purpose {
		return copies
	}

	switch {
	case available(replacement) || !original.Serving():
		d.stopSurplus(original, pb.Intent_not_flapping)
		return copies[1:]
	case replacement.Status.GetHealth() == pb.Status_undecided:
		// Both run until the replacement has its verdict. It is left out so that no
		// other rule stops it.
		return copies[:1]
	}
	return copies
}

// waitsForFlappingNode reports whether the slot waits for an alloc on a flapping node
// that is silent. It does under keep_original, where a replacement would only be stopped again.
func (d *slotDiffer) waitsForFlappingNode(a *store.Alloc) bool {
	if !a.Wanted() || !d.onSilentNode(a) || !d.onFlappingNode(a) || !d.group.keepsOriginal() {
		return false
	}
	silentSince := pb.AsTime(d.state.Node(a.Placed.Node).Record.SilentSince)
	return !d.hasCome(silentSince.Add(flappingWait))
}
