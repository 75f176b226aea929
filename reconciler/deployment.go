package reconciler

import (
	"cmp"
	"fmt"
	"slices"
	"time"

	"google.golang.org/protobuf/proto"

	"muster/internal/base/textfmt"
	"muster/pb"
	"muster/store"
)

// openDeployment sets p.deployment to a copy of the job's, or to a new one if
// the job has changed since.
func (p *pass) openDeployment() {
	record, stored := p.job.Record, p.job.Deployment
	p.deployment = proto.CloneOf(stored)
	if p.job.Stopped() {
		if stored.Active() {
			p.end(pb.Deployment_cancelled, "the job was stopped")
		}
		return
	}
	if stored.GetChange() != record.Change {
		if stored.Active() {
			p.end(pb.Deployment_cancelled, "a newer change took over")
		}
		p.deployment = &pb.Deployment{Change: record.Change, Version: p.job.BaseVersion(), State: pb.Deployment_running}
	}
	if len(p.deployment.Groups) == 0 {
		for _, group := range p.job.Spec().Groups {
			p.deployment.Groups = append(p.deployment.Groups, &pb.GroupProgress{Name: group.Name})
		}
	}
	// The first old alloc may come to light late, when its node is back.
	for _, progress := range p.deployment.Groups {
		g := p.group(progress.Name)
		if progress.Proof == pb.GroupProgress_no_proof {
			progress.Proof, progress.FallbackVersion = g.proof, g.fallbackVersion
		}
		if p.deployment.Active() && p.heldBack(g) && progress.Canaries == 0 {
			slots := g.behind()
			if g.guarded {
				slots = uint32(g.wanted())
			}
			progress.Canaries = min(g.spec().Update.Canary, slots)
		}
	}
}

func (p *pass) closeDeployment() {
	if !proto.Equal(p.deployment, p.job.Deployment) {
		p.change.Deployment = p.deployment
	}
}

func (g *groupSurvey) total(of ...standing) uint32 { return uint32(g.count(of...)) }

// behind counts the slots that an outdated alloc still holds.
func (g *groupSurvey) behind() uint32 {
	return g.total(outdatedDown, outdatedUnproven, outdatedHealthy, canaryStarting, canaryHealthy)
}

// phase is how far one group's part of a deployment has come.
type phase int

const (
	rolling phase = iota
	provingCanaries
	awaitingPromotion
	paused // for silent nodes, or for a count above zero
	done
)

// judgeDeployment records progress, and promotes, ends or rolls back the
// deployment. It reports whether that has outdated the survey.
func (p *pass) judgeDeployment() bool {
	d := p.deployment
	if p.job.Record.ScaledFrom != nil {
		p.followScale()
	}
	if !d.Active() {
		return d.GetState() == pb.Deployment_failed && p.liftStaleGuards()
	}
	opened := false // a group has been proven, and slots have been waiting for that
	phases := map[phase]int{}
	automatic := true
	for _, progress := range d.Groups {
		g := p.group(progress.Name)
		at := p.measure(g, progress)
		phases[at]++
		proven := progress.Proof == pb.GroupProgress_proven && g.proof != pb.GroupProgress_proven
		if proven && (g.guarded || p.lingering.len() > 0) {
			opened, p.expired = true, true
		}
		automatic = automatic && (at != awaitingPromotion || g.spec().Update.AutoPromote)
	}
	if g, cause, alloc := p.culprit(); g != nil {
		if alloc != nil {
			d.FailedAlloc = alloc.ID
		}
		p.fail(g, cause)
		return true
	}

	ready := phases[awaitingPromotion] > 0 && phases[provingCanaries] == 0
	switch {
	case phases[done] == len(d.Groups) && p.lingering.len() == 0:
		p.succeed()
	case ready && automatic:
		p.change.MarkPromoted()
		return true
	case ready && d.State != pb.Deployment_awaiting_promotion:
		d.State = pb.Deployment_awaiting_promotion
		p.change.Log(pb.Event_deployment, "canaries of version %d are healthy and await promotion", d.Version)
	case !ready:
		d.State = pb.Deployment_running
	}
	return opened
}

