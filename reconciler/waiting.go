package reconciler

import (
	"cmp"
	"fmt"
	"slices"

	"google.golang.org/protobuf/proto"

	"muster/internal/job/specdiff"
	"muster/pb"
	"muster/reconciler/internal/placement"
	"muster/store"
)

// This file says why slots wait.

// explainedRuns is for how many of a job's oldest waiting runs it does.
const explainedRuns = 3

// noteWaiting leaves the amounts of a lack of room to Explain, because those
// change with every other job.
func (p *pass) noteWaiting() {
	if p.job.Stopped() {
		return
	}
	var groups []*groupSurvey
	if p.job.Spec().Batch() {
		runs := 0
		for r := range p.hungry.all {
			if groups, runs = append(groups, r.groups...), runs+1; runs == explainedRuns {
				break
			}
		}
	} else {
		for _, group := range p.job.Spec().Groups {
			groups = append(groups, p.group(group.Name))
		}
	}
	placed := map[groupID]uint32{}
	for _, placement := range p.change.Place {
		if id := store.SlotOf(placement.Placed); p.groups[groupID{id.Run, id.Group}].state(id).standing == empty {
			placed[groupID{id.Run, id.Group}]++
		}
	}
	for _, g := range groups {
		p.noteGroup(g, placed[groupID{g.slot(0, "").Run, g.spec().Name}])
	}
}

func (p *pass) noteGroup(g *groupSurvey, placed uint32) {
	add := func(kind pb.Waiting_Kind, count uint32, reason string) *pb.Waiting {
		w := &pb.Waiting{Kind: kind, Group: g.spec().Name, Run: g.slot(0, "").Run, Count: count, Reason: reason}
		p.waiting = append(p.waiting, w)
		return w
	}
	switch {
	case g.noRoom != nil:
		if w := add(pb.Waiting_no_room, g.total(empty)-placed, ""); g.noRoom != g.ask {
			w.KeptVersion = new(g.noRoom.Version.Version)
		}
	case g.count(crowdedOut) > 0:
		w := add(pb.Waiting_no_room, g.total(crowdedOut), "")
		if id, _ := g.first(crowdedOut); p.nodeAsks(g, id)[0] != g.ask {
			w.KeptVersion = g.fallbackVersion
		}
	case p.job.Spec().Type == pb.JobSpec_system && g.wanted() == 0:
		add(pb.Waiting_no_room, 1, "")
	}
	for _, w := range []*pb.Waiting{g.noRoomToRoll, g.noRoomToMigrate} {
		if w != nil {
			p.waiting = append(p.waiting, w)
		}
	}
	if id, ok := g.first(backingOff); ok && p.job.Slots[id].Record != nil {
		record := p.job.Slots[id].Record
		add(pb.Waiting_backoff, g.total(backingOff), record.Cause).RetryAt = record.RetryAt
	}
	if id, ok := g.first(gaveUp); ok && g.run == nil {
		add(pb.Waiting_gave_up, g.total(gaveUp), p.job.Slots[id].Last().Cause())
	}
	if id, ok := g.first(stranded); ok {
		kind, reason := p.whyStranded(g, id)
		add(kind, g.total(stranded), reason)
	}
	held := g.awaitingRestart.len()
	for id := range p.disturbed {
		if g.awaitingRestart.has(id) {
			held--
		}
	}
	if held > 0 {
		add(pb.Waiting_restart_held, uint32(held), p.whyRestartsWait(g))
	}
}

func (p *pass) whyStranded(g *groupSurvey, id store.SlotID) (pb.Waiting_Kind, string) {
	mayRun := func(node, alloc string, flag string) (pb.Waiting_Kind, string) {
		return pb.Waiting_node_silent, fmt.Sprintf("node %s is silent and may still run %s; if you know that it does not, say so with `muster alloc stop %.8s%s`",
			node, p.job.SlotName(id), alloc, flag)
	}
	if r := p.remnantIn(&finding{}, g, id); r != nil && p.state.Node(r.Node).Ready() {
		return pb.Waiting_old_copy_stopping, fmt.Sprintf("the %s of the job that was purged is still stopping on node %s", p.job.SlotName(id), r.Node)
	} else if r != nil {
		return mayRun(r.Node, r.ID, "")
	}
	if a := p.formerCopy(g, id); a != nil {
		return mayRun(a.Placed.Node, a.ID, " --abandon-data")
	}
	for _, a := range cmp.Or(p.job.Slots[id], &store.Slot{}).Allocs {
		if home := p.state.Home(p.job, id); a.Assigned() && home != nil {
			return pb.Waiting_node_silent, fmt.Sprintf("node %s is silent, and holds %s of %s; bring it back, or if you know that it no longer runs that, "+
				"start it elsewhere without its data with `muster alloc stop %.8s --abandon-data`", a.Placed.Node, store.Volumes(home), p.job.SlotName(id), a.ID)
		} else if a.Assigned() {
			return mayRun(a.Placed.Node, a.ID, "")
		}
	}
	return pb.Waiting_node_silent, fmt.Sprintf("a copy of %s from before the restore may still run; `muster cluster status` lists any orphans", p.job.SlotName(id))
}

