package reconciler

import (
	"muster/pb"
	"muster/store"
)

// This file takes a group's outdated allocs to the current version: first canaries, if it has
// any, and then the rest.

// advanceRollout takes the next step that the group's rollout allows.
func (p *pass) advanceRollout(g *groupIndex) {
	if g.rolloutBlocked {
		return
	}
	switch {
	case p.preview || !p.rolloutHeld(g):
		p.updateOutdated(g)
	case p.deployment.Active():
		p.startCanaries(g)
	}
}

// missingCanaries counts the canaries that the deployment lacks. One with no old alloc beside it
// still counts as there.
func (p *pass) missingCanaries(g *groupIndex) int {
	if !p.deployment.Active() || !p.rolloutHeld(g) {
		return 0
	}
	present := max(g.count(slotCanaryStarting, slotCanaryHealthy), g.countFlag(flagUsesQuota)) + p.quotaUsed[g]
	return int(p.deployment.Group(g.name()).GetCanaries()) - present
}

// startCanaries starts the new version beside the old, in as many slots as the deployment asks.
func (p *pass) startCanaries(g *groupIndex) {
	// A canary on a silent node is replaced in its own slot, so that its return does
	// not make one too many.
	silentCanaries := g.countFlag(flagUsesQuota) - g.countFlag(flagOnNewVersion) - g.count(slotCanaryStarting, slotCanaryHealthy)

	for id := range g.slotsIn(slotOutdatedHealthy, slotOutdatedWarming, slotOutdatedDown) {
		missing := p.missingCanaries(g)
		if max(missing, silentCanaries) <= 0 || p.full() {
			return
		}
		flags := g.summary(id).flags
		hasSilentCanary := flags[flagUsesQuota] && !flags[flagOnNewVersion]
		needsCanary := missing > 0 || hasSilentCanary
		if !needsCanary || g.isLeavingNode(id) {
			continue
		}

		spot, fits := p.findSpot(g.request, id, nil)
		if !fits {
			g.noRoomToUpdate = p.noRoomToReplace(g, g.request, id, "as a canary beside the old allocs")
			g.rolloutBlocked = true
			return
		}
		p.place(g.request, id, spot, pb.Placed_canary)
		p.useQuota(g, id)
	}
}

// startFallbacks starts the fallback beside each canary that has lost its old alloc.
func (p *pass) startFallbacks(g *groupIndex) {
	for id := range g.needsFallback.all {
		if g.noRoomForFallback || p.full() || p.preview {
			return
		}

		spot, fits := p.findSpot(g.fallback, id, nil)
		if !fits {
			p.addUnmet(&g.unmetToReplace, g.fallback, id)
			g.noRoomForFallback = true
			return
		}
		p.place(g.fallback, id, spot, pb.Placed_no_purpose)
	}
}

// updateOutdated updates outdated allocs, as fast as the disruption budget and the
// version guard allow.
//
// An alloc that is down serves nobody, so it goes first, and waits for neither
// the budget nor the stagger. One on a drained node is left to its migration.
func (p *pass) updateOutdated(g *groupIndex) {
	staggering := g.countOutdated() > 0 && p.waitForStagger(g)

	// A slot that waits for a pull keeps its turn from the slots after it. But it still serves, so it holds up no restart.
	var pulling []store.SlotID
	defer func() {
		for _, id := range pulling {
			p.giveBack(g, id)
		}
	}()

	for id := range g.slotsIn(slotOutdatedDown, slotOutdatedWarming, slotOutdatedHealthy) {
		summary := g.summary(id)
		withinBudget := p.mayTakeDown(g, id, g.spec().Update.MaxParallel, g.count(slotOutdatedWarming))
		// A slot that has been waiting for a pull belongs to the batch that has begun.
		tooSoon := staggering && summary.state != slotOutdatedDown && p.pullTarget(g.request, id) == nil
		if p.full() || !withinBudget || tooSoon || len(pulling) >= maxPullWaits {
			return
		}
		withinQuota := summary.flags[flagUsesQuota] || p.remainingQuota(g) > 0
		if !withinQuota || g.isLeavingNode(id) {
			continue
		}

		result := p.updateSlot(g, id)
		if result != replaceLacksRoom {
			p.useQuota(g, id)
			p.takeDown(g, id)
			if result == replaceBegun {
				p.startStagger(g)
			} else {
				pulling = append(pulling, id)
			}
			continue
		}

		if g.noRoomToUpdate == nil {
			p.ledger.AsIfReplaced(p.diffSlot(id).primary, func() {
				g.noRoomToUpdate = p.noRoomToReplace(g, g.request, id, "in place of the old alloc")
			})
		}
		if p.preview {
			p.passedOver = append(p.passedOver, id)
		}
	}
	g.rolloutBlocked = g.noRoomToUpdate != nil
}

// updateSlot takes a slot's alloc to the current version, in place if only its checks differ.
func (p *pass) updateSlot(g *groupIndex, id store.SlotID) replaceResult {
	old := p.diffSlot(id).primary
	if p.mustReplace(g, old) {
		return p.replace(g, g.request, id, old, pb.Intent_replaced)
	}
	p.moveInPlace(old, g.request.Version)
	return replaceBegun
}
