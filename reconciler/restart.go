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
	granted, halted := len(p.change.Grant), p.whyHalted(g)
	if halted == "" && g.awaitingRestart.len() > 0 && !p.staggering(g) {
		// Those that are warming may have a turn when the others have none.
		p.grantAmong(g, &g.warmingRestart)
		p.grantAmong(g, &g.awaitingRestart)
	}

	progress := p.deployment.Group(g.spec().Name)
	switch cause := cmp.Or(halted, p.whyBlocked(g)); {
	case progress == nil:
	case g.awaitingRestart.len() == 0 || len(p.change.Grant) > granted:
		progress.RestartsHalted = ""
	case cause != "" && progress.RestartsHalted == "":
		progress.RestartsHalted = cause
		p.change.Log(pb.Event_alloc, "restarts for changed inputs have stopped: %s", cause)
	}
}

func (p *pass) grantAmong(g *groupSurvey, slots *ordered[store.SlotID]) {
	for id := range slots.all {
		if p.disturbed.Has(id) {
			continue
		}
		if p.full() || !p.mayTakeDown(g, id, g.spec().Update.MaxParallel, g.warmingRestart.len()) {
			return
		}
		f := p.assess(id)
		p.change.Grant = append(p.change.Grant, grantOf(f.server()))
		p.takeDown(g, id)
		p.beginBatch(g)
	}
}

// whyBlocked says which slot leaves no turn, if that is one that will not be healthy soon. Otherwise it returns "".
func (p *pass) whyBlocked(g *groupSurvey) string {
	limit, lasting := int(g.spec().Update.MaxParallel), []standing{gaveUp, backingOff, stranded}
	down := g.count(lasting...)
	if g.noRoom != nil {
		lasting, down = append(lasting, empty), down+g.byStanding[empty].len()
	}
	if limit == 0 || min(down, g.down()) < limit {
		return ""
	}
	id, _ := g.first(lasting...)
	return fmt.Sprintf("%s is down, and max_parallel is %d", p.job.SlotName(id), limit)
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
	if cause := cmp.Or(p.whyHalted(g), p.whyBlocked(g)); cause != "" {
		return cause
	}
	if id, ok := g.first(vacating, stranded, backingOff, gaveUp, outdatedDown, starting, outdatedUnproven, empty); ok {
		return fmt.Sprintf("%s is not healthy yet, and max_parallel is %d", p.job.SlotName(id), g.spec().Update.MaxParallel)
	}
	return "they go at the pace of the update block"
}
