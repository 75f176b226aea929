package reconciler

import (
	"cmp"
	"fmt"
	"slices"

	"muster/pb"
	"muster/reconciler/internal/placement"
	"muster/store"
)

// This file gives slots their allocs: it chooses the version, has package placement find a node,
// and writes the record.

// fillEmptySlots gives each of a group's empty slots an alloc, for as long as there is room.
func (p *pass) fillEmptySlots(g *groupIndex) {
	p.filledGroups = append(p.filledGroups, g)
	if g.noRoomToFill != nil {
		return
	}
	g.unblockFilling()

	// Slots differ in where they fit only by their version, their data or their node.
	allAlike := !g.guarded && !g.request.HasData() && !g.perNode()
	for id := range g.slotsIn(slotEmpty) {
		if p.full() {
			return
		}
		filled := p.fillSlot(g, id)
		if filled {
			continue
		}
		// Fresh slots come last, and are alike in any group.
		if allAlike || g.isFresh(id) {
			return
		}
	}
}

// fillSlot gives an empty slot an alloc of the best version that it may have and that fits. It
// reports whether one did.
func (p *pass) fillSlot(g *groupIndex, id store.SlotID) bool {
	usual := g.requestOfSlot(id)
	onFallback := usual != g.request

	// An empty slot is the best one to try a new version on, as no alloc has to stop for it.
	triesNewVersion := onFallback && p.hasQuotaFor(g, id)
	if triesNewVersion {
		placed := p.tryFill(g, g.request, id, pb.Placed_no_purpose)
		if placed {
			p.useQuota(g, id)
			return true
		}
	}

	placed := p.tryFill(g, usual, id, pb.Placed_no_purpose)
	if placed {
		return true
	}

	// With no room for the fallback there may be no old alloc to start a canary beside,
	// so one starts alone.
	if onFallback && p.missingCanaries(g) > 0 {
		placed = p.tryFill(g, g.request, id, pb.Placed_canary)
		if placed {
			p.useQuota(g, id)
			return true
		}
	}

	switch {
	case id.Node == "":
		g.noRoomToFill = cmp.Or(g.noRoomToFill, usual)
	case triesNewVersion || len(p.perNodeRequests(g, id)) == 1:
		// The slot's diff found room for a version that has just been tried, so this plan
		// has taken that room.
		p.dirtySlots.Add(id)
		p.lostRoom = true
	}
	return false
}

// tryFill places an alloc in an empty slot, and reports whether there was room.
func (p *pass) tryFill(g *groupIndex, req *placement.Request, id store.SlotID, purpose pb.Placed_Purpose) bool {
	// If another slot has found no room on any node, nor will this one. A slot with a home
	// is tested by itself.
	if slices.Contains(g.unmetToFill.anywhere, req) && p.homeOf(req, id) == nil {
		return false
	}

	last := p.job.Slots[id].Last()
	spot, fits := p.findSpot(req, id, last)
	if !fits {
		if id.Node == "" {
			p.addUnmet(&g.unmetToFill, req, id)
		}
		return false
	}

	// An alloc that follows one which a drain has stopped completes that migration.
	drained := last != nil && last.Intent.GetStop() == pb.Intent_drained
	if drained && g.run == nil && id.Node == "" {
		purpose = cmp.Or(purpose, pb.Placed_migration)
	}
	p.place(req, id, spot, purpose)
	return true
}

// findSpot finds a spot for a slot's next alloc. last is the alloc that it follows, or nil if that
// is to have no bearing.
func (p *pass) findSpot(req *placement.Request, id store.SlotID, last *store.Alloc) (placement.Spot, bool) {
	if id.Node != "" {
		return p.ledger.SpotOn(req, p.state.Node(id.Node), placement.WithEviction)
	}
	if home := p.homeOf(req, id); home != nil {
		return p.spotAtHome(req, home)
	}

	// A node that has the slot's data, but is not its home, is only preferred.
	if req.HasData() {
		if spot, fits := p.freeSpotOnNodeOf(req, p.job.Slots[id].LastStarted()); fits {
			return spot, true
		}
	}
	// An alloc that was stopped first to make way for this one is no reason for the slot to move.
	if last != nil && last.Intent.GetStop() == pb.Intent_replaced {
		if spot, fits := p.freeSpotOnNodeOf(req, last); fits {
			return spot, true
		}
	}
	// Nor is a node given up that has been asked to pull the images, for one that has come to suit a little better.
	if n := p.pullTarget(req, id); n != nil && !failedByItself(last) {
		if spot, fits := p.ledger.SpotOn(req, n, placement.WithoutEviction); fits {
			return spot, true
		}
	}

	var avoid string
	if failedByItself(last) || (last != nil && last.Status.Declined()) {
		avoid = last.Placed.Node
	}
	if p.pickers[req] == nil {
		p.pickers[req] = p.ledger.Picker(req)
	}
	return p.pickers[req].Pick(avoid)
}

// freeSpotOnNodeOf returns a spot that needs no eviction on the node of an alloc. It returns false
// if a is nil, or its node is gone.
func (p *pass) freeSpotOnNodeOf(req *placement.Request, a *store.Alloc) (placement.Spot, bool) {
	if a == nil {
		return placement.Spot{}, false
	}
	n := p.state.Node(a.Placed.Node)
	if n == nil {
		return placement.Spot{}, false
	}
	return p.ledger.SpotOn(req, n, placement.WithoutEviction)
}

