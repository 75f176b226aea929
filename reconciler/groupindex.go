package reconciler

import (
	"iter"

	"muster/pb"
	"muster/reconciler/internal/placement"
	"muster/store"
)

// groupID names a group of one run, or with no run a group of the job's current version.
type groupID struct{ run, name string }

func groupIDOf(id store.SlotID) groupID { return groupID{run: id.Run, name: id.Group} }

// groupIndex holds one group's slots by what they need.
//
// It has an entry only for the slots that the store knows something of. The
// rest are fresh. They are all alike and are only counted, so a group that
// waits takes no memory for its size.
type groupIndex struct {
	// request is for the version that the group is to run.
	request *placement.Request
	// run is nil unless the job is a batch job.
	run *runIndex
	versionGuard
	// formerNames are those of dropped groups whose data or work this one takes over.
	formerNames []string
	// size is the group's count. It is zero for a per-node group, which has no fresh slots.
	size uint32

	slots      map[store.SlotID]slotSummary
	byState    [numSlotStates]orderedSet[store.SlotID]
	flagCounts [numSlotFlags]int

	freshCount   uint32
	freshSummary slotSummary
	// firstFresh is an index below which no slot is fresh.
	firstFresh uint32

	// toMigrate holds the slots on drained nodes that need a successor, and migrating those whose
	// successor is not healthy yet.
	toMigrate orderedSet[store.SlotID]
	migrating orderedSet[store.SlotID]
	// These hold the slots whose diffs have the field of that name set.
	outOfReach    orderedSet[store.SlotID]
	needsFallback orderedSet[store.SlotID]
	needsRestart  orderedSet[store.SlotID]
	unrecovered   orderedSet[store.SlotID]
	// warmingNeedsRestart holds those of needsRestart that have flagWarming.
	warmingNeedsRestart orderedSet[store.SlotID]

	// The rest says what room a pass has looked for and not found. The nodes are
	// not searched again until something has changed that could alter the answer.

	// noRoomToFill is the request for which an empty slot found no room.
	noRoomToFill *placement.Request
	// noRoomToUpdate says why the next alloc of an outdated slot fits nowhere, and noRoomToMigrate
	// why that of a drained one does.
	noRoomToUpdate  *pb.Waiting
	noRoomToMigrate *pb.Waiting
	// noRoomForFallback says that a slot in needsFallback found no room.
	noRoomForFallback bool
	// rolloutBlocked says that no outdated slot is left to try.
	rolloutBlocked bool
	// awaitsPull says that a slot was left waiting for a pull.
	awaitsPull bool
	// unmetToFill is the room that would help an empty slot, and unmetToReplace the room that would
	// help one with an alloc.
	unmetToFill    unmetRequests
	unmetToReplace unmetRequests
}

func (g *groupIndex) spec() *pb.Group { return g.request.Group }

func (g *groupIndex) name() string { return g.spec().Name }

func (g *groupIndex) perNode() bool { return g.request.Version.Spec.PerNode() }

func (g *groupIndex) id() groupID { return groupID{run: g.runID(), name: g.name()} }

// runID returns the id of the group's run, or "" if it has none.
func (g *groupIndex) runID() string {
	if g.run == nil {
		return ""
	}
	return g.run.Id
}

// slotAt returns the group's slot with an index.
func (g *groupIndex) slotAt(index uint32) store.SlotID {
	return store.SlotID{Run: g.runID(), Group: g.name(), Index: index}
}

// slotOn returns a per-node group's slot on a node.
func (g *groupIndex) slotOn(node string) store.SlotID {
	return store.SlotID{Run: g.runID(), Group: g.name(), Node: node}
}

// withinSize reports whether a slot has an index, and one that is below the group's count.
func (g *groupIndex) withinSize(id store.SlotID) bool { return id.Node == "" && id.Index < g.size }

func (g *groupIndex) isFresh(id store.SlotID) bool {
	_, indexed := g.slots[id]
	return !indexed && g.withinSize(id)
}

func (g *groupIndex) summary(id store.SlotID) slotSummary {
	if g.isFresh(id) {
		return g.freshSummary
	}
	return g.slots[id]
}

// update files a slot under its new diff.
func (g *groupIndex) update(id store.SlotID, diff *slotDiff) {
	g.unblockFor(id, diff)

	g.toMigrate.setMember(id, diff.drain == drainNeedsSuccessor)
	g.migrating.setMember(id, diff.drain == drainMigrating)
	g.outOfReach.setMember(id, diff.outOfReach)
	g.needsFallback.setMember(id, diff.needsFallback)
	g.needsRestart.setMember(id, diff.needsRestart)
	g.warmingNeedsRestart.setMember(id, diff.needsRestart && diff.flags[flagWarming])
	g.unrecovered.setMember(id, diff.unrecovered != nil)

	g.setSummary(id, diff.slotSummary)
}

