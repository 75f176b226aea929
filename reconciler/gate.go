package reconciler

import (
	"math"
	"slices"

	"muster/pb"
	"muster/reconciler/internal/placement"
	"muster/store"
)

// This file decides which version a slot may be given while a new one rolls out.
//
// A version is proven in a group once it has had a healthy alloc there, and has
// been promoted if it has canaries. Until then, and again if its deployment
// fails, the group is guarded: the version gets only as many slots as the update
// block allows, and every other slot that needs an alloc gets the fallback,
// which is the last version that worked. A group in which nothing was working
// has no fallback, and so no guard.

// gate is how far a group's current version is trusted. It is fixed for the life of a survey.
type gate struct {
	proof           pb.GroupProgress_Proof
	fallbackVersion *uint32
	// fallback is nil unless there is one that differs from the current version.
	fallback *placement.Ask
	guarded  bool
	// retreating says that the version has failed and the count has been lowered, which may have
	// dropped the slots that work. The version then keeps only the slots in which it serves.
	retreating bool
}

// openGate takes a group's gate from the deployment, or works it out for one that has yet to be opened.
func (s *survey) openGate(g *groupSurvey) {
	name := g.spec().Name
	g.proof, g.fallbackVersion = s.proofAndFallback(name)
	if v := g.fallbackVersion; v != nil && s.job.Versions[*v].GetSpec().Group(name) == nil {
		g.fallbackVersion = nil
	} else if v != nil && s.changesHealth(*v, name) {
		g.fallback = s.ask(s.job.Versions[*v], name)
		g.guarded = g.proof != pb.GroupProgress_proven || s.basis.failed
	}
	// Data that the new version has written may be of no use to the old one.
	if g.guarded && s.basis.failed && !g.perNode() && !g.ask.Anchored() {
		submitted := s.job.Versions[s.job.BaseVersion()].GetSpec().Group(name)
		g.retreating = g.size < max(submitted.GetCount(), g.fallback.Group.Count)
	}
}

// proofAndFallback returns the proof of a group's current version, and its fallback.
func (s *survey) proofAndFallback(group string) (pb.GroupProgress_Proof, *uint32) {
	d := s.job.Deployment
	last := d.Group(group)
	if last == nil {
		last = &pb.GroupProgress{}
	}
	proof, fallback := last.Proof, last.FallbackVersion
	if proof == pb.GroupProgress_no_proof && last.Healthy > 0 && d.State == pb.Deployment_succeeded {
		proof = pb.GroupProgress_proven
	}
	if proof != pb.GroupProgress_no_proof && d.Change == s.basis.change {
		return proof, fallback
	}
	if d.GetState() == pb.Deployment_failed && fallback != nil {
		proof = pb.GroupProgress_unproven
	}

	// A stop, a start, a restart or a change in place leaves the same tasks as far along as they were.
	sameTasks := proof != pb.GroupProgress_no_proof && !s.changesHealth(d.Version, group)
	if proof == pb.GroupProgress_proven && !sameTasks {
		fallback = new(d.Version)
	}
	if fallback != nil && !s.changesHealth(*fallback, group) {
		return pb.GroupProgress_proven, fallback
	} else if sameTasks {
		return proof, fallback
	}

	best := s.bestOldAlloc(group)
	switch {
	case best == nil:
		return pb.GroupProgress_unproven, nil
	case fallback == nil || s.job.Versions[*fallback] == nil:
		return pb.GroupProgress_unproven, new(best.Version())
	}
	return pb.GroupProgress_unproven, fallback
}

// bestOldAlloc returns an alloc of an earlier version that works, or failing
// that one that still may. It returns nil if the group is wholly down.
func (s *survey) bestOldAlloc(group string) (best *store.Alloc) {
	if s.job.Stopped() || len(s.job.Copies(group)) == 0 || len(s.job.Versions) == 1 {
		return nil
	}
	for id, slot := range s.job.Slots {
		i := slices.IndexFunc(slot.Allocs, (*store.Alloc).Wanted)
		if id.Group != group || i < 0 {
			continue
		}
		a := slot.Allocs[i]
		down := !a.Serving() && troubled(a)
		if down || !s.changesHealth(a.Version(), group) {
			continue
		}
		switch {
		case best == nil, available(a) && !available(best):
			best = a
		case available(a) == available(best) && a.Version() > best.Version():
			best = a
		}
	}
	return best
}

// troubled reports whether an alloc that is not serving has a worse reason than that it is starting.
func troubled(a *store.Alloc) bool {
	crashed := func(t *pb.TaskStatus) bool { return t.Restarts > 0 || t.State == pb.TaskStatus_restarting }
	return a.Status.GetHealth() != pb.Status_undecided || slices.ContainsFunc(a.Status.GetTasks(), crashed)
}

