package reconciler

import (
	"cmp"
	"fmt"
	"slices"

	"muster/pb"
	"muster/store"
)

// This file limits the restarts of tasks whose templates have changed.
//
// The agent writes the new files, asks in the alloc's status, and restarts the
// tasks once the alloc's intent grants that. It then judges the alloc's health
// anew, so the slot is unavailable from the grant until it has recovered.

// diffRestarts handles the requests to restart that a slot's copies have made. Only the copy that
// serves must wait for the disruption budget. The slot loses nothing by the others.
func (d *slotDiffer) diffRestarts(copies []*store.Alloc) {
	for _, a := range copies {
		if !a.WantsRestart() || d.diff.stopsAlloc(a) || d.onSilentNode(a) {
			continue
		}
		if a == d.diff.servingAlloc() && a.Serving() {
			d.diff.needsRestart = true
		} else {
			d.diff.grants = append(d.diff.grants, restartGrant(a))
		}
	}

	if d.diff.flags[flagUnavailable] {
		d.diff.unrecovered = unrecoveredAlloc(d.slot)
	}
}

func restartGrant(a *store.Alloc) store.RestartGrant {
	return store.RestartGrant{Alloc: store.AllocRefOf(a), Number: a.Status.InputRestart.Number}
}

// unrecoveredAlloc returns the alloc that did not come back from a restart for a changed input. It
// returns nil if there is none, or if a later alloc has been healthy or has asked to restart.
func unrecoveredAlloc(slot *store.Slot) *store.Alloc {
	for _, a := range slices.Backward(slot.Allocs) {
		restart := a.Status.GetInputRestart()
		unhealthy := a.Wanted() && a.Health() == pb.Status_unhealthy
		down := unhealthy || failedByItself(a)
		if restart.GetRecovering() && down {
			return a
		}
		if restart != nil || a.Status.GetHealth() == pb.Status_healthy {
			return nil
		}
	}
	return nil
}

// grantRestarts lets the allocs that wait for it restart, as fast as the update block allows.
func (p *pass) grantRestarts(g *groupIndex) {
	grantsBefore := len(p.change.GrantRestart)
	if g.needsRestart.len() > 0 && g.unrecovered.len() == 0 {
		staggering := p.waitForStagger(g)
		if !staggering {
			// The budget may allow a warming slot where it allows no other, so those go first.
			p.grantRestartsIn(g, &g.warmingNeedsRestart)
			p.grantRestartsIn(g, &g.needsRestart)
		}
	}
	p.updateRestartsHalted(g, len(p.change.GrantRestart) > grantsBefore)
}

func (p *pass) grantRestartsIn(g *groupIndex, slots *orderedSet[store.SlotID]) {
	for id := range slots.all {
		if p.disrupted.Has(id) {
			continue
		}
		if p.full() || !p.mayTakeDown(g, id, g.spec().Update.MaxParallel, g.warmingNeedsRestart.len()) {
			return
		}

		diff := p.diffSlot(id)
		p.change.GrantRestart = append(p.change.GrantRestart, restartGrant(diff.servingAlloc()))
		p.takeDown(g, id)
		p.startStagger(g)
	}
}

// updateRestartsHalted records in the deployment whether the group's restarts have
// stopped, and logs that once.
func (p *pass) updateRestartsHalted(g *groupIndex, grantedAny bool) {
	progress := p.deployment.Group(g.name())
	if progress == nil {
		return
	}
	if g.needsRestart.len() == 0 || grantedAny {
		progress.RestartsHalted = ""
		return
	}

	if cause := p.whyRestartsHalted(g); cause != "" && progress.RestartsHalted == "" {
		progress.RestartsHalted = cause
		p.change.Log(pb.Event_alloc, "restarts for changed inputs have stopped: %s", cause)
	}
}

// whyRestartsHalted says why the allocs that wait to restart will not get to soon, or
// returns "" if they may.
func (p *pass) whyRestartsHalted(g *groupIndex) string {
	if id, ok := g.unrecovered.first(); ok {
		cause := cmp.Or(unrecoveredAlloc(p.job.Slots[id]).Cause(), "it is unhealthy")
		return fmt.Sprintf("%s did not recover from its restart: %s", p.job.SlotName(id), cause)
	}

	// Otherwise they have stopped if the whole budget goes to slots that will
	// stay down for a while.
	lastingStates := []slotState{slotGaveUp, slotBackingOff, slotAwaitingNode}
	down := g.count(lastingStates...)
	if g.noRoomToFill != nil {
		lastingStates = append(lastingStates, slotEmpty)
		down += g.byState[slotEmpty].len() // Fresh slots do not count against the budget.
	}

	maxParallel := int(g.spec().Update.MaxParallel)
	if maxParallel == 0 || min(down, g.countDown()) < maxParallel {
		return ""
	}
	id, _ := g.firstIn(lastingStates...)
	return fmt.Sprintf("%s is down, and max_parallel is %d", p.job.SlotName(id), maxParallel)
}

// whyRestartsWait says what the allocs that have no grant yet are waiting for.
func (p *pass) whyRestartsWait(g *groupIndex) string {
	if cause := p.whyRestartsHalted(g); cause != "" {
		return cause
	}

	id, ok := g.firstIn(
		slotAwaitingStop, slotAwaitingNode, slotBackingOff, slotGaveUp,
		slotOutdatedDown, slotStarting, slotOutdatedWarming, slotEmpty,
	)
	if ok {
		return fmt.Sprintf("%s is not healthy yet, and max_parallel is %d", p.job.SlotName(id), g.spec().Update.MaxParallel)
	}
	return "they go at the pace of the update block"
}