// unblockFor forgets the searches for room whose answers a slot's new diff may alter.
func (g *groupIndex) unblockFor(id store.SlotID, diff *slotDiff) {
	needsChanged := g.toMigrate.has(id) != (diff.drain == drainNeedsSuccessor) || g.needsFallback.has(id) != diff.needsFallback
	// The slot may have let go of its data. An empty one may have had that from an older version.
	mayHaveLeftHome := g.request.HasData() || diff.state == slotEmpty
	if needsChanged || mayHaveLeftHome {
		g.unblock()
		return
	}

	old := g.summary(id)
	if old == diff.slotSummary {
		return
	}
	g.unblockReplacing()
	// The slot may be the one that found no room, or may have given up quota that
	// an empty slot can use.
	if old.state == slotEmpty || old.flags[flagUsesQuota] {
		g.unblockFilling()
	}
}

func (g *groupIndex) setSummary(id store.SlotID, summary slotSummary) {
	old := g.slots[id]
	if g.isFresh(id) {
		g.freshCount--
	} else if old == summary {
		return
	}

	g.adjustCounts(id, old, -1)
	g.adjustCounts(id, summary, +1)

	// An index below the count keeps its entry even if it is unwanted, or it would be fresh again.
	if summary.state == slotUnwanted && !g.withinSize(id) {
		delete(g.slots, id)
	} else {
		g.slots[id] = summary
	}
}

// adjustCounts adds a slot to byState and flagCounts if sign is +1, and takes it out if sign is -1.
func (g *groupIndex) adjustCounts(id store.SlotID, summary slotSummary, sign int) {
	if summary.state == slotUnwanted {
		return
	}
	g.byState[summary.state].setMember(id, sign > 0)
	for flag, set := range summary.flags {
		if set {
			g.flagCounts[flag] += sign
		}
	}
}

// isBlocked reports whether some slot of the group waits for room.
func (g *groupIndex) isBlocked() bool {
	return g.noRoomToFill != nil || g.noRoomToUpdate != nil || g.noRoomToMigrate != nil || g.noRoomForFallback
}

// unblock has the next pass search for room again.
func (g *groupIndex) unblock() {
	g.unblockFilling()
	g.unblockReplacing()
}

func (g *groupIndex) unblockFilling() {
	g.noRoomToFill = nil
	g.unmetToFill = unmetRequests{}
}

func (g *groupIndex) unblockReplacing() {
	g.noRoomToUpdate = nil
	g.noRoomToMigrate = nil
	g.noRoomForFallback = false
	g.rolloutBlocked = false
	g.unmetToReplace = unmetRequests{}
}

// count returns how many slots are in any of the states.
func (g *groupIndex) count(states ...slotState) int {
	n := 0
	for _, state := range states {
		n += g.byState[state].len()
		if state == g.freshSummary.state {
			n += int(g.freshCount)
		}
	}
	return n
}

// countFlag returns how many slots have a flag.
func (g *groupIndex) countFlag(flag slotFlag) int {
	if g.freshSummary.flags[flag] {
		return g.flagCounts[flag] + int(g.freshCount)
	}
	return g.flagCounts[flag]
}

// countWanted returns how many slots the group is to have now.
func (g *groupIndex) countWanted() int {
	n := 0
	for state := slotUnwanted + 1; state < numSlotStates; state++ {
		n += g.count(state)
	}
	return n
}

// countOutdated returns how many slots an outdated alloc still fills, with or
// without a canary beside it.
func (g *groupIndex) countOutdated() int {
	return g.count(slotOutdatedDown, slotOutdatedWarming, slotOutdatedHealthy, slotCanaryStarting, slotCanaryHealthy)
}

// slotsIn yields the slots of each state in turn: those with an entry in order, and
// then the fresh ones.
func (g *groupIndex) slotsIn(states ...slotState) iter.Seq[store.SlotID] {
	return func(yield func(store.SlotID) bool) {
		for _, state := range states {
			for id := range g.byState[state].all {
				if !yield(id) {
					return
				}
			}
			if state != g.freshSummary.state {
				continue
			}
			for id := range g.freshSlots {
				if !yield(id) {
					return
				}
			}
		}
	}
}

// firstIn returns the first slot that slotsIn would yield.
func (g *groupIndex) firstIn(states ...slotState) (store.SlotID, bool) {
	for id := range g.slotsIn(states...) {
		return id, true
	}
	return store.SlotID{}, false
}

// freshSlots yields the fresh slots in order.
func (g *groupIndex) freshSlots(yield func(store.SlotID) bool) {
	if g.freshCount == 0 {
		return
	}
	for !g.isFresh(g.slotAt(g.firstFresh)) {
		g.firstFresh++
	}

	for index := g.firstFresh; index < g.size; index++ {
		if id := g.slotAt(index); g.isFresh(id) && !yield(id) {
			return
		}
	}
}
