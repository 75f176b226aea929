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

// This file says what a change to a job would do, before it is committed.

// PreviewLimit is about how many steps a preview stops at.
const PreviewLimit = 100_000

// previewSlotsPerKey is below the planner's slotsPerKey, since writes wait for a preview and gain nothing by it.
const previewSlotsPerKey = slotsPerKey / 10

// A Preview works out what a change would do to each slot of its job, and what would be left
// waiting. It runs the steps of real passes, with the limits of the update block lifted.
//
// Like the planner it does a bounded amount of work in each view of the state, so a large job
// holds up no writer. Nothing is committed between its passes. Instead they share one ledger,
// and each files the slots that it has dealt with in the index as if its writes had been made.
type Preview struct {
	change *store.Change
	// storedRecord is the job's record that the change was made against. It is nil for a new job.
	storedRecord *pb.JobRecord
	now          time.Time
	// keyLimit is keysPerJob, unless a test lowers it.
	keyLimit int

	// index is of a copy of the job, as the change would leave it.
	index *jobIndex
	draft *draft

	// updated holds the slots whose pending updates have been taken.
	updated store.Set[store.SlotID]

	slotSteps map[store.SlotID]*pb.Step
	evictions []*pb.Step
	waiting   []*pb.Waiting
}

// NewPreview begins the preview of a change. It is called in the view that the change was made in.
func NewPreview(c *store.Change, now time.Time) *Preview {
	state := c.State()
	index := newJobIndex(state, c.Preview())
	index.frozen = store.Set[store.SlotID]{}
	return &Preview{
		change:       c,
		storedRecord: storedRecordOf(state, c.Key),
		now:          now,
		keyLimit:     keysPerJob,
		index:        index,
		draft:        newDraft(state, rand.New(rand.NewPCG(0, 0))),
		updated:      store.Set[store.SlotID]{},
		slotSteps:    map[store.SlotID]*pb.Step{},
	}
}

func storedRecordOf(state *store.State, key store.JobKey) *pb.JobRecord {
	if job := state.Job(key); job != nil {
		return job.Record
	}
	return nil
}

// Outdated reports whether the job itself has changed since the preview began, so that
// it must begin again. It is called inside a view, before each Advance.
func (v *Preview) Outdated() bool {
	return storedRecordOf(v.index.state, v.change.Key) != v.storedRecord || !v.index.validFor(v.change.Preview())
}

// Advance does one view's share of the work, and reports whether the preview is then complete.
// delta is what has changed since the last view.
func (v *Preview) Advance(delta *store.Delta) bool {
	if !v.refreshIndex(delta) || !v.writePendingUpdates() {
		return false
	}

	p := v.newPass()
	if p.job.Spec().Batch() {
		p.fillRuns()
	} else {
		p.reconcileGroups()
	}
	changed := v.addSteps(p)

	if p.full() && len(v.slotSteps)+len(v.evictions) < PreviewLimit {
		for _, id := range slices.AppendSeq(append(changed, p.passedOver...), maps.Keys(p.disrupted)) {
			v.fileAsDone(id)
		}
		return false
	}
	p.noteWaiting()
	v.waiting = explainer{ledger: p.ledger, state: p.state, job: p.job}.explain(p.waiting)
	return true
}

// Result returns the steps, in the order of their slots, and what would wait. It needs no view.
func (v *Preview) Result() ([]*pb.Step, []*pb.Waiting) {
	// What other jobs lose comes first, so that no long list hides it.
	steps := slices.Clone(v.evictions)
	slices.SortStableFunc(steps, func(a, b *pb.Step) int { return cmp.Compare(a.Slot, b.Slot) })
	for _, id := range slices.SortedFunc(maps.Keys(v.slotSteps), store.SlotID.Compare) {
		steps = append(steps, v.slotSteps[id])
	}
	return steps, v.waiting
}

