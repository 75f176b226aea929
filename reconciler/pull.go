package reconciler

import (
	"cmp"
	"crypto/sha256"
	"fmt"
	"maps"
	"slices"

	"muster/pb"
	"muster/reconciler/internal/placement"
	"muster/store"
)

// This file keeps an alloc running until the images of the one that replaces it have been pulled.
//
// When a slot's turn has come and a node has been found for its next alloc, the pass writes nothing.
// It asks that node for a [store.Pull], and the node's answer brings the pass that replaces the alloc.
// No room is reserved meanwhile. If the node has lost it by then, the slot waits for another one's pull.

// maxPullWaits is how many of a group's slots may wait for pulls at once, whatever its update
// block allows. It bounds the cost of a pass, and what a rollout asks of a registry.
const maxPullWaits = 100

// pullWaits is what a pass has found of the slots of one group that wait for pulls.
type pullWaits struct {
	slots int
	// reason is that of the first slot whose node has something to say.
	reason string
}

// pullID returns the id of the pull that an alloc for a request needs. Each change of the job
// has pulls of its own, since a tag may have moved or a failure been mended. A scale during a rollout has not.
func (ix *jobIndex) pullID(req *placement.Request) string {
	version := min(req.Version.Version, ix.job.BaseVersion())
	sum := sha256.Sum256(fmt.Appendf(nil, "%s %d %d %s", ix.inputs.jobID, ix.inputs.change, version, req.Group.Name))
	return fmt.Sprintf("pull-%x", sum[:8])
}

// pullFor returns the pull that an alloc for a request needs, or nil if no node has been asked for it.
func (ix *jobIndex) pullFor(req *placement.Request) *store.Pull {
	pulls := ix.state.PullsOf(ix.job.Key)
	if len(pulls) == 0 {
		return nil
	}
	return pulls[ix.pullID(req)]
}

// pullTarget returns the node that has been asked to pull for a slot's next alloc, or nil.
func (ix *jobIndex) pullTarget(req *placement.Request, id store.SlotID) *store.Node {
	name := ix.pullFor(req).Target(id)
	if name == "" {
		return nil
	}
	return ix.state.Node(name)
}

// mustPullFirst reports whether old has to run on until the images for a request have been pulled.
// One that does not run has nothing to lose.
func (p *pass) mustPullFirst(req *placement.Request, old *store.Alloc) bool {
	return !p.preview && old.Status.GetState() == pb.Status_running && req.Group.PullsImages()
}

// needsPull reports whether a node has yet to pull the images for a request. A node that
// cannot pull ahead does so when its alloc starts.
func (p *pass) needsPull(req *placement.Request, n *store.Node) bool {
	return n.Record.Info.HasFeature(pb.PullAhead) && !p.pullFor(req).On(n.Name).Done()
}

// waitForAbsentTarget reports whether a slot waits for the node that pulls for it, which is between
// two sessions. A restart of its agent is no reason to pull elsewhere, nor to say that there is no room.
func (p *pass) waitForAbsentTarget(g *groupIndex, req *placement.Request, id store.SlotID) bool {
	n := p.pullTarget(req, id)
	if n == nil || n.Online || !n.Ready() {
		return false
	}
	p.awaitPull(g, req, id, n)
	return true
}

// waitForPull reports whether a slot must wait for a pull before old gives way to an alloc on n, and asks for that pull.
func (p *pass) waitForPull(g *groupIndex, req *placement.Request, id store.SlotID, old *store.Alloc, n *store.Node) bool {
	if !p.needsPull(req, n) {
		p.pullsInUse.Add(p.pullID(req))
		return false
	}
	if n.Name != old.Placed.Node {
		if likely := p.rehearse(req, id, old); likely != nil && p.needsPull(req, likely) {
			n = likely
		}
	}
	p.awaitPull(g, req, id, n)
	return true
}

// rehearse returns the node that a slot's next alloc would get if the slots that wait before it had
// theirs, or nil. Slots that wait take no room in the plan's ledger, which would send them all to one node.
func (p *pass) rehearse(req *placement.Request, id store.SlotID, old *store.Alloc) *store.Node {
	if p.rehearsal == nil {
		p.rehearsal = newPass(p.jobIndex, newDraft(p.state, p.rng), 0)
	}
	r := p.rehearsal

	r.ledger.Release(old)
	spot, fits := r.findReplacementSpot(req, id, old)
	if !fits {
		return nil
	}
	r.ledger.Reserve(req, spot, r.rng)
	return spot.Node
}

