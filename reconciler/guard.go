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
// fails, the group is guarded. The version then has a quota: it gets only as many
// slots as the update block allows. Every other slot that needs an alloc gets the
// fallback, which is the last version that worked. A group in which nothing was
// working has no fallback, and so is not guarded.

// versionGuard says how far a group's current version is trusted. It is fixed for
// the life of an index.
type versionGuard struct {
	proof pb.GroupProgress_Proof
	// fallbackVersion is nil if the group has no fallback.
	fallbackVersion *uint32
	// fallback is the request of that version. It is nil unless that differs from the current one
	// in its tasks or checks.
	fallback *placement.Request
	guarded  bool
	// keepOnlyServing says that the version has failed and the count has been lowered, which may
	// have dropped the slots that work. The version then keeps only the slots in which it serves.
	keepOnlyServing bool
}

// guardOf returns the guard of a group of a service or a system job.
func (ix *jobIndex) guardOf(g *groupIndex) versionGuard {
	name := g.name()
	proof, version := ix.proofAndFallback(name)
	if version == nil || ix.job.Versions[*version].GetSpec().Group(name) == nil {
		return versionGuard{proof: proof}
	}

	guard := versionGuard{proof: proof, fallbackVersion: version}
	if !ix.healthMayDiffer(*version, name) {
		return guard
	}
	guard.fallback = ix.requestFor(ix.job.Versions[*version], name)
	guard.guarded = proof != pb.GroupProgress_proven || ix.inputs.deploymentFailed

	// A slot with data never goes back, as what the new version has written may be of
	// no use to the old one.
	if ix.inputs.deploymentFailed && !g.perNode() && !g.request.Anchored() {
		submittedCount := ix.job.Versions[ix.job.BaseVersion()].GetSpec().Group(name).GetCount()
		guard.keepOnlyServing = g.size < max(submittedCount, guard.fallback.Group.Count)
	}
	return guard
}

// proofAndFallback returns the proof of a group's current version, and its fallback or nil. It
// takes them from the deployment of the current change. Until that is stored, it works them out
// from the deployment before.
func (ix *jobIndex) proofAndFallback(group string) (pb.GroupProgress_Proof, *uint32) {
	d := ix.job.Deployment
	proof, fallback := storedProofAndFallback(d, group)
	if proof != pb.GroupProgress_no_proof && d.Change == ix.inputs.change {
		return proof, fallback
	}

	// A version that has failed is not trusted over the one before it, even if it was proven once.
	if d.GetState() == pb.Deployment_failed && fallback != nil {
		proof = pb.GroupProgress_unproven
	}
	// A stop, a start, a restart or a change in place leaves the same tasks as
	// far along as they were.
	sameTasks := proof != pb.GroupProgress_no_proof && !ix.healthMayDiffer(d.Version, group)
	if proof == pb.GroupProgress_proven && !sameTasks {
		fallback = new(d.Version)
	}

	backOnFallback := fallback != nil && !ix.healthMayDiffer(*fallback, group)
	if backOnFallback {
		return pb.GroupProgress_proven, fallback
	}
	if sameTasks {
		return proof, fallback
	}

	// The tasks are new. They need a fallback only if some old alloc has something to lose.
	best := ix.bestOldAlloc(group)
	switch {
	case best == nil:
		return pb.GroupProgress_unproven, nil
	case fallback == nil || ix.job.Versions[*fallback] == nil:
		return pb.GroupProgress_unproven, new(best.Version())
	}
	return pb.GroupProgress_unproven, fallback
}

// storedProofAndFallback returns what a deployment, which may be nil, says of a group.
// If it has no proof on record but has succeeded with healthy allocs, that is proof enough.
func storedProofAndFallback(d *pb.Deployment, group string) (pb.GroupProgress_Proof, *uint32) {
	progress := d.Group(group)
	if progress == nil {
		return pb.GroupProgress_no_proof, nil
	}
	if progress.Proof == pb.GroupProgress_no_proof && progress.Healthy > 0 && d.State == pb.Deployment_succeeded {
		return pb.GroupProgress_proven, progress.FallbackVersion
	}
	return progress.Proof, progress.FallbackVersion
}

