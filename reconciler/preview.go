package reconciler

import (
	"cmp"
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"time"

	"muster/internal/job/specdiff"
	"muster/pb"
	"muster/reconciler/internal/placement"
	"muster/store"
)

// This file says what a change to a job would do, before it is committed. The job
// that its functions take is a copy of one in the state, as the change would leave it.

// PreviewLimit is about how many steps a preview stops at.
const PreviewLimit = 100_000

// Preview returns what rolling out job would do to each slot, and what would be
// left waiting. It runs the steps of a real pass, with the limits of the update block lifted.
func Preview(state *store.State, job *store.Job, now time.Time) ([]*pb.Step, []*pb.Waiting) {
	ix := newJobIndex(state, job)
	ix.refreshAll(now)

	p := newPass(ix, newDraft(state, rand.New(rand.NewPCG(0, 0))), PreviewLimit)
	p.preview = true
	p.writePendingUpdates()
	if job.Spec().Batch() {
		p.fillRuns()
	} else {
		p.reconcileGroups()
	}
	p.noteWaiting()

	// What other jobs lose comes first, so that no long list hides it.
	steps := append(p.evictionSteps(), p.slotSteps()...)
	e := explainer{ledger: p.ledger, state: state, job: job}
	return steps, e.explain(p.waiting)
}

func (p *pass) evictionSteps() []*pb.Step {
	var steps []*pb.Step
	for _, a := range p.evicted {
		steps = append(steps, &pb.Step{Action: pb.Step_preempt, Slot: a.Job.SlotName(a.Slot()), FromNode: a.Placed.Node})
	}
	slices.SortStableFunc(steps, func(a, b *pb.Step) int { return cmp.Compare(a.Slot, b.Slot) })
	return steps
}

// slotSteps returns one step for each slot that the pass changes, in the order of the slots.
func (p *pass) slotSteps() []*pb.Step {
	bySlot := map[store.SlotID]*pb.Step{}
	for _, stop := range p.change.Stop {
		a := p.state.Alloc(stop.Alloc.ID)
		bySlot[a.Slot()] = &pb.Step{Action: pb.Step_stop, FromNode: a.Placed.Node}
	}
	for _, move := range p.change.Move {
		a := p.state.Alloc(move.Alloc.ID)
		bySlot[a.Slot()] = &pb.Step{Action: pb.Step_in_place, FromNode: a.Placed.Node, ToNode: a.Placed.Node}
	}
	for _, place := range p.change.Place {
		id := store.SlotOf(place.Placed)
		if step := bySlot[id]; step != nil {
			step.Action = pb.Step_replace
			step.ToNode = place.Placed.Node
		} else {
			bySlot[id] = &pb.Step{Action: pb.Step_start, ToNode: place.Placed.Node}
		}
	}

	steps := make([]*pb.Step, 0, len(bySlot))
	for _, id := range slices.SortedFunc(maps.Keys(bySlot), store.SlotID.Compare) {
		step := bySlot[id]
		step.Slot = p.job.SlotName(id)
		steps = append(steps, step)
	}
	return steps
}

// Warnings says what data the rollout of job would leave behind, and what would hold it up.
func Warnings(state *store.State, job *store.Job) []string {
	stored := state.Job(job.Key)
	if stored == nil {
		return nil
	}

	var warnings []string
	if data := describeDroppedData(state, stored, job.Spec()); data != "" {
		warnings = append(warnings,
			"this version no longer mounts "+data+"; the data stays, and a version that mounts it again goes back there")
	}
	if stored.LiveCount() > 0 {
		warnings = append(warnings, canaryWarnings(state, stored, job)...)
	}
	return warnings
}

// canaryWarnings warns of each group whose canaries would find no room beside the
// allocs of the stored job.
func canaryWarnings(state *store.State, stored, job *store.Job) []string {
	var warnings []string
	ledger := placement.NewLedger(state)
	for _, group := range job.Spec().Groups {
		hasAllocs := len(stored.CopiesByNode(group.Name)) > 0
		if group.Update.GetCanary() == 0 || !hasAllocs || !specdiff.NeedsReplacement(stored.Spec().Group(group.Name), group) {
			continue
		}

		req := placement.NewRequest(job, job.Current(), group.Name)
		if _, fits := ledger.Picker(req).Pick(""); !fits {
			warnings = append(warnings, fmt.Sprintf("the canaries of %s start beside the old allocs, and fit nowhere: %s. "+
				"Unless room comes, the deployment fails at its progress_deadline; without canary, an old alloc would stop first",
				job.GroupName(group.Name), ledger.Explain(req, state.Nodes()).Reason))
		}
	}
	return warnings
}