// differs reports whether the rollout has yet to take an alloc of that version to the current one.
// New checks apply in place, but may fail every alloc, so they are rolled out if there is anything to lose.
func (s *survey) differs(g *groupSurvey, version uint32) bool {
	if g.fallbackVersion == nil {
		return s.replaces(version, g.spec().Name)
	}
	return s.changesHealth(version, g.spec().Name)
}

// heldBack reports whether the group's outdated allocs are to stay for now.
func (s *survey) heldBack(g *groupSurvey) bool {
	onlyChecks := g.fallback != nil && !s.replaces(g.fallback.Version.Version, g.spec().Name)
	return s.basis.failed || s.unpromoted(g) && !onlyChecks
}

func (s *survey) unpromoted(g *groupSurvey) bool {
	return !s.basis.promoted && g.spec().Update.GetCanary() > 0
}

// keepsNode reports whether a per-node slot stays on a node that the current version rules
// out. It does until that version has been healthy somewhere, as it may suit no node at all.
func (s *survey) keepsNode(g *groupSurvey, id store.SlotID) bool {
	if d := s.job.Deployment; d.GetChange() == s.basis.change && d.Group(id.Group).GetMostHealthy() > 0 {
		return false
	}
	old := g.fallback
	if last := s.job.Slots[id].Last(); last != nil && last.Wanted() {
		old = s.ask(s.job.Versions[last.Version()], id.Group)
	} else if !g.guarded {
		return false
	}
	return old.Suits(s.state.Node(id.Node))
}

// isReached reports whether a slot is one of those that a guarded version has been given.
func (s *survey) isReached(g *groupSurvey, holder, last *store.Alloc) bool {
	switch {
	case !g.guarded || last == nil:
		return false
	case holder != nil:
		return !s.differs(g, holder.Version())
	case g.retreating, last.Intent.GetStop() == pb.Intent_scaled_down, last.Placed.Purpose == pb.Placed_canary && s.heldBack(g):
		return false
	}
	// An older alloc may have come back from a silence, and held the slot since.
	heldSince := func(a *store.Alloc) bool {
		return s.differs(g, a.Version()) && a.Intent.GetStop() != pb.Intent_replaced && !a.Wanted() && endOf(a).After(endOf(last))
	}
	return !s.differs(g, last.Version()) && !slices.ContainsFunc(s.job.Slots[last.Slot()].Allocs, heldSince)
}

// isTrying reports whether a slot counts against the allowance of a guarded version.
func (s *survey) isTrying(f *finding, g *groupSurvey, last *store.Alloc, copies []*store.Alloc) bool {
	current := func(a *store.Alloc) bool { return !s.differs(g, a.Version()) && !f.stopsAlloc(a) }
	// Where two copies must not overlap, the old one is stopped first to make way.
	makingWay := f.holder == nil && last != nil && last.Intent.GetStop() == pb.Intent_replaced && !s.heldBack(g)
	return g.guarded && (f.traits[reached] || makingWay || slices.ContainsFunc(copies, current))
}

// ownAsk returns the version that a slot runs unless the rollout takes it further.
func (g *groupSurvey) ownAsk(state slotState) *placement.Ask {
	if g.guarded && !state.traits[reached] {
		return g.fallback
	}
	return g.ask
}

// exclusive reports whether some version that a slot may be given forbids a second copy.
func (g *groupSurvey) exclusive() bool {
	return g.spec().Exclusive() || g.guarded && g.fallback.Group.Exclusive()
}

// replacesSilent reports whether every such version lets another alloc stand in for one on a silent node.
func (g *groupSurvey) replacesSilent() bool {
	return g.spec().Disconnect.Replace && (!g.guarded || g.fallback.Group.Disconnect.Replace)
}

// allowance returns how many more slots the current version may be given.
func (p *pass) allowance(g *groupSurvey) int {
	limit := int(g.spec().Update.GetMaxParallel())
	switch {
	case !g.guarded || p.unpaced:
		return math.MaxInt
	case p.heldBack(g):
		return 0
	case limit == 0:
		return math.MaxInt
	}
	return limit - g.having(trying) - p.tried[g]
}

// mayTry reports whether an empty slot may be given the current version.
func (p *pass) mayTry(g *groupSurvey, id store.SlotID) bool {
	if g.state(id).traits[trying] && !p.heldBack(g) {
		return p.allowance(g) >= 0 // it is counted already
	}
	return p.allowance(g) > 0
}

// countTrial notes that this pass gives a slot the current version.
func (p *pass) countTrial(g *groupSurvey, id store.SlotID) {
	if !g.state(id).traits[trying] {
		p.tried[g]++
	}
}