// Explain returns why a job's slots wait, with the amounts as they are now.
func Explain(state *store.State, job *store.Job) []*pb.Waiting {
	return explain(placement.NewLedger(state), state, job, job.Waiting)
}

func explain(ledger *placement.Ledger, state *store.State, job *store.Job, waiting []*pb.Waiting) (explained []*pb.Waiting) {
	for _, w := range waiting {
		version := job.Current()
		if run := state.Run(w.Run); run != nil && run.Live() && specdiff.Replaces(job.Versions[run.Version].Spec.Group(w.Group), version.Spec.Group(w.Group)) {
			version = job.Versions[run.Version]
		} else if w.KeptVersion != nil {
			version = job.Versions[*w.KeptVersion]
		}
		if version == nil || version.Spec.Group(w.Group) == nil { // the note is older than the job
			continue
		}
		if w.Kind == pb.Waiting_no_room {
			ask, nodes := placement.NewAsk(job, version, w.Group), state.Nodes()
			if slots := waitingForHome(state, ask, w.Run); len(slots) > 0 {
				own := explainHome(ledger, state, ask, slots[0])
				own.Run, own.Count, own.KeptVersion = w.Run, min(w.Count, uint32(len(slots))), w.KeptVersion
				if explained = append(explained, own); own.Count == w.Count {
					continue
				}
				w = proto.CloneOf(w)
				w.Count -= own.Count
			}
			if version.Spec.PerNode() {
				anySuits := slices.ContainsFunc(nodes, ask.Suits)
				nodes = slices.DeleteFunc(slices.Clone(nodes), func(n *store.Node) bool {
					slot := job.Slots[store.SlotID{Run: w.Run, Group: w.Group, Node: n.Name}]
					return slot.Last() != nil && (slot.Last().Wanted() || w.Run != "" && slot.Last().Claimed()) || ledger.Took(job, w.Group, n)
				})
				if anySuits && !slices.ContainsFunc(nodes, ask.Suits) { // the note is older than the last placement
					continue
				}
			}
			amounts := ledger.Explain(ask, nodes)
			if proto.Merge(amounts, w); w.KeptVersion != nil {
				amounts.Reason = asKept(version, amounts.Reason)
			}
			w = amounts
		}
		explained = append(explained, w)
	}
	return explained
}

// asKept adds to a reason that it is about an older version than the job's.
func asKept(version *pb.Version, reason string) string {
	return fmt.Sprintf("%s; that is for version %d, which slots run while the rollout is held back", reason, version.Version)
}

// Warnings says what will hold up the rollout of job, or be left behind by it, which is a copy of one in
// the state as a submit would leave it.
func Warnings(state *store.State, job *store.Job) (warnings []string) {
	old := state.Job(job.Key)
	if old == nil {
		return nil
	}
	if data := droppedData(state, old, job.Spec()); data != "" {
		warnings = append(warnings, "this version no longer mounts "+data+"; the data stays, and a version that mounts it again goes back there")
	}
	if old.Live() == 0 {
		return warnings
	}
	ledger := placement.NewLedger(state)
	for _, g := range job.Spec().Groups {
		if g.Update.GetCanary() == 0 || len(old.Copies(g.Name)) == 0 || !specdiff.Replaces(old.Spec().Group(g.Name), g) {
			continue
		}
		ask := placement.NewAsk(job, job.Current(), g.Name)
		if _, fits := ledger.Picker(ask).Pick(""); !fits {
			warnings = append(warnings, fmt.Sprintf("the canaries of %s start beside the old allocs, and fit nowhere: %s. "+
				"Unless room comes, the deployment fails at its progress_deadline; without canary, an old alloc would stop first",
				job.GroupName(g.Name), ledger.Explain(ask, state.Nodes()).Reason))
		}
	}
	return warnings
}
