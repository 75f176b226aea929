package reconciler

import (
	"cmp"
	"slices"

	"muster/pb"
	"muster/store"
)

// exit is how far a slot has come in leaving a node that is drained. It is
// apart from the slot's standing, since the slot serves all the while.
type exit int

const (
	staying   exit = iota
	waiting        // for a canary's promotion, or after a successor that failed
	leaving        // it needs a successor
	migrating      // its successor is not healthy yet
)

// moving reports whether a slot is being taken off a drained node.
func (g *groupSurvey) moving(id store.SlotID) bool { return g.leaving.has(id) || g.migrating.has(id) }

// overstayed reports whether an alloc has outlasted the deadline of a drain.
func (s *survey) overstayed(f *finding, a *store.Alloc) bool {
	deadline := s.state.Node(a.Placed.Node).Record.Drain.GetDeadline()
	return deadline != nil && !a.Resident() && f.due(deadline.AsTime(), s.now)
}

// assessExit hands a slot over from a holder on a drained node to its
// successor. It returns the holder after that, and the extras that it leaves to others.
func (s *survey) assessExit(f *finding, g *groupSurvey, id store.SlotID, slot *store.Slot,
	holder *store.Alloc, extras []*store.Alloc,
) (*store.Alloc, []*store.Alloc) {
	if holder.Resident() || s.state.Node(holder.Placed.Node).Record.Drain == nil {
		return holder, extras
	}
	f.exit = waiting
	held := g.guarded && s.heldBack(g)
	if held && s.unpromotedCanary(holder) { // which is covered, and not moved
		return holder, extras
	}
	if i := slices.IndexFunc(extras, func(a *store.Alloc) bool { return a.Placed.Purpose == pb.Placed_migration }); i >= 0 {
		successor := extras[i]
		if !available(successor) {
			f.exit = migrating
			// A successor gives way only if another would be of a different version.
			spreadsFailure := s.basis.failed && g.guarded && !s.differs(g, successor.Version()) && s.differs(g, holder.Version())
			overtaken := s.outdated(g, successor) && !s.heldBack(g) && (!g.guarded || successor.Placed.Change < s.basis.change)
			if spreadsFailure || overtaken {
				f.stop(successor, pb.Intent_replaced)
			}
			return holder, slices.Delete(extras, i, i+1)
		}
		f.stop(holder, pb.Intent_drained)
		return successor, slices.Delete(extras, i, i+1)
	}
	// A canary that may take over soon is successor enough.
	if len(extras) > 0 && !held {
		return holder, extras
	}
	if last := slot.Last(); failedByItself(last) && last.Placed.Purpose == pb.Placed_migration {
		if r := s.failure(f, g, id, slot); r.Change == s.basis.change && (r.RetryAt == nil || s.backsOff(f, g, r)) {
			return holder, extras
		}
	}
	f.exit = leaving
	return holder, extras
}

// migrate gives the slots on drained nodes successors, as fast as the migrate
// policy allows. Where two copies cannot run side by side, the old one stops first.
func (p *pass) migrate(g *groupSurvey) {
	if g.leaving.len() == 0 || g.noRoomToMigrate != nil {
		return
	}
	limit := g.spec().Migrate.GetMaxParallel()
	turns, peers := int(limit)-g.migrating.len(), g.warmingAmong(&g.leaving)
	for id := range g.leaving.all {
		if turns <= 0 || p.full() {
			return
		}
		holder, ask := p.assess(id).holder, g.ownAsk(g.state(id))
		noRoom := func() *pb.Waiting { return p.noRoomTo("to leave node "+holder.Placed.Node, g, ask, id) }
		switch spot, fits := p.pick(ask, id, p.job.Slots[id].Last()); {
		case fits && !ask.Group.Exclusive() && !holder.Group().Exclusive():
			p.place(ask, id, spot, pb.Placed_migration)
		case !fits && p.homeOf(ask, id) != nil: // which says nothing of the other slots
			g.noRoomToMigrate = cmp.Or(g.noRoomToMigrate, noRoom())
			continue
		case !fits && !ask.Limited():
			g.noRoomToMigrate = noRoom()
			return
		case !p.mayTakeDown(g, id, limit, peers):
			if !fits && g.noRoomToMigrate == nil { // with room elsewhere it need not wait for its turn to stop
				g.noRoomToMigrate = noRoom()
			}
			continue
		case p.replace(g, ask, id, holder, pb.Intent_drained):
			p.takeDown(g, id)
		default:
			g.noRoomToMigrate = noRoom()
			return
		}
		turns--
	}
}
