package reconciler

import (
	"slices"

	"muster/pb"
	"muster/store"
)

// This file is about a version that drops a group and adds another, as a rename
// does. The dropped group's allocs serve on until the new group has been seen to work.

// untried reports whether a group has slots, and has yet to be seen to work.
func (g *groupSurvey) untried() bool {
	return g.size > 0 && g.proof != pb.GroupProgress_proven
}

// mayLinger is for an alloc whose slot the job no longer has. g is nil if it has no such group either.
func (s *survey) mayLinger(g *groupSurvey, a *store.Alloc) bool {
	if g != nil || a.Placed.PerNode || a.Group().Exclusive() || len(a.Group().DataVolumes()) > 0 {
		return false
	}
	// A group that was there beside the alloc's own is not what takes its place.
	own := s.job.Versions[a.Version()].Spec
	for id, other := range s.groups {
		if other.untried() && own.Group(id.name) == nil {
			return true
		}
	}
	return false
}

// endLingering stops the allocs of dropped groups early, if a new group lacks room or a port that they may hold.
func (p *pass) endLingering() {
	crowded := func(g *groupSurvey) bool {
		return g.untried() && g.noRoom != nil && !p.ledger.Explain(g.noRoom, p.state.Nodes()).Unsuited
	}
	if p.lingering.len() == 0 || !p.unpaced && !slices.ContainsFunc(p.visited, crowded) {
		return
	}
	for id := range p.lingering.all {
		for _, a := range p.job.Slots[id].Allocs {
			if f := p.assess(id); a.Wanted() && !f.stopsAlloc(a) && !p.full() {
				p.stop(store.Stop{Alloc: store.RefOf(a), Why: pb.Intent_scaled_down})
			}
		}
	}
}
