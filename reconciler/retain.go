package reconciler

import (
	"slices"

	"muster/pb"
	"muster/store"
)

// This file keeps allocs running whose slots the job no longer has, because
// nothing else serves yet. There are two cases:
//
//   - A version drops a group and adds another, as a rename does, and the new one
//     has yet to be seen to work.
//   - The count is lowered during a rollout, and only the slots that the new version
//     has taken are left.

// mayRetain reports whether an alloc may run on although the job no longer has its slot.
func (d *slotDiffer) mayRetain(a *store.Alloc) bool {
	// An alloc that has data, or must not run twice, has to stop before what follows it can start.
	if a.Placed.PerNode || a.Group().Exclusive() || len(a.Group().DataVolumes()) > 0 {
		return false
	}

	g := d.group
	if g == nil {
		return d.hasUnprovenReplacement(a)
	}
	// The count has been lowered.
	if !g.guarded || g.size == 0 || g.request.Anchored() || g.spec().Exclusive() {
		return false
	}
	return available(a) && d.isOldVersion(g, a.Version())
}

// hasUnprovenReplacement reports whether a group that may take the place of an alloc's
// dropped group has yet to work. One that was there beside it, in the alloc's own version,
// does not take its place.
func (ix *jobIndex) hasUnprovenReplacement(a *store.Alloc) bool {
	oldSpec := ix.job.Versions[a.Version()].Spec
	for _, g := range ix.groups {
		if g.hasYetToWork() && oldSpec.Group(g.name()) == nil {
			return true
		}
	}
	return false
}

// stopRetained stops the retained allocs that are no longer needed. It stops them
// all if they may hold room or a port that their successors lack.
func (p *pass) stopRetained() {
	if p.retained.len() == 0 {
		return
	}

	stopAll := p.preview || slices.ContainsFunc(p.filledGroups, p.needsRetainedRoom)
	for id := range p.retained.all {
		// A slot of a dropped group is needed until its diff says otherwise. One above
		// the count is needed for as long as none of the remaining slots is available.
		g := p.groupOf(id)
		needed := g == nil || g.countFlag(flagUnavailable) >= int(g.size)
		if needed && !stopAll {
			continue
		}

		diff := p.diffSlot(id)
		for _, a := range p.job.Slots[id].Allocs {
			if p.full() {
				return
			}
			if !a.Wanted() || diff.stopsAlloc(a) {
				continue
			}
			if !needed || !p.successorsMustPull(a) {
				p.stop(store.Stop{Alloc: store.AllocRefOf(a), Why: pb.Intent_scaled_down})
			}
		}
	}
}

// successorsMustPull reports whether a retained alloc runs on until its node has pulled
// the images of the groups that want its room, and asks for those pulls.
func (p *pass) successorsMustPull(a *store.Alloc) bool {
	n := p.state.Node(a.Placed.Node)
	waits := false
	for _, g := range p.filledGroups {
		req := g.noRoomToFill
		if req == nil || !p.mustPullFirst(req, a) || !n.Ready() || !req.Suits(n) {
			continue
		}
		switch {
		case p.needsPull(req, n):
			p.awaitPull(g, req, a.Slot(), n)
			waits = true
		case !n.Online && !n.Record.Info.HasFeature(pb.PullAhead):
			waits = true // During an upgrade, a new leader learns a node's features only when it connects.
		}
	}
	return waits
}

// needsRetainedRoom reports whether a group that retained allocs may be waiting for has no room,
// and could fit if it had more.
func (p *pass) needsRetainedRoom(g *groupIndex) bool {
	awaited := g.hasYetToWork() || g.guarded
	if !awaited || g.noRoomToFill == nil {
		return false
	}
	return !p.ledger.Explain(g.noRoomToFill, p.state.Nodes()).Unsuited
}
