package reconciler

import (
	"muster/pb"
	"muster/reconciler/internal/placement"
	"muster/store"
)

// doGroups is the pass for a service or a system job, after its chores.
func (p *pass) doGroups() {
	for _, group := range p.job.Spec().Groups {
		g := p.group(group.Name)
		p.fill(g)
		p.cover(g)
		p.migrate(g)
		switch {
		case g.stalled:
		case p.unpaced || !p.heldBack(g):
			p.roll(g)
		case p.deployment.Active():
			p.addCanaries(g)
		}
		p.grantRestarts(g)
	}
	p.endLingering()
}

// cover starts the version that works beside the canaries that have lost it.
func (p *pass) cover(g *groupSurvey) {
	for id := range g.uncovered.all {
		if g.noRoomToCover || p.full() || p.unpaced {
			return
		}
		if spot, fits := p.pick(g.fallback, id, nil); fits {
			p.place(g.fallback, id, spot, pb.Placed_no_purpose)
		} else {
			p.lack(&g.toReplace, g.fallback, id)
			g.noRoomToCover = true
		}
	}
}

// missingCanaries counts those that the deployment lacks. A canary with no old alloc beside it is still one of them.
func (p *pass) missingCanaries(g *groupSurvey) int {
	if !p.deployment.Active() || !p.heldBack(g) {
		return 0
	}
	have := max(g.count(canaryStarting, canaryHealthy), g.having(trying)) + p.tried[g]
	return int(p.deployment.Group(g.spec().Name).GetCanaries()) - have
}

// addCanaries starts the new version beside the old, in as many slots as the deployment asks.
func (p *pass) addCanaries(g *groupSurvey) {
	// A canary on a silent node is replaced in its own slot, so that its return does not make one too many.
	outOfTouch := g.having(trying) - g.having(reached) - g.count(canaryStarting, canaryHealthy)
	for id := range g.each(outdatedHealthy, outdatedUnproven, outdatedDown) {
		missing, state := p.missingCanaries(g), g.state(id)
		if max(missing, outOfTouch) <= 0 || p.full() {
			return
		}
		replacement := state.traits[trying] && !state.traits[reached]
		if wanted := missing > 0 || replacement; !wanted || g.moving(id) {
			continue
		}
		spot, fits := p.pick(g.ask, id, nil)
		if !fits {
			g.noRoomToRoll, g.stalled = p.noRoomTo("as a canary beside the old allocs", g, g.ask, id), true
			return
		}
		p.place(g.ask, id, spot, pb.Placed_canary)
		p.countTrial(g, id)
	}
}

// roll updates outdated allocs, as fast as the update policy and the gate allow.
// One that is down serves nobody, so it goes first and need not wait its turn.
// One on a drained node is replaced by its migration.
func (p *pass) roll(g *groupSurvey) {
	staggering := g.behind() > 0 && p.staggering(g)
	for id := range g.each(outdatedDown, outdatedUnproven, outdatedHealthy) {
		state := g.state(id)
		hasTurn := p.mayTakeDown(g, id, g.spec().Update.MaxParallel, g.count(outdatedUnproven))
		tooSoon := staggering && state.standing != outdatedDown
		if p.full() || !hasTurn || tooSoon {
			return
		}
		if allowed := state.traits[trying] || p.allowance(g) > 0; !allowed || g.moving(id) {
			continue
		}
		if !p.update(g, id) {
			if g.noRoomToRoll == nil {
				g.noRoomToRoll = p.noRoomTo("in place of the old alloc", g, g.ask, id)
			}
			continue
		}
		p.countTrial(g, id)
		p.takeDown(g, id)
		p.beginBatch(g)
	}
	g.stalled = g.noRoomToRoll != nil
}

// update takes a slot's alloc to the current version, in place if only its checks differ.
func (p *pass) update(g *groupSurvey, id store.SlotID) bool {
	holder := p.assess(id).holder
	if p.mustReplace(g, holder) {
		return p.replace(g, g.ask, id, holder, pb.Intent_replaced)
	}
	p.move(holder, g.ask.Version)
	return true
}

// replace stops a slot's alloc and places the next in one change, on the same
// node if it can. If the next fits nowhere, the old one keeps running. If the
// two must never overlap, the next is placed only when the old one has ended.
func (p *pass) replace(g *groupSurvey, ask *placement.Ask, id store.SlotID, old *store.Alloc, why pb.Intent_Stop) bool {
	var spot placement.Spot
	var fits bool
	p.ledger.Without(old, func() {
		if p.homeOf(ask, id) == nil {
			if spot, fits = p.ledger.On(ask, p.state.Node(old.Placed.Node), false); fits {
				return
			}
		}
		if ask.Limited() { // nodes that were ruled out may be back in
			delete(p.pickers, ask)
		}
		spot, fits = p.pick(ask, id, nil)
	})
	if !fits {
		p.lack(&g.toReplace, ask, id)
		// The next needs less than its ask where it can count on the old one's room, or on its share of a distinct constraint.
		g.toReplace.add(nil, old.Placed.Node)
		if ask.Limited() {
			g.toReplace.add(nil, "")
		}
		return false
	}
	p.stop(store.Stop{Alloc: store.RefOf(old), Why: why})
	if p.unpaced || !ask.Group.Exclusive() && !old.Group().Exclusive() {
		p.place(ask, id, spot, map[pb.Intent_Stop]pb.Placed_Purpose{pb.Intent_drained: pb.Placed_migration}[why])
	}
	return true
}

// noRoomTo notes what room a slot that has an alloc lacks for the next, and says why.
func (p *pass) noRoomTo(purpose string, g *groupSurvey, ask *placement.Ask, id store.SlotID) *pb.Waiting {
	p.lack(&g.toReplace, ask, id)
	var w *pb.Waiting
	switch {
	case p.homeOf(ask, id) != nil:
		w = explainHome(p.ledger, p.state, ask, id)
	case id.Node != "":
		w = p.ledger.Explain(ask, []*store.Node{p.state.Node(id.Node)})
	default:
		w = p.ledger.Explain(ask, p.state.Nodes())
	}
	w.Kind, w.Count, w.Reason = pb.Waiting_no_room_to_replace, 1, purpose+": "+w.Reason
	return w
}
