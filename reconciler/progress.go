package reconciler

import (
	"cmp"
	"fmt"
	"slices"

	"muster/internal/base/textfmt"
	"muster/pb"
	"muster/store"
)

// This file measures how far an active deployment has come in each group, and finds what fails it.

// phase is how far one group's part of a deployment has come.
type phase int

const (
	phaseRolling phase = iota
	phaseStartingCanaries
	phaseAwaitingPromotion
	// phasePaused is for a group that waits for silent nodes, or for a count above zero.
	phasePaused
	phaseDone

	numPhases
)

// deploymentStatus sums up the progress of all groups.
type deploymentStatus struct {
	groupsIn [numPhases]int
	// needsManualPromotion says that a group which awaits promotion does not have auto_promote.
	needsManualPromotion bool
	// guardLifted says that a group has just been proven, and that slots have
	// been waiting for that.
	guardLifted bool
}

// updateProgress brings the counts, the proof and the deadline of each group up to date.
func (p *pass) updateProgress() deploymentStatus {
	var status deploymentStatus
	for _, progress := range p.deployment.Groups {
		g := p.serviceGroup(progress.Name)
		current := p.updateGroupProgress(g, progress)
		status.groupsIn[current]++

		if current == phaseAwaitingPromotion && !g.spec().Update.AutoPromote {
			status.needsManualPromotion = true
		}
		justProven := progress.Proof == pb.GroupProgress_proven && g.proof != pb.GroupProgress_proven
		proofAwaited := g.guarded || p.retained.len() > 0
		if justProven && proofAwaited {
			status.guardLifted = true
		}
	}
	return status
}

// countExpected returns how many slots a deployment waits for. It does not wait for those that wait
// for one certain node.
func (g *groupIndex) countExpected() int {
	return g.countWanted() - g.count(slotNoRoomOnNode, slotAwaitingNode)
}

func (p *pass) updateGroupProgress(g *groupIndex, progress *pb.GroupProgress) phase {
	progress.Wanted = uint32(g.countExpected())
	progress.OutOfReach = uint32(g.outOfReach.len())
	progress.Updated = uint32(g.count(slotStarting, slotHealthy, slotCanaryStarting, slotCanaryHealthy))
	progress.Healthy = uint32(g.count(slotHealthy, slotCanaryHealthy))

	onlyCanaries := p.rolloutHeld(g) && progress.Canaries > 0
	if progress.Healthy > 0 && !onlyCanaries {
		progress.Proof = pb.GroupProgress_proven
	}

	current := p.phaseOf(g, progress, onlyCanaries)
	p.updateDeadline(g, progress, current)
	progress.MostHealthy = max(progress.MostHealthy, progress.Healthy)
	return current
}

// phaseOf returns a group's phase. onlyCanaries says that its rollout may not go
// beyond its canaries yet.
func (p *pass) phaseOf(g *groupIndex, progress *pb.GroupProgress, onlyCanaries bool) phase {
	// A guarded version does not get through by the loss of all of its slots, nor past its
	// promotion by the loss of the old allocs.
	if g.guarded && g.size == 0 && slices.Contains(p.job.Record.ScaledGroups, progress.Name) {
		return phasePaused
	}
	mustBePromoted := onlyCanaries && g.guarded

	if g.countOutdated() == 0 && progress.Healthy == progress.Wanted && !mustBePromoted {
		if progress.OutOfReach > 0 {
			return phasePaused // An old copy may still run on a silent node.
		}
		if progress.Wanted > 0 || !g.perNode() { // A per-node group needs at least one node.
			return phaseDone
		}
	}

	switch {
	case onlyCanaries && g.canariesHealthy(progress):
		return phaseAwaitingPromotion
	case onlyCanaries:
		return phaseStartingCanaries
	case g.silentNodesUseBudget() && progress.Healthy == progress.Updated:
		return phasePaused
	}
	return phaseRolling
}

// canariesHealthy reports whether the group has all the healthy canaries that it needs, or has
// slots for, and at least one.
func (g *groupIndex) canariesHealthy(progress *pb.GroupProgress) bool {
	healthy := g.count(slotCanaryHealthy)
	if g.guarded {
		healthy += g.count(slotHealthy) // These are canaries with no old alloc beside them.
	}
	possible := g.countOutdated() + g.countFlag(flagOnNewVersion)
	return healthy >= min(int(progress.Canaries), possible) && progress.Healthy > 0
}

