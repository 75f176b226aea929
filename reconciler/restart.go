package reconciler

import (
	"cmp"
	"fmt"
	"slices"

	"muster/pb"
	"muster/store"
)

// This file paces the restarts of tasks whose templates have changed.
//
// The agent writes the new files, asks in the alloc's status, and restarts the
// tasks once the alloc's intent grants that. It then judges the alloc's health
// anew, so the slot is unavailable from the grant until it has recovered.

// assessRestarts is for the wanted allocs of a service's slot.
func (s *survey) assessRestarts(f *finding, slot *store.Slot, copies []*store.Alloc) {
	for _, a := range copies {
		switch {
		case !a.WantsRestart() || f.stopsAlloc(a) || s.away(a):
		case a == f.server() && a.Serving():
			f.awaitsRestart = true
		default: // the slot loses nothing by it
			f.grants = append(f.grants, grantOf(a))
		}
	}
	if f.traits[unavailable] {
		f.unrecovered = unrecovered(slot)
	}
}

func grantOf(a *store.Alloc) store.Grant {
	return store.Grant{Alloc: store.RefOf(a), Number: a.Status.InputRestart.Number}
}

// unrecovered returns the alloc that did not come back from a restart for a
// changed input, or nil if there is none or a later alloc has been healthy.
func unrecovered(slot *store.Slot) *store.Alloc {
	for _, a := range slices.Backward(slot.Allocs) {
		broken := failedByItself(a) || a.Wanted() && a.Health() == pb.Status_unhealthy
		if restart := a.Status.GetInputRestart(); restart.GetRecovering() && broken {
			return a
		} else if restart != nil || a.Status.GetHealth() == pb.Status_healthy {
			break
		}
	}
	return nil
}

// grantRestarts gives turns to the allocs that wait for one, as fast as the update policy allows.
func (p *pass) grantRestarts(g *groupSurvey) {
	halted := p.whyHalted(g)
	if progress := p.deployment.Group(g.spec().Name); progress != nil && (halted == "") != (progress.RestartsHalted == "") {
		progress.RestartsHalted = halted
		if halted != "" {
			p.change.Log(pb.Event_alloc, "restarts for changed inputs have stopped: %s", halted)
		}
	}
	if g.awaitingRestart.len() == 0 || halted != "" || p.staggering(g) {
		return
	}
	peers := g.warmingAmong(&g.awaitingRestart)
	for id := range g.awaitingRestart.all {
		if p.full() {
			return
		}
		if p.disturbed.Has(id) {
			continue
		}
		if !p.mayTakeDown(g, id, g.spec().Update.MaxParallel, peers) {
			if peers == 0 {
				return
			}
			continue
		}
		f := p.assess(id)
		p.change.Grant = append(p.change.Grant, grantOf(f.server()))
		p.takeDown(g, id)
		p.beginBatch(g)
	}
}

// whyHalted says why none of the allocs that wait to restart may, or returns "".
func (p *pass) whyHalted(g *groupSurvey) string {
	id, ok := g.unrecovered.first()
	if !ok || g.awaitingRestart.len() == 0 {
		return ""
	}
	cause := cmp.Or(unrecovered(p.job.Slots[id]).Cause(), "it is unhealthy")
	return fmt.Sprintf("%s did not recover from its restart: %s", p.job.SlotName(id), cause)
}

// whyRestartsWait says what the allocs that have no turn yet are waiting for.
func (p *pass) whyRestartsWait(g *groupSurvey) string {
	if halted := p.whyHalted(g); halted != "" {
		return halted
	}
	if id, ok := g.first(empty, vacating, stranded, backingOff, gaveUp, outdatedDown, starting, outdatedUnproven); ok {
		return fmt.Sprintf("%s is not healthy yet, and max_parallel is %d", p.job.SlotName(id), g.spec().Update.MaxParallel)
	}
	return "they go at the pace of the update block"
}