// bestOldAlloc returns an alloc of an earlier version that works, or failing
// that one that still may. It returns nil if the group is wholly down.
func (ix *jobIndex) bestOldAlloc(group string) *store.Alloc {
	if ix.job.Stopped() || len(ix.job.CopiesByNode(group)) == 0 || len(ix.job.Versions) == 1 {
		return nil
	}

	// No alloc beats one of this version that is available, so a large job is seldom searched to its end.
	newest := ix.job.Record.Version
	for newest > 0 && !ix.healthMayDiffer(newest, group) {
		newest--
	}

	var best *store.Alloc
	for id, slot := range ix.job.Slots {
		i := slices.IndexFunc(slot.Allocs, (*store.Alloc).Wanted)
		if id.Group != group || i < 0 {
			continue
		}
		a := slot.Allocs[i]
		if isBroken(a) || !ix.healthMayDiffer(a.Version(), group) {
			continue
		}
		if best == nil || isBetterFallback(a, best) {
			best = a
		}
		if available(best) && best.Version() == newest {
			break
		}
	}
	return best
}

// isBetterFallback prefers an alloc that is available, and then the newer version.
func isBetterFallback(a, b *store.Alloc) bool {
	if available(a) != available(b) {
		return available(a)
	}
	return a.Version() > b.Version()
}

// isBroken reports whether an alloc does not serve, and for a worse reason than
// that it is starting.
func isBroken(a *store.Alloc) bool {
	if a.Serving() {
		return false
	}
	crashed := func(t *pb.TaskStatus) bool { return t.Restarts > 0 || t.State == pb.TaskStatus_restarting }
	return a.Status.GetHealth() != pb.Status_undecided || slices.ContainsFunc(a.Status.GetTasks(), crashed)
}

// hasYetToWork reports whether a group has slots, and its current version is not proven.
func (g *groupIndex) hasYetToWork() bool {
	return g.size > 0 && g.proof != pb.GroupProgress_proven
}

// rolloutHeld reports whether the group's outdated allocs are to stay for now,
// because the deployment has failed or its canaries have yet to be promoted.
func (ix *jobIndex) rolloutHeld(g *groupIndex) bool {
	if ix.inputs.deploymentFailed {
		return true
	}
	if !ix.needsPromotion(g) {
		return false
	}
	// A version that changes only the checks has no canaries.
	onlyChecksDiffer := g.fallback != nil && !ix.tasksDiffer(g.fallback.Version.Version, g.name())
	return !onlyChecksDiffer
}

// needsPromotion reports whether the group asks for canaries, and the current change
// has not been promoted.
func (ix *jobIndex) needsPromotion(g *groupIndex) bool {
	return !ix.inputs.promoted && g.spec().Update.GetCanary() > 0
}

func (ix *jobIndex) isUnpromotedCanary(a *store.Alloc) bool {
	return a.Placed.Purpose == pb.Placed_canary && a.Placed.Change > ix.job.Record.Promoted
}

// keepsRuledOutNode reports whether a per-node slot stays on a node that the current version
// rules out. It does until that version has been healthy somewhere, as it may suit no node at all.
func (d *slotDiffer) keepsRuledOutNode() bool {
	deployment := d.job.Deployment
	if deployment.GetChange() == d.inputs.change && deployment.Group(d.id.Group).GetMostHealthy() > 0 {
		return false
	}

	n := d.state.Node(d.id.Node)
	if last := d.slot.Last(); last != nil && last.Wanted() {
		return d.requestFor(d.job.Versions[last.Version()], d.id.Group).Suits(n)
	}
	return d.group.guarded && d.group.fallback.Suits(n)
}

