package reconciler

import (
	"fmt"
	"slices"

	"google.golang.org/protobuf/proto"

	"muster/pb"
)

// This file holds a deployment's life: it begins with a change to the job, may
// await promotion, and succeeds, fails or is cancelled.

// loadDeployment sets p.deployment to a copy of the stored one, or to a new one
// if the job has changed since. It cancels a deployment that has been overtaken.
func (p *pass) loadDeployment() {
	stored := p.job.Deployment
	p.deployment = proto.CloneOf(stored)
	if p.job.Stopped() {
		if stored.Active() {
			p.endDeployment(pb.Deployment_cancelled, "the job was stopped")
		}
		return
	}

	if change := p.job.Record.Change; stored.GetChange() != change {
		if stored.Active() {
			p.endDeployment(pb.Deployment_cancelled, "a newer change took over")
		}
		p.deployment = &pb.Deployment{Change: change, Version: p.job.BaseVersion(), State: pb.Deployment_running}
	}

	if len(p.deployment.Groups) == 0 {
		for _, group := range p.job.Spec().Groups {
			p.deployment.Groups = append(p.deployment.Groups, &pb.GroupProgress{Name: group.Name})
		}
	}
	for _, progress := range p.deployment.Groups {
		p.initProgress(progress)
	}
}

// initProgress sets a group's guard and its number of canaries, if they are not set yet.
// Each pass does this, because the first old alloc that needs a canary may come to light
// late, when its node is back.
func (p *pass) initProgress(progress *pb.GroupProgress) {
	g := p.serviceGroup(progress.Name)
	if progress.Proof == pb.GroupProgress_no_proof {
		progress.Proof = g.proof
		progress.FallbackVersion = g.fallbackVersion
	}

	if p.deployment.Active() && p.rolloutHeld(g) && progress.Canaries == 0 {
		// Under a guard, a slot that is empty now will get an old alloc too.
		oldSlots := g.countOutdated()
		if g.guarded {
			oldSlots = g.countWanted()
		}
		progress.Canaries = min(g.spec().Update.Canary, uint32(oldSlots))
	}
}

// saveDeployment adds the deployment to the change, if the pass has altered it.
func (p *pass) saveDeployment() {
	if !proto.Equal(p.deployment, p.job.Deployment) {
		p.change.Deployment = p.deployment
	}
}

// advanceDeployment records progress, and promotes, ends or rolls back the deployment.
// It reports whether that has outdated the index, in which case the pass must take no further step.
func (p *pass) advanceDeployment() (indexOutdated bool) {
	d := p.deployment
	if p.job.Record.ScaledFrom != nil {
		p.followScale()
	}
	if d.GetState() == pb.Deployment_failed {
		return p.proveRecoveredGroups()
	}
	if !d.Active() {
		return false
	}

	status := p.updateProgress()
	if status.guardLifted {
		p.invalid = true
	}
	if failure, failed := p.findFailure(); failed {
		p.failDeployment(failure)
		return true
	}

	promotable := status.groupsIn[phaseAwaitingPromotion] > 0 && status.groupsIn[phaseStartingCanaries] == 0
	switch {
	case status.groupsIn[phaseDone] == len(d.Groups) && p.retained.len() == 0:
		p.completeDeployment()
	case !promotable:
		d.State = pb.Deployment_running
	case !status.needsManualPromotion:
		p.change.MarkPromoted()
		return true
	case d.State != pb.Deployment_awaiting_promotion:
		d.State = pb.Deployment_awaiting_promotion
		p.change.Log(pb.Event_deployment, "canaries of version %d are healthy and await promotion", d.Version)
	}
	return status.guardLifted
}

// followScale keeps the counts of a deployment current once it has been scaled,
// even if it has failed.
func (p *pass) followScale() {
	d := p.deployment
	if d.State == pb.Deployment_succeeded {
		return
	}

	d.ScaledVersion = p.job.Record.Version
	for _, progress := range d.Groups {
		g := p.serviceGroup(progress.Name)
		progress.Wanted = uint32(g.countExpected())
		progress.Unsettled = uint32(g.countFlag(flagUnsettled))
	}
}