// awaitPull has a slot wait for a node to pull the images for a request, and asks the node unless that has been done.
func (p *pass) awaitPull(g *groupIndex, req *placement.Request, id store.SlotID, n *store.Node) {
	pullID, pull := p.pullID(req), p.pullFor(req)
	p.pullsInUse.Add(pullID)
	if pull.Target(id) != n.Name {
		subject := store.PullSubject{ID: pullID, Job: p.job.Key, Version: req.Version, Group: req.Group.Name}
		p.notes = append(p.notes, store.NotePullWanted(subject, id, n.Name))
	}

	waits := p.pullWaits[g]
	waits.slots++
	waits.reason = cmp.Or(waits.reason, describePull(n, pull.On(n.Name)))
	p.pullWaits[g] = waits
	g.awaitsPull = true
}

// describePull says how far a node is with its part of a pull, which may be nil. It
// returns "" until the node has said something, which it does only of a pull that takes a while.
func describePull(n *store.Node, part *store.NodePull) string {
	switch {
	case n.Stalled():
		return fmt.Sprintf("the disk of node %s does not answer", n.Name)
	case !n.Online:
		return fmt.Sprintf("node %s is not connected", n.Name)
	case part == nil || part.Status.GetCause() == "":
		return ""
	}
	return fmt.Sprintf("on node %s: %s", n.Name, part.Status.Cause)
}

// resumeAfterPull has a group whose slots have waited for pulls try them again, even if others have found no room.
func (g *groupIndex) resumeAfterPull() {
	if g.awaitsPull {
		g.awaitsPull = false
		g.unblockReplacing()
	}
}

// notePulls notes the slots that wait for pulls.
func (p *pass) notePulls(g *groupIndex) {
	if waits := p.pullWaits[g]; waits.reason != "" {
		p.addWaiting(g, pb.Waiting_pulling, waits.slots, waits.reason)
	}
}

// findFailedPull reports whether a node has failed to pull the images of the version that is being rolled out.
func (p *pass) findFailedPull() (deploymentFailure, bool) {
	for _, progress := range p.deployment.Groups {
		g := p.serviceGroup(progress.Name)
		pull := p.pullFor(g.request)
		if pull == nil || len(pull.Failed) == 0 {
			continue
		}
		node := slices.Min(slices.Collect(maps.Keys(pull.Failed)))
		cause := fmt.Sprintf("%s on node %s: %s", p.job.GroupName(g.name()), node, pull.On(node).Status.Cause)
		return deploymentFailure{group: g, cause: cause}, true
	}
	return deploymentFailure{}, false
}

// whyNoPull says what keeps a pull for the group's rollout from ending, or returns "" if none is under way.
func (p *pass) whyNoPull(g *groupIndex) string {
	pull := p.pullFor(g.request)
	if pull == nil {
		return ""
	}
	for id := range g.slotsIn(slotOutdatedDown, slotOutdatedWarming, slotOutdatedHealthy) {
		n := p.state.Node(pull.Target(id))
		if n != nil && !pull.On(n.Name).Done() {
			return p.job.SlotName(id) + " waits for its images: " + cmp.Or(describePull(n, pull.On(n.Name)), "on node "+n.Name)
		}
	}
	return ""
}

// endPulls ends the job's pulls that are of no more use.
func (p *pass) endPulls() {
	pulls := p.state.PullsOf(p.job.Key)
	if len(pulls) == 0 {
		return
	}
	for _, id := range slices.Sorted(maps.Keys(pulls)) {
		if !p.pullsInUse.Has(id) && !p.mayNeed(pulls[id]) {
			p.notes = append(p.notes, store.NotePullEnded(p.job.Key, id))
		}
	}
}

// mayNeed reports whether a pull that no slot has waited for in this pass is still worth keeping.
// While it lasts no node is asked twice, and the images stay for the allocs that have yet to start.
func (p *pass) mayNeed(pull *store.Pull) bool {
	g := p.serviceGroup(pull.Group)
	if g == nil || p.job.Stopped() {
		return false
	}
	isOfFallback := g.fallback != nil && pull.ID == p.pullID(g.fallback)
	if pull.ID != p.pullID(g.request) && !isOfFallback {
		return false
	}

	triedEverySlot := slices.Contains(p.filledGroups, g) && !p.full()
	if !triedEverySlot || p.deployment.Active() || g.count(slotAwaitingStop) > 0 {
		return true
	}
	return !p.inputs.deploymentFailed && g.count(slotEmpty, slotStarting) > 0 && len(pull.Failed) == 0
}