// refreshIndex takes in what has changed and indexes more slots. It reports whether all are indexed.
func (v *Preview) refreshIndex(delta *store.Delta) bool {
	ix := v.index
	*ix.job = *v.change.Preview() // The index and its requests point to this one copy.

	maps.Copy(ix.dirtySlots, delta.Jobs[ix.job.Key])
	for node := range delta.Nodes {
		for _, a := range ix.state.AssignedTo(node) {
			if a.Job.Key == ix.job.Key {
				ix.dirtySlots.Add(a.Slot())
			}
		}
	}
	if ix.job.Spec().PerNode() {
		ix.markPerNodeSlots(delta)
	}

	return ix.refresh(v.now, v.keyLimit*previewSlotsPerKey, func(store.SlotID, time.Time) {})
}

// writePendingUpdates takes the steps that need no room, and reports whether that leaves none.
func (v *Preview) writePendingUpdates() bool {
	p := v.newPass()
	for !p.full() {
		id, ok := p.pendingUpdates.first()
		if !ok {
			break
		}
		p.pendingUpdates.setMember(id, false)
		if !v.updated.Has(id) && !p.frozen.Has(id) {
			v.updated.Add(id)
			diff := p.diffSlot(id)
			p.writeUpdates(id, &diff.slotUpdates)
		}
	}
	v.addSteps(p)
	return p.pendingUpdates.len() == 0 || len(v.slotSteps) >= PreviewLimit
}

func (v *Preview) newPass() *pass {
	clear(v.draft.changes)
	p := newPass(v.index, v.draft, v.keyLimit)
	p.preview = true
	return p
}

// addSteps turns a pass's change into steps, and returns the slots that those are for.
func (v *Preview) addSteps(p *pass) []store.SlotID {
	for _, a := range p.evicted {
		slot := a.Job.SlotName(a.Slot())
		if p.job.Record.Confined && a.Job.Key.Namespace != p.job.Key.Namespace {
			slot = allocOfOtherNamespace
		}
		v.evictions = append(v.evictions, &pb.Step{Action: pb.Step_preempt, Slot: slot, FromNode: a.Placed.Node})
	}

	var slots []store.SlotID
	add := func(id store.SlotID, step *pb.Step) {
		step.Slot = p.job.SlotName(id)
		v.slotSteps[id] = step
		slots = append(slots, id)
	}
	for _, stop := range p.change.Stop {
		a := p.state.Alloc(stop.Alloc.ID)
		add(a.Slot(), &pb.Step{Action: pb.Step_stop, FromNode: a.Placed.Node})
	}
	for _, move := range p.change.Move {
		a := p.state.Alloc(move.Alloc.ID)
		add(a.Slot(), &pb.Step{Action: pb.Step_in_place, FromNode: a.Placed.Node, ToNode: a.Placed.Node})
	}
	for _, place := range p.change.Place {
		id := store.SlotOf(place.Placed)
		step := &pb.Step{Action: pb.Step_start, ToNode: place.Placed.Node}
		if earlier := v.slotSteps[id]; earlier != nil && earlier.FromNode != "" {
			step.Action = pb.Step_replace
			step.FromNode = earlier.FromNode
		}
		add(id, step)
	}
	return slots
}

// fileAsDone files a slot as one that needs nothing, so that later passes leave it alone.
func (v *Preview) fileAsDone(id store.SlotID) {
	v.index.frozen.Add(id)
	v.index.retained.setMember(id, false)
	g := v.index.groupOf(id)
	if g == nil || g.summary(id).state == slotUnwanted {
		return
	}

	done := slotDiff{slotSummary: slotSummary{state: slotHealthy}}
	if g.run != nil {
		done.state = slotWorking
	}
	if g.isLeavingNode(id) {
		done.drain = drainMigrating // It still counts against the migrate block.
	}
	reason := g.noRoomToUpdate
	g.update(id, &done)
	g.noRoomToUpdate = reason // The slot that it is about is not tried again.
}

// Warnings says what data the rollout of job would leave behind, and what would hold it up.
// job is a copy of one in the state, as a change would leave it.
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

		req := placement.NewRequest(state, job, job.Current(), group.Name)
		if _, fits := ledger.Picker(req).Pick(""); !fits {
			warnings = append(warnings, fmt.Sprintf("the canaries of %s start beside the old allocs, and fit nowhere: %s. "+
				"Unless room comes, the deployment fails at its progress_deadline; without canary, an old alloc would stop first",
				job.GroupName(group.Name), ledger.Explain(req, state.Nodes()).Reason))
		}
	}
	return warnings
}
