package reconciler

import (
	"fmt"
	"maps"
	"slices"

	"muster/pb"
	"muster/reconciler/internal/placement"
	"muster/store"
)

// This file keeps slots with their data. The node that holds a slot's data is its
// home, and the store knows which that is.

// homeOf returns the home that a slot must start on to run a request's version, or nil if it is
// free to go anywhere.
func homeOf(state *store.State, req *placement.Request, id store.SlotID) *pb.Home {
	if !req.Anchored() {
		return nil
	}
	return state.Home(req.Job, id)
}

func (ix *jobIndex) homeOf(req *placement.Request, id store.SlotID) *pb.Home {
	return homeOf(ix.state, req, id)
}

// spotAtHome returns the one spot that a slot with a home can have, or false if that node is
// gone or cannot take it.
func (p *pass) spotAtHome(req *placement.Request, home *pb.Home) (placement.Spot, bool) {
	n := p.state.HomeNode(home)
	if n == nil {
		return placement.Spot{}, false
	}
	return p.ledger.SpotOn(req, n, placement.WithEviction)
}

// stickyDiskOwner returns the id of the alloc whose sticky disk a slot's new alloc on that
// node takes over, or "".
func (ix *jobIndex) stickyDiskOwner(id store.SlotID, n *store.Node) string {
	if origin := ix.job.Slots[id].LastStarted(); origin != nil && origin.Placed.Node == n.Name {
		return origin.ID
	}
	return ""
}

// formerGroupNames returns the names under which a group that must not run twice may still
// be running. They are those of groups that the job no longer has, from an earlier version
// or from before a purge.
func (ix *jobIndex) formerGroupNames(g *groupIndex) []string {
	spec := g.spec()
	if !spec.Exclusive() || g.perNode() {
		return nil
	}

	names := store.Set[string]{}
	for _, version := range ix.job.Versions {
		for _, old := range version.Spec.Groups {
			sharesData := old.WritesToAny(spec.DataVolumes())
			mayBeRenamed := old.Exclusive() && version.Spec.Group(spec.Name) == nil
			if sharesData || mayBeRenamed {
				names.Add(old.Name)
			}
		}
	}
	for id := range ix.state.UntrackedSlots(ix.job.Key) {
		names.Add(id.Group)
	}

	stillInJob := func(name string) bool { return ix.job.Spec().Group(name) != nil }
	return slices.DeleteFunc(slices.Sorted(maps.Keys(names)), stillInJob)
}

// copyUnderFormerName returns an alloc that may still run a slot's work under a former name
// of its group, or nil.
func (ix *jobIndex) copyUnderFormerName(g *groupIndex, id store.SlotID) *store.Alloc {
	for _, name := range g.formerNames {
		if a := firstAssigned(ix.storedSlot(store.SlotID{Group: name, Index: id.Index})); a != nil {
			return a
		}
	}
	return nil
}

// firstAssigned returns the oldest of a slot's allocs that is in its node's set, or nil.
func firstAssigned(slot *store.Slot) *store.Alloc {
	for _, a := range slot.Allocs {
		if a.Assigned() {
			return a
		}
	}
	return nil
}

// hasInheritableHome reports whether a slot of a dropped group has a home that one of the job's
// groups may yet take over.
func (ix *jobIndex) hasInheritableHome(id store.SlotID) bool {
	if !ix.hasVolumes || id.Run != "" {
		return false
	}
	volumes := ix.state.Home(ix.job, id).GetVolumes()
	return slices.ContainsFunc(ix.job.Spec().Groups, func(g *pb.Group) bool { return g.Anchored() && g.WritesToAny(volumes) })
}

// renamedSlots returns the slots that may take over the data or the work of a slot
// of a dropped group. They wait for that slot, so they must be diffed whenever it is.
func (ix *jobIndex) renamedSlots(id store.SlotID) []store.SlotID {
	if id.Run != "" || id.Node != "" {
		return nil
	}

	var slots []store.SlotID
	for _, g := range ix.groups {
		if slices.Contains(g.formerNames, id.Group) && id.Index < g.size {
			slots = append(slots, g.slotAt(id.Index))
		}
	}
	return slots
}

// slotsWithHome returns, in order, the slots of a request's group that have a home. run
// is "" for a service.
func slotsWithHome(state *store.State, req *placement.Request, run string) []store.SlotID {
	if !req.Anchored() {
		return nil
	}

	job, group := req.Job, req.Group.Name
	count := req.Group.Count
	if run == "" {
		count = job.Spec().Group(group).GetCount() // The request may be the fallback's, with another count.
	}

	// A home may be on record under another group's name, so each index that
	// has one is a candidate.
	candidates := store.Set[store.SlotID]{}
	if job.HasVolumes() { // Otherwise no alloc gives its slot a home that is not on record.
		for id := range job.Slots {
			if id.Run == run && id.Group == group {
				candidates.Add(id)
			}
		}
	}
	for id := range state.HomeSlots(job.Key) {
		candidates.Add(store.SlotID{Run: run, Group: group, Index: id.Index})
	}

	var slots []store.SlotID
	for _, id := range slices.SortedFunc(maps.Keys(candidates), store.SlotID.Compare) {
		if id.Index < count && state.Home(job, id) != nil {
			slots = append(slots, id)
		}
	}
	return slots
}

// slotsWaitingForHome returns those of slotsWithHome that need an alloc.
func slotsWaitingForHome(state *store.State, req *placement.Request, run string) []store.SlotID {
	return slices.DeleteFunc(slotsWithHome(state, req, run), func(id store.SlotID) bool {
		slot := req.Job.Slots[id]
		if slot == nil {
			return false
		}
		return firstAssigned(slot) != nil || completedAlloc(slot) != nil
	})
}

// explainHome says why a slot cannot be filled on the node that it must stay on,
// and what can be done.
func explainHome(ledger *placement.Ledger, state *store.State, req *placement.Request, id store.SlotID) *pb.Waiting {
	job := req.Job
	home := homeOf(state, req, id)

	var w *pb.Waiting
	if n := state.HomeNode(home); n != nil {
		w = ledger.Explain(req, []*store.Node{n})
	} else {
		w = &pb.Waiting{Kind: pb.Waiting_no_room, Group: id.Group, Reason: "node " + home.Node + " is no longer in the cluster"}
	}

	command := fmt.Sprintf("muster start %s --abandon-data", job.Key.Name)
	if last := job.Slots[id].Last(); last != nil {
		command = fmt.Sprintf("muster alloc stop %.8s --abandon-data", last.ID)
	}
	w.Reason = fmt.Sprintf("%s; %s stays on node %s for %s, unless `%s` lets it start elsewhere without its data",
		w.Reason, job.SlotName(id), home.Node, store.DescribeVolumes(home), command)
	w.Obstacles = nil // They would be shown in place of the reason.
	return w
}
