package reconciler

import (
	"iter"

	"muster/pb"
	"muster/reconciler/internal/placement"
	"muster/store"
)

// groupID names a group of the current version, or of one run.
type groupID struct{ run, name string }

// groupSurvey is one group's slots, by what they need.
//
// It holds an entry only for the slots that the store knows something of. The
// rest are fresh: they are all alike, and are only counted, so a group that
// waits takes no memory for its size.
type groupSurvey struct {
	ask *placement.Ask
	run *runSurvey // nil unless the job is a batch job
	gate
	// formerNames are those of dropped groups whose data or work this one takes over.
	formerNames []string

	known      map[store.SlotID]slotState
	byStanding [standings]ordered[store.SlotID]
	byTrait    [traits]int

	// size is how many indexes the group wants, and fresh how many of those are not known.
	size, fresh uint32
	freshState  slotState
	// firstFresh is an index below which none is fresh.
	firstFresh uint32

	leaving, migrating, outOfReach ordered[store.SlotID]
	// awaitingRestart holds the slots whose allocs need a turn to restart for a
	// changed input, and unrecovered those that had one and are still down.
	awaitingRestart, unrecovered ordered[store.SlotID]
	// warmingRestart holds those of awaitingRestart that are warming.
	warmingRestart ordered[store.SlotID]
	// uncovered holds the slots that have only a canary, and lack an alloc of the version that works.
	uncovered ordered[store.SlotID]

	// These say that the last alloc for an empty slot, for an outdated one and
	// for one that is leaving fitted nowhere. The nodes are not searched again
	// until something has changed that could alter the answer.
	noRoom                        *placement.Ask
	noRoomToRoll, noRoomToMigrate *pb.Waiting
	noRoomToCover                 bool
	stalled                       bool // every outdated slot has been tried
	// What room would help an empty slot, and a slot that has an alloc.
	toFill, toReplace shortage
}

// slotState is what a group remembers of a slot's finding.
type slotState struct {
	standing standing
	traits   [traits]bool
}

// trait is something that a group counts among its slots, whatever their standing.
type trait int

const (
	// unavailable slots count against the pace of an update or a migration.
	unavailable trait = iota
	// warming slots are unavailable only because their allocs have yet to serve for min_healthy_time.
	warming
	// reached slots have been given over to a guarded version, and keep it.
	reached
	// trying slots count against that version's allowance: they are reached, about to be, or have an alloc of it beside an old one.
	trying
	// unsettled slots wait for an alloc, or for its first verdict.
	unsettled

	traits
)

func (g *groupSurvey) spec() *pb.Group { return g.ask.Group }

func (g *groupSurvey) perNode() bool { return g.ask.Version.Spec.PerNode() }

func (g *groupSurvey) slot(index uint32, node string) store.SlotID {
	id := store.SlotID{Group: g.spec().Name, Index: index, Node: node}
	if g.run != nil {
		id.Run = g.run.Id
	}
	return id
}

func (g *groupSurvey) isFresh(id store.SlotID) bool {
	_, known := g.known[id]
	return !known && id.Node == "" && id.Index < g.size
}

func (g *groupSurvey) state(id store.SlotID) slotState {
	if g.isFresh(id) {
		return g.freshState
	}
	return g.known[id]
}

func (g *groupSurvey) stuck() bool {
	return g.noRoom != nil || g.noRoomToRoll != nil || g.noRoomToMigrate != nil || g.noRoomToCover
}

func (g *groupSurvey) unblock() {
	g.unblockFilling()
	g.unblockReplacing()
}

func (g *groupSurvey) unblockFilling() { g.noRoom, g.toFill = nil, shortage{} }

func (g *groupSurvey) unblockReplacing() {
	g.noRoomToRoll, g.noRoomToMigrate, g.toReplace = nil, nil, shortage{}
	g.noRoomToCover, g.stalled = false, false
}

func (g *groupSurvey) file(id store.SlotID, f *finding) {
	// The slot may have let go of data, an older version's too.
	if g.leaving.has(id) != (f.exit == leaving) || g.uncovered.has(id) != f.uncovered || g.ask.HasData() || f.standing == empty {
		g.unblock()
	}
	g.leaving.include(id, f.exit == leaving)
	g.migrating.include(id, f.exit == migrating)
	g.outOfReach.include(id, f.outOfReach)
	g.awaitingRestart.include(id, f.awaitsRestart)
	g.warmingRestart.include(id, f.awaitsRestart && f.traits[warming])
	g.uncovered.include(id, f.uncovered)
	g.unrecovered.include(id, f.unrecovered != nil)

	if was := g.state(id); was != f.slotState {
		if was.standing == empty || was.traits[trying] { // whose turn an empty slot may now have
			g.unblockFilling()
		}
		g.unblockReplacing()
	}
	if g.isFresh(id) {
		g.fresh--
	} else if g.known[id] == f.slotState {
		return
	}
	g.tally(id, g.known[id], -1)
	g.tally(id, f.slotState, +1)
	g.known[id] = f.slotState
	// An index that the group wants stays known, or it would be fresh again.
	if f.standing == unwanted && (id.Node != "" || id.Index >= g.size) {
		delete(g.known, id)
	}
}

func (g *groupSurvey) tally(id store.SlotID, state slotState, n int) {
	if state.standing == unwanted {
		return
	}
	g.byStanding[state.standing].include(id, n > 0)
	for t, has := range state.traits {
		if has {
			g.byTrait[t] += n
		}
	}
}

func (g *groupSurvey) count(of ...standing) int {
	n := 0
	for _, standing := range of {
		n += g.byStanding[standing].len()
		if standing == g.freshState.standing {
			n += int(g.fresh)
		}
	}
	return n
}

func (g *groupSurvey) having(t trait) int {
	if g.freshState.traits[t] {
		return g.byTrait[t] + int(g.fresh)
	}
	return g.byTrait[t]
}

// wanted counts the slots that the group is to have now.
func (g *groupSurvey) wanted() int {
	n := 0
	for standing := unwanted + 1; standing < standings; standing++ {
		n += g.count(standing)
	}
	return n
}

// each yields the slots of each standing in turn: the known ones in order, and then the fresh.
func (g *groupSurvey) each(of ...standing) iter.Seq[store.SlotID] {
	return func(yield func(store.SlotID) bool) {
		for _, standing := range of {
			for id := range g.byStanding[standing].all {
				if !yield(id) {
					return
				}
			}
			if standing != g.freshState.standing {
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

// first returns the first slot that each would yield.
func (g *groupSurvey) first(of ...standing) (store.SlotID, bool) {
	for id := range g.each(of...) {
		return id, true
	}
	return store.SlotID{}, false
}

func (g *groupSurvey) freshSlots(yield func(store.SlotID) bool) {
	if g.fresh == 0 {
		return
	}
	for !g.isFresh(g.slot(g.firstFresh, "")) {
		g.firstFresh++
	}
	for index := g.firstFresh; index < g.size; index++ {
		if id := g.slot(index, ""); g.isFresh(id) && !yield(id) {
			return
		}
	}
}
