package reconciler

import (
	"fmt"
	"maps"
	"slices"

	"muster/internal/base/textfmt"
	"muster/internal/job/specdiff"
	"muster/pb"
	"muster/reconciler/internal/placement"
	"muster/store"
)

// This file is about slots with data on a node. The store knows where that is.

// homeOf returns the home that a slot must start on to run as ask, or nil if it is free to go anywhere.
func homeOf(state *store.State, ask *placement.Ask, id store.SlotID) *pb.Home {
	if !ask.Anchored() {
		return nil
	}
	return state.Home(ask.Job, id)
}

func (s *survey) homeOf(ask *placement.Ask, id store.SlotID) *pb.Home {
	return homeOf(s.state, ask, id)
}

// pickHome returns the spot for a slot that has data, or false if it is to be
// placed like any other. With a home there is no other, so the spot may be empty.
func (p *pass) pickHome(ask *placement.Ask, id store.SlotID) (spot placement.Spot, decided bool) {
	if home := p.homeOf(ask, id); home != nil {
		if n := p.state.HomeNode(home); n != nil {
			spot, _ = p.ledger.On(ask, n, true)
		}
		return spot, true
	}
	if origin := p.job.Slots[id].Origin(); origin != nil && p.state.Node(origin.Placed.Node) != nil {
		return p.ledger.On(ask, p.state.Node(origin.Placed.Node), false)
	}
	return spot, false
}

// previous returns the alloc whose sticky disk a new one on that node takes over, or "".
func (p *pass) previous(id store.SlotID, node *store.Node) string {
	if origin := p.job.Slots[id].Origin(); origin != nil && origin.Placed.Node == node.Name {
		return origin.ID
	}
	return ""
}

// formerGroups returns the names under which a group that must not run twice may
// still be running: those of groups that the job no longer has, in an earlier version or before a purge.
func (s *survey) formerGroups(g *groupSurvey) []string {
	spec := g.spec()
	if !spec.Exclusive() || g.perNode() {
		return nil
	}
	names := store.Set[string]{}
	for _, version := range s.job.Versions {
		for _, group := range version.Spec.Groups {
			if group.WritesToAny(spec.DataVolumes()) || group.Exclusive() && version.Spec.Group(spec.Name) == nil {
				names.Add(group.Name)
			}
		}
	}
	for id := range s.state.UntrackedSlots(s.job.Key) {
		names.Add(id.Group)
	}
	return slices.DeleteFunc(slices.Sorted(maps.Keys(names)), func(name string) bool { return s.job.Spec().Group(name) != nil })
}

// formerCopy returns an alloc that may still run a slot's work under a former name of its group, or nil.
func (s *survey) formerCopy(g *groupSurvey, id store.SlotID) *store.Alloc {
	for _, name := range g.formerNames {
		if slot := s.job.Slots[store.SlotID{Group: name, Index: id.Index}]; slot != nil {
			if i := slices.IndexFunc(slot.Allocs, (*store.Alloc).Assigned); i >= 0 {
				return slot.Allocs[i]
			}
		}
	}
	return nil
}

// isBequest reports whether a slot of a dropped group has a home that one of the job's groups may yet take over.
func (s *survey) isBequest(id store.SlotID) bool {
	if !s.hasVolumes || id.Run != "" {
		return false
	}
	volumes := s.state.Home(s.job, id).GetVolumes()
	return slices.ContainsFunc(s.job.Spec().Groups, func(g *pb.Group) bool { return g.Anchored() && g.WritesToAny(volumes) })
}

// heirs returns the slots that may take over the data of a slot whose group the job no longer has.
func (s *survey) heirs(id store.SlotID) (slots []store.SlotID) {
	if id.Run != "" || id.Node != "" || s.group(id.Group) != nil {
		return nil
	}
	for _, g := range s.groups {
		if slices.Contains(g.formerNames, id.Group) && id.Index < g.size {
			slots = append(slots, g.slot(id.Index, ""))
		}
	}
	return slots
}

// explainHome says why a slot cannot be filled on the node that it must stay on, and what can be done.
func explainHome(ledger *placement.Ledger, state *store.State, ask *placement.Ask, id store.SlotID) *pb.Waiting {
	job, home := ask.Job, homeOf(state, ask, id)
	w := &pb.Waiting{Kind: pb.Waiting_no_room, Group: id.Group, Reason: "node " + home.Node + " is no longer in the cluster"}
	if n := state.HomeNode(home); n != nil {
		w = ledger.Explain(ask, []*store.Node{n})
	}
	command := fmt.Sprintf("muster start %s --abandon-data", job.Key.Name)
	if last := job.Slots[id].Last(); last != nil {
		command = fmt.Sprintf("muster alloc stop %.8s --abandon-data", last.ID)
	}
	w.Reason = fmt.Sprintf("%s; %s stays on node %s for %s, unless `%s` lets it start elsewhere without its data",
		w.Reason, job.SlotName(id), home.Node, store.Volumes(home), command)
	w.Obstacles = nil // which would be shown in place of the reason
	return w
}

