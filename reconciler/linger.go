package reconciler

import (
	"slices"

	"muster/pb"
	"muster/store"
)

// This file is about allocs whose slots the job no longer has, and which serve on
// because nothing else does yet. There are two cases. A version drops a group and adds
// another, as a rename does, and the new one has yet to be seen to work. Or the count
// is lowered during a rollout, and only the slots that the new version has taken are left.

// untried reports whether a group has slots, and has yet to be seen to work.
func (g *groupSurvey) untried() bool {
	return g.size > 0 && g.proof != pb.GroupProgress_proven
}

// mayLinger is for an alloc whose slot the job no longer has. g is nil if it has no such group either.
func (s *survey) mayLinger(g *groupSurvey, a *store.Alloc) bool {
	if a.Placed.PerNode || a.Group().Exclusive() || len(a.Group().DataVolumes()) > 0 {
		return false
	} else if g != nil {
		return g.guarded && g.size > 0 && !g.ask.Anchored() && !g.spec().Exclusive() && available(a) && s.differs(g, a.Version())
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

// endLingering stops the allocs that are no longer needed, and those that may hold room or a port that their successors lack.
func (p *pass) endLingering() {
	if p.lingering.len() == 0 {
		return
	}
	crowded := p.unpaced || slices.ContainsFunc(p.visited, func(g *groupSurvey) bool {
		return (g.untried() || g.guarded) && g.noRoom != nil && !p.ledger.Explain(g.noRoom, p.state.Nodes()).Unsuited
	})
	for id := range p.lingering.all {
		g := p.group(id.Group)
		if needed := g == nil || g.having(unavailable) >= int(g.size); needed && !crowded {
			continue
		}
		for _, a := range p.job.Slots[id].Allocs {
			if p.full() {
				return
			}
			if f := p.assess(id); a.Wanted() && !f.stopsAlloc(a) {
				p.stop(store.Stop{Alloc: store.RefOf(a), Why: pb.Intent_scaled_down})
			}
		}
	}
}