// place adds an alloc to the change, and the evictions that it needs to the same plan.
func (p *pass) place(req *placement.Request, id store.SlotID, spot placement.Spot, purpose pb.Placed_Purpose) {
	placed := p.ledger.Reserve(req, spot, p.rng)
	placed.JobId = p.job.Record.Id
	placed.Change = p.job.Record.Change
	placed.Time = pb.Time(p.now)
	placed.Purpose = purpose
	placed.Run = id.Run
	placed.Index = id.Index
	placed.PerNode = id.Node != ""
	placed.Claim = id.Run != "" || req.Group.Exclusive()

	attempts, starts := p.attemptsSoFar(id)
	placed.Attempt = attempts + 1
	placed.Starts = starts

	// A canary takes over no disk, as the alloc beside it goes on using that.
	if req.Group.EphemeralDisk.GetSticky() && purpose != pb.Placed_canary {
		placed.Previous = p.stickyDiskOwner(id, spot.Node)
	}

	allocID := fmt.Sprintf("%016x", p.rng.Uint64())
	p.change.Place = append(p.change.Place, store.Placement{Alloc: allocID, Placed: placed})

	for _, victim := range spot.Evict {
		c := p.changeOf(victim.Job.Key)
		c.Preempt = append(c.Preempt, store.Preemption{Alloc: store.AllocRefOf(victim), By: allocID, For: p.job.Key})
		p.evicted = append(p.evicted, victim)
	}
}

// attemptsSoFar returns the number of a slot's last attempt, and for a run's slot how often its
// work has been started. Either the slot's record or its last alloc may be the one that knows.
func (ix *jobIndex) attemptsSoFar(id store.SlotID) (attempts, starts uint32) {
	slot := ix.storedSlot(id)
	attempts, starts = slot.Record.GetAttempt(), slot.Record.GetStarts()
	if last := slot.Last(); last != nil {
		attempts = max(attempts, last.Placed.Attempt)
		if id.Run != "" {
			starts = max(starts, last.Starts())
		}
	}
	return attempts, starts
}

// replaceResult is what has come of the attempt to replace a slot's alloc.
type replaceResult int

const (
	replaceBegun replaceResult = iota
	replaceAwaitsPull
	replaceLacksRoom
)

// replace stops a slot's alloc and places the next in the same change.
//
// If the next fits nowhere, or its node has yet to pull its images, the old one keeps running. If the
// two must never overlap, it only stops the old one, and a later pass fills the slot once that has ended.
func (p *pass) replace(g *groupIndex, req *placement.Request, id store.SlotID, old *store.Alloc, why pb.Intent_Stop) replaceResult {
	pullFirst := p.mustPullFirst(req, old)
	if pullFirst && p.waitForAbsentTarget(g, req, id) {
		return replaceAwaitsPull
	}

	var spot placement.Spot
	var fits bool
	p.ledger.WhileReleased(old, func() { spot, fits = p.findReplacementSpot(req, id, old) })
	if !fits {
		p.addUnmet(&g.unmetToReplace, req, id)
		// Less room than the request asks for may do: on the old alloc's node, where it gets that
		// one's room too, and under a distinct constraint or a quota on any, as it gets that one's share.
		g.unmetToReplace.add(anyRoom, old.Placed.Node)
		if req.HasDistinctConstraint() || req.HasQuota() {
			g.unmetToReplace.add(anyRoom, anyNode)
		}
		return replaceLacksRoom
	}
	if pullFirst && p.waitForPull(g, req, id, old, spot.Node) {
		return replaceAwaitsPull
	}

	p.stop(store.Stop{Alloc: store.AllocRefOf(old), Why: why})
	if p.preview || mayOverlap(req, old) {
		purpose := pb.Placed_no_purpose
		if why == pb.Intent_drained {
			purpose = pb.Placed_migration
		}
		p.place(req, id, spot, purpose)
	}
	return replaceBegun
}

// findReplacementSpot finds a spot for the alloc that replaces old, on the same node if it can. The
// ledger must have old released.
func (p *pass) findReplacementSpot(req *placement.Request, id store.SlotID, old *store.Alloc) (placement.Spot, bool) {
	if p.homeOf(req, id) == nil {
		if spot, fits := p.freeSpotOnNodeOf(req, old); fits {
			return spot, true
		}
	}
	// Without the old alloc, a distinct constraint or a quota may allow nodes that the picker has ruled out.
	if req.HasDistinctConstraint() || req.HasQuota() {
		delete(p.pickers, req)
	}
	return p.findSpot(req, id, nil)
}

// mayOverlap reports whether an alloc for a request may run while an old one of
// its slot still does.
func mayOverlap(req *placement.Request, old *store.Alloc) bool {
	return !req.Group.Exclusive() && !old.Group().Exclusive()
}

// noRoomToReplace records what room a slot that has an alloc lacks for the next one, and
// returns the reason. purpose says what that alloc is for, and completes "no room ...".
func (p *pass) noRoomToReplace(g *groupIndex, req *placement.Request, id store.SlotID, purpose string) *pb.Waiting {
	p.addUnmet(&g.unmetToReplace, req, id)

	var w *pb.Waiting
	switch {
	case p.homeOf(req, id) != nil:
		w = explainHome(p.ledger, p.state, req, id)
	case id.Node != "":
		w = p.ledger.Explain(req, []*store.Node{p.state.Node(id.Node)})
	default:
		w = p.ledger.Explain(req, p.state.Nodes())
	}
	w.Kind = pb.Waiting_no_room_to_replace
	w.Count = 1
	w.Reason = purpose + ": " + w.Reason
	return w
}