// homedSlots returns, in order, the slots of a group that have a home.
func homedSlots(state *store.State, ask *placement.Ask, run string) (slots []store.SlotID) {
	if !ask.Anchored() {
		return nil
	}
	job, name := ask.Job, ask.Group.Name
	count := ask.Group.Count
	if run == "" {
		count = job.Spec().Group(name).GetCount()
	}
	candidates := store.Set[store.SlotID]{}
	for id := range job.Slots {
		if id.Run == run && id.Group == name {
			candidates.Add(id)
		}
	}
	for id := range state.HomeSlots(job.Key) {
		candidates.Add(store.SlotID{Run: run, Group: name, Index: id.Index})
	}
	for _, id := range slices.SortedFunc(maps.Keys(candidates), store.SlotID.Compare) {
		if id.Index < count && state.Home(job, id) != nil {
			slots = append(slots, id)
		}
	}
	return slots
}

// waitingForHome returns those of homedSlots that have no alloc.
func waitingForHome(state *store.State, ask *placement.Ask, run string) []store.SlotID {
	return slices.DeleteFunc(homedSlots(state, ask, run), func(id store.SlotID) bool {
		slot := ask.Job.Slots[id]
		return slot != nil && (slices.ContainsFunc(slot.Allocs, (*store.Alloc).Assigned) || completed(slot) != nil)
	})
}

// maxAbandoned bounds the slots whose data one request gives up.
const maxAbandoned = 2000

// AbandonData adds to a change that the slots which could not run on their homes
// after it are free to start elsewhere, and says which those are. The others keep their data.
func AbandonData(c *store.Change) (warnings []string) {
	state, job := c.State(), c.Preview()
	if job.Spec().Type != pb.JobSpec_service {
		return nil
	}
	ledger := placement.NewLedger(state)
	var homeless []store.SlotID
	for _, group := range job.Spec().Groups {
		ask := placement.NewAsk(job, job.Current(), group.Name)
		for _, id := range homedSlots(state, ask, "") {
			if !fitsAtHome(ledger, state, ask, id) {
				homeless = append(homeless, id)
			}
		}
	}
	if len(homeless) == 0 {
		return []string{"no data is abandoned, as every slot can run on the node that holds its own; cordon a node to leave it"}
	}
	c.RetryRollout()
	homeless = homeless[:min(len(homeless), maxAbandoned)]
	for _, id := range homeless {
		c.AbandonData(id)
	}
	return []string{"abandoned: " + DescribeHomes(state, job, homeless...)}
}

// DescribeHomes names the data of a few slots, and counts the rest.
func DescribeHomes(state *store.State, job *store.Job, slots ...store.SlotID) string {
	names := make([]string, len(slots))
	for i, id := range slots[:min(len(slots), namedInEvent)] {
		home := state.Home(job, id)
		names[i] = fmt.Sprintf("%s of %s on node %s", store.Volumes(home), job.SlotName(id), home.Node)
	}
	return textfmt.Some(names, namedInEvent)
}

// DataOf names the data that a service has on its nodes, or returns "" if it has none.
func DataOf(state *store.State, job *store.Job) string {
	return DescribeHomes(state, job, slotsWithData(state, job, job.Spec().Groups)...)
}

func slotsWithData(state *store.State, job *store.Job, groups []*pb.Group) (slots []store.SlotID) {
	if job.Spec().Type != pb.JobSpec_service {
		return nil
	}
	for _, group := range groups {
		slots = append(slots, homedSlots(state, placement.NewAsk(job, job.Current(), group.Name), "")...)
	}
	return slots
}

// droppedData names the data that old has and that no group of next mounts, or returns "".
func droppedData(state *store.State, old *store.Job, next *pb.JobSpec) string {
	kept := store.Set[string]{}
	for _, group := range next.Groups {
		for _, volume := range group.DataVolumes() {
			kept.Add(volume)
		}
	}
	dropped := slices.DeleteFunc(slices.Clone(old.Spec().Groups), func(g *pb.Group) bool { return slices.ContainsFunc(g.DataVolumes(), kept.Has) })
	return DescribeHomes(state, old, slotsWithData(state, old, dropped)...)
}

func fitsAtHome(ledger *placement.Ledger, state *store.State, ask *placement.Ask, id store.SlotID) (fits bool) {
	n := state.HomeNode(state.Home(ask.Job, id))
	if n == nil {
		return false
	}
	last := ask.Job.Slots[id].Last()
	if last == nil || !last.Wanted() {
		return ledger.Fits(ask, n)
	}
	// One that can run on as it is needs no room, so a cordon is no reason to give its data up.
	undisturbed := n.Ready() && n.Record.Drain == nil && ask.Suits(n) && !specdiff.Replaces(last.Group(), ask.Group)
	ledger.Without(last, func() { fits = ledger.Fits(ask, n) })
	return fits || undisturbed
}