// isOnNewVersion reports whether a slot is one of those that a guarded version has been given.
// primary is the alloc that fills the slot and last its newest one, and either may be nil.
func (ix *jobIndex) isOnNewVersion(g *groupIndex, primary, last *store.Alloc) bool {
	if !g.guarded || last == nil {
		return false
	}
	if primary != nil {
		return !ix.isOldVersion(g, primary.Version())
	}

	// A vacant slot keeps the version of its last alloc, except in these cases.
	scaledAway := last.Intent.GetStop() == pb.Intent_scaled_down
	onlyCanary := last.Placed.Purpose == pb.Placed_canary && ix.rolloutHeld(g)
	if g.keepOnlyServing || scaledAway || onlyCanary || ix.isOldVersion(g, last.Version()) {
		return false
	}

	// An older alloc may have come back from a silent node, and filled the slot after
	// the last one had ended.
	filledSince := func(a *store.Alloc) bool {
		endedOtherwise := !a.Wanted() && a.Intent.GetStop() != pb.Intent_replaced
		return ix.isOldVersion(g, a.Version()) && endedOtherwise && lastTransition(a).After(lastTransition(last))
	}
	return !slices.ContainsFunc(ix.job.Slots[last.Slot()].Allocs, filledSince)
}

// usesQuota reports whether the slot counts against the quota of a guarded version. It needs
// flagOnNewVersion to have been set.
func (d *slotDiffer) usesQuota(copies []*store.Alloc) bool {
	g := d.group
	if !g.guarded {
		return false
	}

	// Where two copies must not overlap, the old one is stopped first to make way
	// for the new version.
	last := d.slot.Last()
	makingWay := d.diff.primary == nil && last != nil && last.Intent.GetStop() == pb.Intent_replaced && !d.rolloutHeld(g)

	staysOnNewVersion := func(a *store.Alloc) bool { return !d.isOldVersion(g, a.Version()) && !d.diff.stopsAlloc(a) }
	return d.diff.flags[flagOnNewVersion] || makingWay || slices.ContainsFunc(copies, staysOnNewVersion)
}

// requestOfSlot returns the request of the version that a slot runs, unless the
// rollout takes it further.
func (g *groupIndex) requestOfSlot(id store.SlotID) *placement.Request {
	if g.guarded && !g.summary(id).flags[flagOnNewVersion] {
		return g.fallback
	}
	return g.request
}

// perNodeRequests returns the requests of the versions that a vacant per-node slot could be given.
func (ix *jobIndex) perNodeRequests(g *groupIndex, id store.SlotID) []*placement.Request {
	switch {
	case !g.guarded || ix.isOnNewVersion(g, nil, ix.job.Slots[id].Last()):
		return []*placement.Request{g.request}
	case ix.rolloutHeld(g):
		return []*placement.Request{g.fallback}
	}
	return []*placement.Request{g.request, g.fallback}
}

// exclusive reports whether some version that a slot may be given forbids a second copy.
func (g *groupIndex) exclusive() bool {
	if g.spec().Exclusive() {
		return true
	}
	return g.guarded && g.fallback.Group.Exclusive()
}

// replacesSilent reports whether every version that a slot may be given lets another alloc stand in
// for one on a silent node.
func (g *groupIndex) replacesSilent() bool {
	if !g.spec().Disconnect.Replace {
		return false
	}
	return !g.guarded || g.fallback.Group.Disconnect.Replace
}

// remainingQuota returns how many more slots the current version may be given. It is negative if
// that has too many already.
func (p *pass) remainingQuota(g *groupIndex) int {
	maxParallel := int(g.spec().Update.GetMaxParallel())
	switch {
	case !g.guarded || p.preview:
		return math.MaxInt
	case p.rolloutHeld(g):
		return 0
	case maxParallel == 0:
		return math.MaxInt
	}
	return maxParallel - g.countFlag(flagUsesQuota) - p.quotaUsed[g]
}

// hasQuotaFor reports whether an empty slot may be given the current version.
func (p *pass) hasQuotaFor(g *groupIndex, id store.SlotID) bool {
	alreadyCounted := g.summary(id).flags[flagUsesQuota]
	if alreadyCounted && !p.rolloutHeld(g) {
		return p.remainingQuota(g) >= 0
	}
	return p.remainingQuota(g) > 0
}

// useQuota counts a slot that this pass gives the current version.
func (p *pass) useQuota(g *groupIndex, id store.SlotID) {
	if !g.summary(id).flags[flagUsesQuota] {
		p.quotaUsed[g]++
	}
}
