package reconciler

import (
	"cmp"
	"slices"

	"muster/pb"
	"muster/store"
)

// diffServiceSlot diffs a wanted slot of a service or a system job. copies are its wanted
// allocs, oldest first.
func (d *slotDiffer) diffServiceSlot(copies []*store.Alloc) {
	remaining := d.leaveFlappingNode(slices.Clone(copies))
	remaining = d.resolveDuplicates(remaining)

	var inTouch []*store.Alloc
	for _, a := range remaining {
		switch {
		case !d.onSilentNode(a):
			inTouch = append(inTouch, a)
		case d.outdated(d.group, a):
			d.diff.outOfReach = true
		}
	}

	switch {
	case len(inTouch) > 0:
		d.diffFilledSlot(inTouch)
	case d.id.Node == "" || d.takesPerNodeWork(d.state.Node(d.id.Node)):
		d.diffVacantSlot()
	}
	d.setFlags(copies)
	d.diffRestarts(copies)
}

// diffFilledSlot diffs a slot that has wanted allocs on nodes that are in touch:
// its primary, and perhaps others that are to take over from it.
func (d *slotDiffer) diffFilledSlot(allocs []*store.Alloc) {
	// The oldest alloc is the primary, unless it is a canary beside which an older
	// version was started later.
	if len(allocs) > 1 && d.isUnpromotedCanary(allocs[0]) && allocs[1].Version() < allocs[0].Version() {
		allocs[0], allocs[1] = allocs[1], allocs[0]
	}
	primary, extras := d.diffDrain(allocs[0], allocs[1:])
	d.diff.primary = primary
	d.diff.canary = d.chooseCanary(primary, extras)

	switch {
	case d.diff.canary != nil:
		d.diffWithCanary()
	case d.outdated(d.group, primary):
		d.diffOutdated()
	default:
		d.diffUpToDate()
	}

	if d.group.guarded && d.rolloutHeld(d.group) && !d.isOldVersion(d.group, primary.Version()) {
		d.diffHeldVersion(len(allocs) == 1)
	}
}

// chooseCanary returns the newest of the extra allocs that may take over from the primary, or nil.
// It stops the others.
func (d *slotDiffer) chooseCanary(primary *store.Alloc, extras []*store.Alloc) *store.Alloc {
	var canary *store.Alloc
	for _, a := range slices.Backward(extras) {
		switch {
		case canary == nil && d.mayTakeOver(a, primary):
			canary = a
		case a.Placed.Purpose == pb.Placed_canary:
			d.stop(a, pb.Intent_canary_dropped)
		default:
			d.stop(a, pb.Intent_surplus)
		}
	}
	return canary
}

// mayTakeOver reports whether an alloc is worth keeping beside the primary. Once the
// deployment has failed, it is only for as long as it is available and the primary is not.
func (d *slotDiffer) mayTakeOver(a, primary *store.Alloc) bool {
	if !d.outdated(d.group, primary) || d.outdated(d.group, a) {
		return false
	}
	if d.inputs.deploymentFailed {
		return available(a) && !available(primary)
	}
	return true
}

// diffWithCanary hands the slot over to its canary, once that is healthy and the rollout may go on.
func (d *slotDiffer) diffWithCanary() {
	healthy := d.judgeHealth(d.diff.canary)
	switch {
	case !healthy:
		d.diff.state = slotCanaryStarting
	case d.rolloutHeld(d.group):
		d.diff.state = slotCanaryHealthy
	default:
		d.stop(d.diff.primary, pb.Intent_replaced)
		d.diff.primary = d.diff.canary
		d.diff.canary = nil
		d.diff.state = slotHealthy
	}
}

// diffOutdated diffs a slot whose primary is outdated and has no canary beside it.
func (d *slotDiffer) diffOutdated() {
	switch primary := d.diff.primary; {
	case available(primary):
		d.diff.state = slotOutdatedHealthy
	case primary.Serving():
		d.diff.state = slotOutdatedWarming
	default:
		d.diff.state = slotOutdatedDown
	}

	last := d.slot.Last()
	if failedByItself(last) && last.Placed.Purpose == pb.Placed_canary && last.Placed.Change == d.inputs.change {
		d.failDeployment(last, "the canary failed: "+last.Cause())
	}
}

// diffUpToDate diffs a slot whose primary needs no rollout.
func (d *slotDiffer) diffUpToDate() {
	healthy := d.judgeHealth(d.diff.primary)
	if healthy {
		d.diff.state = slotHealthy
	} else {
		d.diff.state = slotStarting
	}
}

