package reconciler

import (
	"time"

	"muster/pb"
	"muster/store"
)

// This file holds the one budget that rollouts, migrations and restarts for
// changed inputs share: how many of a group's slots may be unavailable at once.

// available reports whether an alloc serves, and has done so for long enough to
// be healthy. A move to another version keeps the verdict, unless it brings new checks.
func available(a *store.Alloc) bool {
	if !a.Serving() || a.Status.Health != pb.Status_healthy {
		return false
	}
	return a.Status.Version == a.Version() || a.Group().SameChecks(a.Job.Versions[a.Status.Version].GetSpec().Group(a.Placed.Group))
}

// server returns the alloc that a slot's availability rests on, or nil: its
// holder, or a canary that serves while the holder does not.
func (f *finding) server() *store.Alloc {
	switch {
	case f.canary == nil, !f.canary.Serving(), available(f.holder):
		return f.holder
	case available(f.canary), !f.holder.Serving():
		return f.canary
	}
	return f.holder
}

// markTraits completes the finding of a service's slot.
func (s *survey) markTraits(f *finding, g *groupSurvey, id store.SlotID, slot *store.Slot, copies []*store.Alloc) {
	// No other node can stand in for a per-node job's, so one that is out of reach holds up none.
	outOfReach := f.standing == stranded && id.Node != ""
	if f.standing == unwanted || f.standing == crowdedOut || outOfReach {
		return
	}
	holder, server := f.holder, f.server()
	f.traits[unavailable] = server == nil || !available(server)
	f.traits[warming] = server != nil && server.Serving() && !available(server)
	f.traits[reached] = s.isReached(g, holder, slot.Last())
	f.traits[trying] = s.isTrying(f, g, slot.Last(), copies)
	f.traits[unsettled] = f.standing == empty || holder != nil && holder.Status.GetHealth() == pb.Status_undecided
}

// mayTakeDown reports whether a slot's alloc can be stopped or restarted now,
// where limit slots may be unavailable, or with zero any number.
//
// An alloc that does not serve costs nothing. One that is warming is counted as
// unavailable already, as are its peers, which wait for the same thing: they must not wait for each other.
func (p *pass) mayTakeDown(g *groupSurvey, id store.SlotID, limit uint32, warmingPeers int) bool {
	state, down := g.state(id), g.down()+p.takenDown[g]
	switch {
	case limit == 0 || p.unpaced:
		return true
	case state.traits[warming]:
		return down-warmingPeers < int(limit)
	case state.traits[unavailable]:
		return true
	}
	return down < int(limit)
}

// down counts the slots that are unavailable. Those that have never found room
// are left out: nothing is lost with them, and the next version may be what makes them fit.
func (g *groupSurvey) down() int {
	if g.noRoom != nil {
		return g.byTrait[unavailable]
	}
	return g.having(unavailable)
}

// takeDown counts what mayTakeDown allowed.
func (p *pass) takeDown(g *groupSurvey, id store.SlotID) {
	if state := g.state(id); !state.traits[unavailable] || state.traits[warming] {
		p.takenDown[g]++
	}
	p.disturbed.Add(id)
}

// warmingAmong counts the slots of a set that are warming.
func (g *groupSurvey) warmingAmong(slots *ordered[store.SlotID]) (n int) {
	if g.having(warming) == 0 {
		return 0
	}
	for id := range slots.all {
		if g.state(id).traits[warming] {
			n++
		}
	}
	return n
}

// staggering reports whether the group's last batch was too recent for the next to begin.
func (p *pass) staggering(g *groupSurvey) bool {
	next := pb.AsTime(p.deployment.Group(g.spec().Name).GetNextBatch())
	if p.unpaced || !stillToCome(next, p.now, g.spec().Update.Stagger.AsDuration()) {
		return false
	}
	p.wake = append(p.wake, next)
	return true
}

func (p *pass) beginBatch(g *groupSurvey) {
	progress := p.deployment.Group(g.spec().Name)
	if stagger := g.spec().Update.Stagger.AsDuration(); stagger > 0 && progress != nil {
		progress.NextBatch = pb.Time(p.now.Add(stagger))
	}
}

// clockSlack is how far the clocks of two leaders may differ without either being wrong.
const clockSlack = 2 * time.Second

// stillToCome reports whether a stored time is in the future, and no further
// than the longest wait that it can stand for. One that is further was set by a clock that was ahead.
func stillToCome(at, now time.Time, longest time.Duration) bool {
	return at.After(now) && !at.After(now.Add(longest+clockSlack))
}