// liftStaleGuards is for a deployment that has failed. A version that has since come to be healthy in
// every slot of a group is the last that worked there, however long ago the one before it ran.
func (p *pass) liftStaleGuards() (lifted bool) {
	for _, progress := range p.deployment.Groups {
		g := p.group(progress.Name)
		if g == nil || p.job.Stopped() || p.unpromoted(g) || g.count(healthy) == 0 || g.total(healthy) < g.expected() {
			continue
		}
		if progress.Proof != pb.GroupProgress_proven || progress.FallbackVersion != nil {
			progress.Proof, progress.FallbackVersion = pb.GroupProgress_proven, nil
			lifted, p.expired = true, true
		}
	}
	return lifted
}

// followScale keeps the counts of a deployment current once it has been scaled, even if it has failed.
func (p *pass) followScale() {
	d := p.deployment
	if d.State == pb.Deployment_succeeded {
		return
	}
	d.ScaledVersion = p.job.Record.Version
	for _, progress := range d.Groups {
		g := p.group(progress.Name)
		progress.Wanted, progress.Unsettled = g.expected(), uint32(g.having(unsettled))
	}
}

// expected counts the slots that a deployment waits for. A node with no room for a per-node job does not hold up the others.
func (g *groupSurvey) expected() uint32 { return uint32(g.wanted()) - g.total(crowdedOut, stranded) }

// measure brings a group's counts and its deadline up to date.
func (p *pass) measure(g *groupSurvey, progress *pb.GroupProgress) phase {
	policy := g.spec().Update
	progress.Wanted = g.expected()
	progress.OutOfReach = uint32(g.outOfReach.len())
	progress.Updated = g.total(starting, healthy, canaryStarting, canaryHealthy)
	progress.Healthy = g.total(healthy, canaryHealthy)

	gated := p.heldBack(g) && progress.Canaries > 0
	if progress.Healthy > 0 && !gated {
		progress.Proof = pb.GroupProgress_proven
	}
	at := p.phaseOf(g, progress, gated)

	// The clock runs from the first alloc, starts again with each one that turns
	// healthy, and stops while the group waits for a person or a node.
	limit, start := policy.ProgressDeadline.AsDuration(), p.now
	if next := pb.AsTime(progress.NextBatch); stillToCome(next, p.now, policy.Stagger.AsDuration()) {
		start = next
	}
	switch {
	case at == done || at == awaitingPromotion || at == paused || limit == 0:
		progress.Deadline = nil
	case progress.Deadline == nil && progress.Updated+g.behind() > 0, progress.Healthy > progress.MostHealthy,
		pb.AsTime(progress.Deadline).After(start.Add(limit + clockSlack)): // set by a clock that was ahead
		progress.Deadline = pb.Time(start.Add(limit))
	}
	progress.MostHealthy = max(progress.MostHealthy, progress.Healthy)
	if progress.Deadline != nil {
		p.wake = append(p.wake, progress.Deadline.AsTime())
	}
	return at
}

func (p *pass) phaseOf(g *groupSurvey, progress *pb.GroupProgress, gated bool) phase {
	// A guarded version is not let through by the loss of the old allocs, or of all of its slots.
	ownCanaries, canaries := uint32(g.having(reached)), g.total(canaryHealthy)
	if g.guarded {
		canaries += g.total(healthy)
	}
	allHealthy := g.behind() == 0 && progress.Healthy == progress.Wanted && (!gated || !g.guarded)
	limit := g.spec().Update.MaxParallel
	switch {
	case g.guarded && g.size == 0 && slices.Contains(p.job.Record.ScaledGroups, progress.Name):
		return paused
	case allHealthy && progress.OutOfReach > 0:
		return paused // rather than call it done with an old copy out of sight
	case allHealthy && (progress.Wanted > 0 || !g.perNode()):
		return done
	case !gated && limit > 0 && !g.perNode() && g.total(stranded) >= limit && progress.Healthy == progress.Updated:
		return paused // the slots on silent nodes are as many as may be down
	case !gated:
		return rolling
	case canaries < min(progress.Canaries, g.behind()+ownCanaries) || progress.Healthy == 0:
		return provingCanaries
	}
	return awaitingPromotion
}

func latest(a, b time.Time) time.Time {
	if a.After(b) {
		return a
	}
	return b
}

