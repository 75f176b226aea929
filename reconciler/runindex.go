package reconciler

import (
	"cmp"
	"slices"

	"muster/pb"
	"muster/store"
)

// This file holds the part of a job's index that is about its live runs.
//
// A long backlog is mostly runs that nothing has happened to yet. Those stay
// unopened, which means that their groups are not indexed. They are opened in
// order, as the runs ahead of them get under way. The open runs that have had no
// alloc yet are the lookahead.

// lookaheadTarget is about how many groups the lookahead holds, or for a per-node job how many
// slots. It is enough to fill a pass.
const lookaheadTarget = keysPerJob

// runIndex is one live run in a job's index.
type runIndex struct {
	*store.Run
	// groups is nil until the run is opened.
	groups []*groupIndex
	// lookaheadShare is what the run adds to backlog.lookaheadSize. It is zero if the run is
	// not in the lookahead.
	lookaheadShare int
}

// Compare puts the older run first.
func (r *runIndex) Compare(other *runIndex) int { return cmp.Compare(r.Number, other.Number) }

// backlog holds a batch job's live runs.
type backlog struct {
	runs         map[string]*runIndex
	unopenedRuns orderedSet[*runIndex]
	// unplacedRuns holds the open runs with a slot that waits for an alloc.
	unplacedRuns orderedSet[*runIndex]
	// dirtyRuns holds the ids of the runs that may have ended.
	dirtyRuns store.Set[string]
	// newlyOpened holds the groups whose fresh slots have yet to be diffed.
	newlyOpened []*groupIndex

	lookaheadSize int
	lookaheadRuns int

	// cancelThrough is the schedule's field of that name, as the index last saw it.
	cancelThrough uint32
	// overdueCheckedThrough is the number of a run up to which none needs to be
	// reported as overdue.
	overdueCheckedThrough uint32
}

// isRunRecord reports whether an id stands for a run's own record, and not for one of its slots.
// Such ids come in a delta.
func isRunRecord(id store.SlotID) bool { return id.Group == "" }

func (ix *jobIndex) addRun(run *store.Run) {
	r := &runIndex{Run: run}
	ix.runs[run.Id] = r
	switch {
	case run.HasSlots():
		ix.openRun(r)
	case run.CancelCause() != "":
		ix.dirtyRuns.Add(run.Id) // It ends without being opened.
	default:
		ix.unopenedRuns.add(r)
	}
}

func (ix *jobIndex) dropRun(id string) {
	r := ix.runs[id]
	if r == nil {
		return
	}

	for _, g := range r.groups {
		delete(ix.groups, g.id())
		delete(ix.blockedPerNode, g)
		g.unblock()
	}
	ix.removeFromLookahead(r)
	ix.unplacedRuns.remove(r)
	ix.unopenedRuns.remove(r)
	delete(ix.runs, id)
}

// openRun adds a run's groups to the index.
func (ix *jobIndex) openRun(r *runIndex) {
	ix.unopenedRuns.remove(r)
	for _, group := range ix.job.Versions[r.Version].Spec.Groups {
		r.groups = append(r.groups, ix.addGroup(r, ix.versionForRun(r.Run, group.Name), group))
	}
	ix.newlyOpened = append(ix.newlyOpened, r.groups...)
	ix.dirtyRuns.Add(r.Id)
}

// versionForRun returns the version that a group of a run is to use. A run keeps
// the version that launched it, unless the current one differs only in what applies in place.
func (ix *jobIndex) versionForRun(run *store.Run, group string) *pb.Version {
	if ix.tasksDiffer(run.Version, group) {
		return ix.job.Versions[run.Version]
	}
	return ix.job.Current()
}

// openNextRuns opens the oldest runs until the lookahead is large enough both to fill a pass and to
// explain why runs wait.
func (ix *jobIndex) openNextRuns() {
	for ix.lookaheadSize < lookaheadTarget || ix.lookaheadRuns < explainedRuns {
		r, ok := ix.unopenedRuns.first()
		if !ok {
			return
		}
		ix.openRun(r)

		r.lookaheadShare = len(r.groups)
		if ix.job.Spec().PerNode() {
			r.lookaheadShare *= max(1, len(ix.state.Nodes()))
		}
		ix.lookaheadSize += r.lookaheadShare
		ix.lookaheadRuns++
	}
}

func (ix *jobIndex) removeFromLookahead(r *runIndex) {
	if r.lookaheadShare > 0 {
		ix.lookaheadSize -= r.lookaheadShare
		ix.lookaheadRuns--
		r.lookaheadShare = 0
	}
}

// updateUnplaced records whether a run has a slot that waits for an alloc.
func (ix *jobIndex) updateUnplaced(r *runIndex) {
	waits := func(g *groupIndex) bool { return g.count(slotEmpty, slotNoRoomOnNode, slotBackingOff) > 0 }
	ix.unplacedRuns.setMember(r, slices.ContainsFunc(r.groups, waits))
}

// reloadChangedRuns indexes anew the runs whose records have changed, and those that the
// schedule has cancelled.
func (ix *jobIndex) reloadChangedRuns() {
	changed := store.Set[string]{}
	for id := range ix.dirtySlots {
		if isRunRecord(id) {
			changed.Add(id.Run)
			delete(ix.dirtySlots, id)
		}
	}
	if through := ix.job.Schedule.GetCancelThrough(); through != ix.cancelThrough {
		for id, r := range ix.runs {
			if r.Number <= through {
				changed.Add(id)
			}
		}
		ix.cancelThrough = through
	}

	// All are dropped before any is added. The sets of runs go by number, and a run
	// that was indexed at its launch but never committed may share its number with one that was.
	for id := range changed {
		ix.dropRun(id)
	}
	for id := range changed {
		run := ix.state.Run(id)
		if run == nil {
			continue
		}
		if run.Live() {
			ix.addRun(run)
		}
		ix.unindexed = slices.AppendSeq(ix.unindexed, run.Slots())
	}
}