// judgeHealth reports whether an alloc that needs no rollout is healthy. It moves the
// alloc to the current version in place, and fails the deployment if the alloc is unhealthy.
func (d *slotDiffer) judgeHealth(a *store.Alloc) bool {
	// The node's verdict on a version from before this change says nothing of the change.
	if a.Version() < d.job.BaseVersion() {
		d.diff.moves = append(d.diff.moves, a)
		return false
	}

	// Any later version comes from a scale during the rollout. A move has the node judge an
	// alloc anew unless it is healthy, and a scale must not put the verdict off. So only a
	// healthy alloc moves.
	health := a.Health()
	if health == pb.Status_healthy && a.Version() != d.job.Record.Version {
		d.diff.moves = append(d.diff.moves, a)
	}
	if health == pb.Status_unhealthy {
		d.failDeployment(a, cmp.Or(a.Cause(), "it is unhealthy"))
	}
	return health == pb.Status_healthy
}

func (d *slotDiffer) failDeployment(a *store.Alloc, cause string) {
	d.diff.failure = cause
	d.diff.failedAlloc = a
}

// diffHeldVersion diffs a slot whose primary runs a guarded version while the rollout is
// held. If that version is not to have the slot to itself, it brings the fallback back.
// alone says that the primary is the only alloc in touch.
func (d *slotDiffer) diffHeldVersion(alone bool) {
	primary := d.diff.primary
	isCanary := d.isUnpromotedCanary(primary)
	switch {
	case d.inputs.deploymentFailed && isCanary && !primary.Serving():
		d.stop(primary, pb.Intent_canary_dropped)
	case d.group.keepOnlyServing && !primary.Serving():
		d.stop(primary, pb.Intent_replaced)
	case isCanary && alone && !d.group.fallback.Group.Exclusive():
		d.diff.needsFallback = true
		if failedByItself(d.slot.Last()) {
			record := d.recordFailure()
			d.diff.needsFallback = d.mayRetry(record)
		}
	}
}

// diffVacantSlot diffs a slot that has no wanted alloc on a node that is in touch.
func (d *slotDiffer) diffVacantSlot() {
	if state, blocked := d.waitForOldCopy(); blocked {
		d.diff.state = state
		if state == slotAwaitingNode {
			d.diff.outOfReach = true
		}
		return
	}

	d.diff.state = d.fillableState()
	if last := d.slot.Last(); failedByItself(last) {
		d.diffAfterFailure(last)
	}
}

// diffAfterFailure applies the reschedule policy to a vacant slot whose last alloc has failed.
func (d *slotDiffer) diffAfterFailure(last *store.Alloc) {
	g := d.group

	// The failures of an old version are no reason to keep a new one waiting. Under a guard the
	// slot may get the old one again.
	superseded := d.superseded(g, last)
	if superseded && !g.guarded {
		return
	}

	record := d.recordFailure()
	returnsToFallback := g.keepOnlyServing && !d.isOldVersion(g, last.Version())
	if returnsToFallback || record.Change != d.inputs.change {
		return
	}

	switch {
	case record.RetryAt == nil:
		d.diff.state = slotGaveUp
	case d.backsOff(record):
		d.diff.state = slotBackingOff
	}
	if !superseded && d.failureEndsDeployment(last) {
		d.failDeployment(last, record.Cause)
	}
}

// failureEndsDeployment reports whether the failure of an up-to-date alloc fails the deployment.
func (d *slotDiffer) failureEndsDeployment(failed *store.Alloc) bool {
	if failed.Placed.Change == d.inputs.change || d.group.hasYetToWork() {
		return true
	}

	// The alloc is from before the deployment, and its tasks have worked. It counts only if there
	// is no hope for the slot.
	unstartable := slices.ContainsFunc(failed.Status.Tasks, func(t *pb.TaskStatus) bool {
		return t.State == pb.TaskStatus_unstartable
	})
	noDeadline := d.group.spec().Update.ProgressDeadline.AsDuration() == 0
	return d.diff.state == slotGaveUp || unstartable || noDeadline
}

// setFlags sets the flags of a service's slot, once the rest of its diff is known.
func (d *slotDiffer) setFlags(copies []*store.Alloc) {
	// No other node can stand in for a per-node slot's. So one that waits for its node
	// holds up no other slot.
	state := d.diff.state
	awaitsOwnNode := state == slotAwaitingNode && d.id.Node != ""
	if state == slotUnwanted || state == slotNoRoomOnNode || awaitsOwnNode {
		return
	}

	flags := &d.diff.flags
	serving := d.diff.servingAlloc()
	flags[flagUnavailable] = serving == nil || !available(serving)
	flags[flagWarming] = serving != nil && serving.Serving() && !available(serving)

	primary := d.diff.primary
	flags[flagOnNewVersion] = d.isOnNewVersion(d.group, primary, d.slot.Last())
	flags[flagUsesQuota] = d.usesQuota(copies)

	awaitsVerdict := primary != nil && primary.Status.GetHealth() == pb.Status_undecided
	flags[flagUnsettled] = state == slotEmpty || awaitsVerdict
}
