package reconciler

import (
	"fmt"

	"muster/pb"
	"muster/store"
)

// This file notes, after a pass, why slots wait. A note of a lack of room has no
// amounts, because those change with every other job. Explain adds them when someone asks.

// explainedRuns is how many of a job's waiting runs get notes. They are the oldest.
const explainedRuns = 3

// noteWaiting sets p.waiting.
func (p *pass) noteWaiting() {
	if p.job.Stopped() {
		return
	}

	// The index still counts the slots that this pass has filled as empty.
	filled := map[groupID]int{}
	for _, place := range p.change.Place {
		if id := store.SlotOf(place.Placed); p.groupOf(id).summary(id).state == slotEmpty {
			filled[groupIDOf(id)]++
		}
	}

	for _, g := range p.groupsToExplain() {
		p.noteNoRoom(g, filled[g.id()])
		p.noteFailedSlots(g)
		p.noteAwaitedNodes(g)
		p.noteHeldRestarts(g)
		p.notePulls(g)
	}
}

func (p *pass) groupsToExplain() []*groupIndex {
	var groups []*groupIndex
	if !p.job.Spec().Batch() {
		for _, group := range p.job.Spec().Groups {
			groups = append(groups, p.serviceGroup(group.Name))
		}
		return groups
	}

	runs := 0
	for r := range p.unplacedRuns.all {
		groups = append(groups, r.groups...)
		runs++
		if runs == explainedRuns {
			break
		}
	}
	return groups
}

// addWaiting adds a note about some of a group's slots, and returns it for the caller to complete.
func (p *pass) addWaiting(g *groupIndex, kind pb.Waiting_Kind, slots int, reason string) *pb.Waiting {
	w := &pb.Waiting{Kind: kind, Group: g.name(), Run: g.runID(), Count: uint32(slots), Reason: reason}
	p.waiting = append(p.waiting, w)
	return w
}

// noteNoRoom notes the slots that wait for room. filled is how many of the group's empty slots
// this pass has filled.
func (p *pass) noteNoRoom(g *groupIndex, filled int) {
	switch {
	case g.noRoomToFill != nil:
		w := p.addWaiting(g, pb.Waiting_no_room, g.count(slotEmpty)-filled, "")
		// This tells a run that waits for its turn from one that is a problem.
		w.Unsuited = g.run != nil && g.noRoomToFill.Unsuited(p.state.Nodes())
		if g.noRoomToFill != g.request {
			w.KeptVersion = new(g.noRoomToFill.Version.Version)
		}
	case g.count(slotNoRoomOnNode) > 0:
		w := p.addWaiting(g, pb.Waiting_no_room, g.count(slotNoRoomOnNode), "")
		if id, _ := g.firstIn(slotNoRoomOnNode); p.perNodeRequests(g, id)[0] != g.request {
			w.KeptVersion = g.fallbackVersion
		}
	case p.job.Spec().Type == pb.JobSpec_system && g.countWanted() == 0:
		p.addWaiting(g, pb.Waiting_no_room, 1, "") // No node suits the group, so it has no slot to count.
	}

	if g.noRoomToUpdate != nil {
		p.waiting = append(p.waiting, g.noRoomToUpdate)
	}
	if g.noRoomToMigrate != nil {
		p.waiting = append(p.waiting, g.noRoomToMigrate)
	}
}

// noteFailedSlots notes the slots that back off, and those of a service that
// get no further attempt.
func (p *pass) noteFailedSlots(g *groupIndex) {
	// A record that this pass writes is not in the state yet. The next pass notes it.
	if id, ok := g.firstIn(slotBackingOff); ok && p.job.Slots[id].Record != nil {
		record := p.job.Slots[id].Record
		w := p.addWaiting(g, pb.Waiting_backoff, g.count(slotBackingOff), record.Cause)
		w.RetryAt = record.RetryAt
	}
	if id, ok := g.firstIn(slotGaveUp); ok && g.run == nil {
		p.addWaiting(g, pb.Waiting_gave_up, g.count(slotGaveUp), p.job.Slots[id].Last().Cause())
	}
}

func (p *pass) noteAwaitedNodes(g *groupIndex) {
	if id, ok := g.firstIn(slotAwaitingNode); ok {
		kind, reason := p.whyAwaitingNode(g, id)
		p.addWaiting(g, kind, g.count(slotAwaitingNode), reason)
	}
}

// noteHeldRestarts notes the slots that still wait to restart for a changed input after this pass.
func (p *pass) noteHeldRestarts(g *groupIndex) {
	held := g.needsRestart.len()
	for id := range p.disrupted {
		if g.needsRestart.has(id) {
			held--
		}
	}
	if held > 0 {
		p.addWaiting(g, pb.Waiting_restart_held, held, p.whyRestartsWait(g))
	}
}

// whyAwaitingNode says which copy a slot in the state slotAwaitingNode waits for, and what a
// person can do about it.
func (p *pass) whyAwaitingNode(g *groupIndex, id store.SlotID) (pb.Waiting_Kind, string) {
	slotName := p.job.SlotName(id)
	mayStillRun := func(node, allocID, flags string) string {
		return fmt.Sprintf("node %s is silent and may still run %s; "+
			"if you know that it does not, say so with `muster alloc stop %.8s%s`", node, slotName, allocID, flags)
	}

	differ := p.newSlotDiffer(id)
	if r := differ.liveRemnant(); r != nil {
		if p.state.Node(r.Node).Ready() {
			reason := fmt.Sprintf("the %s of the job that was purged is still stopping on node %s", slotName, r.Node)
			return pb.Waiting_old_copy_stopping, reason
		}
		return pb.Waiting_node_silent, mayStillRun(r.Node, r.ID, "")
	}
	if a := p.copyUnderFormerName(g, id); a != nil {
		return pb.Waiting_node_silent, mayStillRun(a.Placed.Node, a.ID, " --abandon-data")
	}

	a := firstAssigned(p.storedSlot(id))
	if a == nil {
		reason := fmt.Sprintf("a copy of %s from before the restore may still run; "+
			"`muster cluster status` lists any orphans", slotName)
		return pb.Waiting_node_silent, reason
	}
	if home := p.state.Home(p.job, id); home != nil {
		reason := fmt.Sprintf("node %s is silent, and holds %s of %s; "+
			"bring it back, or if you know that it no longer runs that, "+
			"start it elsewhere without its data with `muster alloc stop %.8s --abandon-data`",
			a.Placed.Node, store.DescribeVolumes(home), slotName, a.ID)
		return pb.Waiting_node_silent, reason
	}
	return pb.Waiting_node_silent, mayStillRun(a.Placed.Node, a.ID, "")
}