// proveRecoveredGroups lifts the guard of a failed deployment from each group in which its version
// has since become healthy in every slot. That version is then the last that worked there, however
// long ago the one before it ran. It reports whether there was such a group.
func (p *pass) proveRecoveredGroups() bool {
	if p.job.Stopped() {
		return false
	}

	lifted := false
	for _, progress := range p.deployment.Groups {
		g := p.serviceGroup(progress.Name)
		if g == nil || p.needsPromotion(g) {
			continue
		}
		healthy := g.count(slotHealthy)
		recovered := healthy > 0 && healthy >= g.countExpected()
		alreadyLifted := progress.Proof == pb.GroupProgress_proven && progress.FallbackVersion == nil
		if recovered && !alreadyLifted {
			progress.Proof = pb.GroupProgress_proven
			progress.FallbackVersion = nil
			p.invalid = true
			lifted = true
		}
	}
	return lifted
}

// completeDeployment ends the deployment as a success. Its proven groups no longer
// need their fallbacks.
func (p *pass) completeDeployment() {
	d := p.deployment
	d.Version = p.job.Record.Version
	for _, progress := range d.Groups {
		progress.Unsettled = 0
		if progress.Proof == pb.GroupProgress_proven && progress.FallbackVersion != nil {
			progress.FallbackVersion = nil
			p.invalid = true
		}
	}
	p.endDeployment(pb.Deployment_succeeded, "")

	// At a count of 0 a deployment succeeds with nothing having run, and its version is
	// none to roll back to.
	stable := slices.ContainsFunc(d.Groups, func(g *pb.GroupProgress) bool { return g.Proof == pb.GroupProgress_proven })
	p.change.MarkRolledOut(stable)
}

// failDeployment ends the deployment as a failure, and rolls it back if the group at
// fault asks for that.
func (p *pass) failDeployment(failure deploymentFailure) {
	if failure.alloc != nil {
		p.deployment.FailedAlloc = failure.alloc.ID
	}
	p.endDeployment(pb.Deployment_failed, failure.cause)

	// A rollback that fails is not rolled back in turn.
	if failure.group.spec().Update.AutoRevert && p.deployment.Rollback == nil {
		p.rollBack()
	}
}

// rollBack follows a failed deployment with one of the newest stable version, if there
// is one and it differs.
func (p *pass) rollBack() {
	stable := p.job.NewestStable()
	if stable == nil {
		return
	}
	reverted := p.change.RollBack(stable)
	if !reverted {
		return
	}

	failed := p.deployment
	p.deployment = &pb.Deployment{
		Change:  p.change.Record.Change,
		Version: p.change.Record.Version,
		State:   pb.Deployment_running,
		Rollback: &pb.Rollback{
			Change:      failed.Change,
			Version:     failed.Version,
			Cause:       failed.Cause,
			FailedAlloc: failed.FailedAlloc,
		},
	}
	for _, group := range stable.Spec.Groups {
		progress := &pb.GroupProgress{Name: group.Name, Proof: pb.GroupProgress_proven, FallbackVersion: new(stable.Version)}
		p.deployment.Groups = append(p.deployment.Groups, progress)
	}
}

// endDeployment gives the deployment its last state, and tells of that in an event and
// to the job's webhooks.
func (p *pass) endDeployment(state pb.Deployment_State, cause string) {
	d := p.deployment
	d.State = state
	d.Cause = cause
	for _, progress := range d.Groups {
		progress.Deadline = nil
		progress.NextBatch = nil
	}
	p.change.Log(pb.Event_deployment, "deployment of version %d %s%s", d.Version, state, causeSuffix(cause))

	var outcome pb.Outcome // One that is cancelled has none.
	switch state {
	case pb.Deployment_succeeded:
		outcome = pb.Outcome_success
	case pb.Deployment_failed:
		outcome = pb.Outcome_failure
	}
	p.change.Notify(outcome, fmt.Sprint("change ", d.Change), &pb.Notification{Deployment: d})
}
