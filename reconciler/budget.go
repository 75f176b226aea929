package reconciler

import (
	"muster/pb"
	"muster/store"
)

// This file holds the disruption budget: how many of a group's slots may be
// unavailable at once. Rollouts, migrations and restarts for changed inputs count
// the same slots, so that their disruptions do not add up.

// available reports whether an alloc serves, and has done so for long enough to
// be healthy. A move to another version keeps that verdict, unless it brings new checks.
func available(a *store.Alloc) bool {
	if !a.Serving() || a.Status.Health != pb.Status_healthy {
		return false
	}
	if a.Status.Version == a.Version() {
		return true
	}
	judged := a.Job.Versions[a.Status.Version].GetSpec().Group(a.Placed.Group)
	return a.Group().SameChecks(judged)
}

// servingAlloc returns the alloc that a slot's availability rests on, or nil. That is its primary,
// unless a canary is available where the primary is not, or serves where it does not.
func (diff *slotDiff) servingAlloc() *store.Alloc {
	primary, canary := diff.primary, diff.canary
	if canary == nil || !canary.Serving() || available(primary) {
		return primary
	}
	if available(canary) || !primary.Serving() {
		return canary
	}
	return primary
}

// mayTakeDown reports whether a slot's alloc may be stopped or restarted now.
// maxDown is how many slots may be unavailable, and zero allows any number.
//
// warmingPeers is how many warming slots wait for the same thing as this one.
// They count as unavailable already, and must not wait for each other for ever.
func (p *pass) mayTakeDown(g *groupIndex, id store.SlotID, maxDown uint32, warmingPeers int) bool {
	if maxDown == 0 || p.preview {
		return true
	}

	flags := g.summary(id).flags
	down := g.countDown() + p.takenDown[g]
	switch {
	case flags[flagWarming]:
		return down-warmingPeers < int(maxDown)
	case flags[flagUnavailable]:
		return true // An alloc that does not serve costs nothing.
	}
	return down < int(maxDown)
}

// takeDown charges the budget for what mayTakeDown has allowed.
func (p *pass) takeDown(g *groupIndex, id store.SlotID) {
	if g.serves(id) {
		p.takenDown[g]++
	}
	p.disrupted.Add(id)
}

// giveBack undoes takeDown and useQuota, for a slot whose alloc is left as it is after all.
func (p *pass) giveBack(g *groupIndex, id store.SlotID) {
	if g.serves(id) {
		p.takenDown[g]--
	}
	delete(p.disrupted, id)
	if !g.summary(id).flags[flagUsesQuota] {
		p.quotaUsed[g]--
	}
}

// serves reports whether a slot has an alloc that serves, even if that is not healthy yet.
func (g *groupIndex) serves(id store.SlotID) bool {
	flags := g.summary(id).flags
	return !flags[flagUnavailable] || flags[flagWarming]
}

// countDown returns how many slots count against the budget. Fresh slots that find no room
// are left out: nothing is lost with them, and the next version may be what makes them fit.
func (g *groupIndex) countDown() int {
	if g.noRoomToFill != nil {
		return g.flagCounts[flagUnavailable]
	}
	return g.countFlag(flagUnavailable)
}

// countWarmingIn returns how many slots of a set have flagWarming.
func (g *groupIndex) countWarmingIn(slots *orderedSet[store.SlotID]) int {
	if g.countFlag(flagWarming) == 0 {
		return 0
	}

	n := 0
	for id := range slots.all {
		if g.summary(id).flags[flagWarming] {
			n++
		}
	}
	return n
}

// waitForStagger reports whether the group's last batch of updates was too recent
// for the next to begin. If so, it has the job woken when that may.
func (p *pass) waitForStagger(g *groupIndex) bool {
	nextBatch := pb.AsTime(p.deployment.Group(g.name()).GetNextBatch())
	if p.preview || !stillToCome(nextBatch, p.now, g.spec().Update.Stagger.AsDuration()) {
		return false
	}
	p.wakeAt(nextBatch)
	return true
}

// startStagger records that a batch of updates begins now, so that the next one
// waits for the stagger.
func (p *pass) startStagger(g *groupIndex) {
	progress := p.deployment.Group(g.name())
	if stagger := g.spec().Update.Stagger.AsDuration(); stagger > 0 && progress != nil {
		progress.NextBatch = pb.Time(p.now.Add(stagger))
	}
}
