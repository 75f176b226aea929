package reconciler

import (
	"cmp"
	"maps"
	"math"
	"math/rand/v2"
	"slices"
	"time"

	"muster/pb"
	"muster/store"
)

// PreviewLimit is about how many steps a preview stops at.
const PreviewLimit = 100_000

// Preview returns what rolling out job would do to each slot, and what would
// be left waiting. job is a copy of one in the state, as a submit would leave it.
// This is the pass that does it for real, with its pace lifted.
func Preview(state *store.State, job *store.Job, now time.Time) ([]*pb.Step, []*pb.Waiting) {
	s := newSurvey(state, job)
	s.refresh(now, math.MaxInt, func(store.SlotID, time.Time) {})
	p := newPass(s, newDraft(state, rand.New(rand.NewPCG(0, 0))), PreviewLimit)
	p.unpaced = true
	if p.doChores(); job.Spec().Batch() {
		p.fillRuns()
	} else {
		p.doGroups()
	}
	p.noteWaiting()

	steps := map[store.SlotID]*pb.Step{}
	add := func(id store.SlotID, action pb.Step_Action, from string) {
		steps[id] = &pb.Step{Action: action, Slot: job.SlotName(id), FromNode: from}
	}
	for _, stop := range p.change.Stop {
		a := state.Alloc(stop.Alloc.ID)
		add(a.Slot(), pb.Step_stop, a.Placed.Node)
	}
	for _, move := range p.change.Move {
		a := state.Alloc(move.Alloc.ID)
		add(a.Slot(), pb.Step_in_place, a.Placed.Node)
		steps[a.Slot()].ToNode = a.Placed.Node
	}
	for _, placement := range p.change.Place {
		id := store.SlotOf(placement.Placed)
		if steps[id] == nil {
			add(id, pb.Step_start, "")
		} else {
			steps[id].Action = pb.Step_replace
		}
		steps[id].ToNode = placement.Placed.Node
	}

	// What others lose comes first, so that no long list hides it.
	var list []*pb.Step
	for _, a := range p.evicted {
		list = append(list, &pb.Step{Action: pb.Step_preempt, Slot: a.Job.SlotName(a.Slot()), FromNode: a.Placed.Node})
	}
	slices.SortStableFunc(list, func(a, b *pb.Step) int { return cmp.Compare(a.Slot, b.Slot) })
	for _, id := range slices.SortedFunc(maps.Keys(steps), store.SlotID.Compare) {
		list = append(list, steps[id])
	}
	return list, explain(p.ledger, state, job, p.waiting)
}
