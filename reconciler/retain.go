package reconciler

import (
	"slices"

	"muster/pb"
	"muster/store"
)

// This file keeps allocs running whose slots the job no longer has, because
// nothing else serves yet. There are three cases:
//
//   - A version drops a group and adds another, as a rename does, and the new one
//     has yet to be seen to work.
//   - The count is lowered during a rollout, and only the slots that the new version
//     has taken are left.
//   - A dropped group has to stop before the added one starts, and the images of that one
//     have yet to be pulled.

// mayRetain reports whether an alloc may run on although the job no longer has its slot.
func (d *slotDiffer) mayRetain(a *store.Alloc) bool {
	if mustStopFirst(a) {
		return d.group == nil && a.Status.GetState() == pb.Status_running && slices.ContainsFunc(d.successorsOf(a), pullsImages)
	}

	g := d.group
	if g == nil {
		return len(d.successorsOf(a)) > 0
	}
	// The count has been lowered.
	if !g.guarded || g.size == 0 || g.request.Anchored() || g.spec().Exclusive() {
		return false
	}
	return available(a) && d.isOldVersion(g, a.Version())
}

// mustStopFirst reports whether an alloc has to stop before what follows it can start.
func mustStopFirst(a *store.Alloc) bool {
	return a.Placed.PerNode || a.Group().Exclusive() || len(a.Group().DataVolumes()) > 0
}

func pullsImages(g *groupIndex) bool { return g.spec().PullsImages() }

// successorsOf returns the groups that may take the place of an alloc's dropped group, and have
// yet to work. One that was there beside it, in the alloc's own version, does not take its place.
func (ix *jobIndex) successorsOf(a *store.Alloc) []*groupIndex {
	oldSpec := ix.job.Versions[a.Version()].Spec
	var successors []*groupIndex
	for _, group := range ix.job.Spec().Groups {
		g := ix.serviceGroup(group.Name)
		unproven := g.hasYetToWork() || g.perNode() && g.proof != pb.GroupProgress_proven
		if unproven && oldSpec.Group(group.Name) == nil {
			successors = append(successors, g)
		}
	}
	return successors
}

// stopOncePulled stops the retained allocs that must stop first, once their successors' images
// are where those will run. Until then it returns the groups that may not start.
func (p *pass) stopOncePulled() (held []*groupIndex) {
	var allocs []*store.Alloc
	for id := range p.retained.all {
		diff := p.diffSlot(id)
		for _, a := range p.job.Slots[id].Allocs {
			if a.Wanted() && mustStopFirst(a) && !diff.stopsAlloc(a) {
				allocs = append(allocs, a)
			}
		}
	}
	for _, a := range allocs {
		for _, g := range p.successorsOf(a) {
			if !slices.Contains(held, g) {
				held = append(held, g)
			}
		}
	}
	if len(allocs) == 0 {
		return nil
	}
	if !p.preview && (p.inputs.deploymentFailed || p.waitForSuccessorsPulls(held, allocs)) {
		return held
	}

	for _, a := range allocs {
		if p.full() {
			return held
		}
		p.stop(store.Stop{Alloc: store.AllocRefOf(a), Why: pb.Intent_scaled_down})
	}
	return nil
}

// waitForSuccessorsPulls reports whether a node that the groups would get in place
// of the old allocs has yet to pull their images, and asks for those pulls.
func (p *pass) waitForSuccessorsPulls(groups []*groupIndex, old []*store.Alloc) (waits bool) {
	r := newPass(p.jobIndex, newDraft(p.state, p.rng), 0)
	for _, a := range old {
		r.ledger.Release(a)
	}

	for _, g := range groups {
		if !pullsImages(g) {
			continue
		}
		for id := range g.slotsIn(slotEmpty, slotAwaitingStop, slotNoRoomOnNode) {
			if p.pullWaits[g].slots >= maxPullWaits {
				break
			}
			if p.waitForAbsentTarget(g, g.request, id) {
				waits = true
				continue
			}
			spot, fits := r.findSpot(g.request, id, nil)
			if !fits {
				continue
			}
			r.ledger.Reserve(g.request, spot, r.rng)
			if p.needsPull(g.request, spot.Node) {
				p.awaitPull(g, g.request, id, spot.Node)
				waits = true
			}
		}
	}
	return waits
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
			if !a.Wanted() || mustStopFirst(a) || diff.stopsAlloc(a) {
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
	return !g.noRoomToFill.Unsuited(p.state.Nodes())
}