// silentNodesUseBudget reports whether as many slots wait for silent nodes as may be down at once.
func (g *groupIndex) silentNodesUseBudget() bool {
	maxParallel := int(g.spec().Update.MaxParallel)
	return maxParallel > 0 && !g.perNode() && g.count(slotAwaitingNode) >= maxParallel
}

// updateDeadline sets a group's progress deadline. Its clock runs from the first alloc, starts
// again with each one that turns healthy, and stops while the group waits for a person or a node.
func (p *pass) updateDeadline(g *groupIndex, progress *pb.GroupProgress, current phase) {
	policy := g.spec().Update
	timeout := policy.ProgressDeadline.AsDuration()
	if current == phaseDone || current == phaseAwaitingPromotion || current == phasePaused || timeout == 0 {
		progress.Deadline = nil
		return
	}

	// The time until the next batch may begin does not count.
	start := p.now
	if nextBatch := pb.AsTime(progress.NextBatch); stillToCome(nextBatch, p.now, policy.Stagger.AsDuration()) {
		start = nextBatch
	}

	hasAllocs := progress.Updated > 0 || g.countOutdated() > 0
	begins := progress.Deadline == nil && hasAllocs
	progressed := progress.Healthy > progress.MostHealthy
	if begins || progressed || tooFarAhead(pb.AsTime(progress.Deadline), start, timeout) {
		progress.Deadline = pb.Time(start.Add(timeout))
	}
	if progress.Deadline != nil {
		p.wakeAt(progress.Deadline.AsTime())
	}
}

// deploymentFailure is what fails a deployment.
type deploymentFailure struct {
	group *groupIndex
	cause string
	// alloc is the one at fault. It may be nil.
	alloc *store.Alloc
}

// findFailure reports whether a slot, a pull or a progress deadline fails the deployment.
func (p *pass) findFailure() (deploymentFailure, bool) {
	if id, ok := p.failingDeployment.first(); ok {
		diff := p.diffSlot(id)
		cause := fmt.Sprintf("%s: %s", p.job.SlotName(id), diff.failure)
		return deploymentFailure{group: p.groupOf(id), cause: cause, alloc: diff.failedAlloc}, true
	}
	if failure, failed := p.findFailedPull(); failed {
		return failure, true
	}

	for _, progress := range p.deployment.Groups {
		if progress.Deadline != nil && !progress.Deadline.AsTime().After(p.now) {
			return p.deadlineFailure(p.serviceGroup(progress.Name)), true
		}
	}
	return deploymentFailure{}, false
}

// deadlineFailure describes a group that has missed its progress deadline.
func (p *pass) deadlineFailure(g *groupIndex) deploymentFailure {
	timeout := textfmt.Duration(g.spec().Update.ProgressDeadline.AsDuration())
	failure := deploymentFailure{
		group: g,
		cause: fmt.Sprintf("no progress within the progress_deadline of %s: %s", timeout, p.whyNoProgress(g)),
	}
	if id, ok := g.firstIn(slotCanaryStarting, slotStarting); ok {
		failure.alloc = p.job.Slots[id].Last()
	}
	return failure
}

// whyNoProgress says what a group that makes no progress is waiting for.
func (p *pass) whyNoProgress(g *groupIndex) string {
	if id, ok := g.firstIn(slotCanaryStarting, slotStarting, slotBackingOff, slotGaveUp); ok {
		return fmt.Sprintf("%s: %s", p.job.SlotName(id), cmp.Or(p.job.Slots[id].Last().Cause(), "not healthy yet"))
	}
	if id, ok := g.firstIn(slotAwaitingStop); ok {
		return p.job.SlotName(id) + ": its last alloc has yet to stop"
	}
	if reason := p.whyNoPull(g); reason != "" {
		return reason
	}
	if g.noRoomToUpdate != nil && g.request.HasData() {
		return g.noRoomToUpdate.Reason
	}

	req := cmp.Or(g.noRoomToFill, g.request)
	if slots := slotsWaitingForHome(p.state, req, ""); len(slots) > 0 {
		return explainHome(p.ledger, p.state, req, slots[0]).Reason
	}
	reason := p.ledger.Explain(req, p.state.Nodes()).Reason
	if req != g.request {
		reason = reasonForFallback(req.Version, reason)
	}
	return fmt.Sprintf("%s fits nowhere: %s", p.job.GroupName(g.name()), reason)
}