// culprit returns the group that fails the deployment, if one does, and why, and the alloc at fault if there is one.
func (p *pass) culprit() (*groupSurvey, string, *store.Alloc) {
	if id, ok := p.fatal.first(); ok {
		f := p.assess(id)
		return p.group(id.Group), fmt.Sprintf("%s: %s", p.job.SlotName(id), f.fatal), f.culprit
	}
	for _, progress := range p.deployment.Groups {
		if g := p.group(progress.Name); progress.Deadline != nil && !progress.Deadline.AsTime().After(p.now) {
			limit := textfmt.Duration(g.spec().Update.ProgressDeadline.AsDuration())
			var alloc *store.Alloc
			if id, ok := g.first(canaryStarting, starting); ok {
				alloc = p.job.Slots[id].Last()
			}
			return g, fmt.Sprintf("no progress within the progress_deadline of %s: %s", limit, p.holdup(g)), alloc
		}
	}
	return nil, "", nil
}

// holdup says what a group that makes no progress is waiting for.
func (p *pass) holdup(g *groupSurvey) string {
	if id, ok := g.first(canaryStarting, starting, backingOff, gaveUp); ok {
		return fmt.Sprintf("%s: %s", p.job.SlotName(id), cmp.Or(p.job.Slots[id].Last().Cause(), "not healthy yet"))
	}
	if id, ok := g.first(vacating); ok {
		return p.job.SlotName(id) + ": its last alloc has yet to stop"
	}
	if g.noRoomToRoll != nil && g.ask.HasData() {
		return g.noRoomToRoll.Reason
	}
	ask := cmp.Or(g.noRoom, g.ask)
	if slots := waitingForHome(p.state, ask, ""); len(slots) > 0 {
		return explainHome(p.ledger, p.state, ask, slots[0]).Reason
	}
	reason := p.ledger.Explain(ask, p.state.Nodes()).Reason
	if ask != g.ask {
		reason = asKept(ask.Version, reason)
	}
	return fmt.Sprintf("%s fits nowhere: %s", p.job.GroupName(g.spec().Name), reason)
}

func (p *pass) succeed() {
	d := p.deployment
	d.Version = p.job.Record.Version
	for _, progress := range d.Groups {
		progress.Unsettled = 0
		if progress.Proof == pb.GroupProgress_proven && progress.FallbackVersion != nil {
			progress.FallbackVersion, p.expired = nil, true
		}
	}
	p.end(pb.Deployment_succeeded, "")
	// At a count of 0 a deployment succeeds with nothing to show, and is no version to roll back to.
	seen := slices.ContainsFunc(d.Groups, func(g *pb.GroupProgress) bool { return g.Proof == pb.GroupProgress_proven })
	p.change.MarkRolledOut(seen)
}

func (p *pass) fail(g *groupSurvey, cause string) {
	p.end(pb.Deployment_failed, cause)
	failed, stable := p.deployment, p.job.NewestStable()
	// A rollback that fails is not rolled back in turn.
	if !g.spec().Update.AutoRevert || failed.Rollback != nil || stable == nil || !p.change.RollBack(stable) {
		return
	}
	p.deployment = &pb.Deployment{
		Change:   p.change.Record.Change,
		Version:  p.change.Record.Version,
		State:    pb.Deployment_running,
		Rollback: &pb.Rollback{Change: failed.Change, Version: failed.Version, Cause: cause, FailedAlloc: failed.FailedAlloc},
	}
	for _, group := range stable.Spec.Groups {
		progress := &pb.GroupProgress{Name: group.Name, Proof: pb.GroupProgress_proven, FallbackVersion: new(stable.Version)}
		p.deployment.Groups = append(p.deployment.Groups, progress)
	}
}

func (p *pass) end(state pb.Deployment_State, cause string) {
	d := p.deployment
	d.State, d.Cause = state, cause
	for _, progress := range d.Groups {
		progress.Deadline, progress.NextBatch = nil, nil
	}
	if cause != "" {
		cause = ": " + cause
	}
	p.change.Log(pb.Event_deployment, "deployment of version %d %s%s", d.Version, state, cause)
	outcome := map[pb.Deployment_State]pb.Outcome{pb.Deployment_succeeded: pb.Outcome_success, pb.Deployment_failed: pb.Outcome_failure}[state]
	p.change.Notify(outcome, fmt.Sprint("change ", d.Change), &pb.Notification{Deployment: d})
}
