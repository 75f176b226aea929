package reconciler

import (
	"slices"
	"time"

	"muster/pb"
	"muster/store"
)

const (
	// keepEnded is how many ended allocs a slot keeps, for `status` and `logs`.
	keepEnded = 2
	// keepRetired is how long they are kept once the job no longer has the slot.
	keepRetired = time.Hour
)

// standing is where a slot stands once its chores are done.
type standing uint8

const (
	unwanted standing = iota

	// No alloc fills the slot.
	empty
	crowdedOut // a per-node slot whose node cannot take it now
	vacating   // its last copy must be gone before the next starts
	stranded   // and that copy is on a silent node
	backingOff
	gaveUp

	// It has an alloc of the current change.
	starting
	healthy

	// It has an outdated alloc, in the order in which they are replaced.
	outdatedDown
	outdatedUnproven
	outdatedHealthy

	// It has an outdated alloc, and a canary beside it.
	canaryStarting
	canaryHealthy

	// It is a run's.
	working
	finished

	standings
)

// finding is what one slot needs.
type finding struct {
	slotState
	// holder is the wanted alloc that fills the slot, if any. A canary runs beside it.
	holder, canary *store.Alloc
	exit           exit
	// outOfReach says that a deployment cannot finish with the slot until a node is back, or lost.
	outOfReach bool
	// fatal says why the slot fails the deployment, if it does, and culprit by which alloc.
	fatal   string
	culprit *store.Alloc
	// uncovered says that the holder is an unpromoted canary, which needs an old alloc beside it again.
	uncovered bool
	// lingers says that the job no longer has the slot, and its alloc is kept for now.
	lingers bool
	// awaitsRestart says that the slot's server needs a turn to restart for a changed input.
	awaitsRestart bool
	// unrecovered is the alloc that has left the slot down since such a restart.
	unrecovered *store.Alloc
	// wake is when the finding will change by itself, if it will.
	wake time.Time

	// Chores need no room, and no policy paces them.
	stops   []store.Stop
	moves   []*store.Alloc // to the group's version, in place
	unknown []store.Unknown
	returns []store.Return
	grants  []store.Grant
	homes   []store.HomeChange
	record  *store.SlotChange
	collect []string
}

func (f *finding) hasChores() bool {
	return len(f.stops)+len(f.moves)+len(f.unknown)+len(f.returns)+len(f.grants)+len(f.homes)+len(f.collect) > 0 || f.record != nil
}

func (f *finding) stop(a *store.Alloc, why pb.Intent_Stop) {
	f.stops = append(f.stops, store.Stop{Alloc: store.RefOf(a), Why: why})
}

func (f *finding) stopsAlloc(a *store.Alloc) bool {
	return slices.ContainsFunc(f.stops, func(stop store.Stop) bool { return stop.Alloc.ID == a.ID })
}

// due reports whether a time has come, and has the slot woken for it if not.
func (f *finding) due(at, now time.Time) bool {
	if at.After(now) && (f.wake.IsZero() || at.Before(f.wake)) {
		f.wake = at
	}
	return !at.After(now)
}

// assess decides what a slot needs, from the state and the time alone.
func (s *survey) assess(id store.SlotID) finding {
	var f finding
	slot := s.job.Slots[id]
	if slot == nil {
		slot = &store.Slot{}
	}
	g := s.groups[groupID{id.Run, id.Group}]
	objection := s.objection(g, id)

	var copies []*store.Alloc // those that are still wanted after this
	for _, a := range slot.Allocs {
		if !a.Assigned() || !s.track(&f, g, a) || !a.Wanted() {
			continue
		}
		switch {
		case objection == pb.Intent_scaled_down && s.mayLinger(g, a) && !s.overstayed(&f, a):
			f.lingers = true
		case objection != pb.Intent_no_stop:
			f.stop(a, objection)
		case s.overstayed(&f, a):
			f.stop(a, pb.Intent_drained)
		default:
			copies = append(copies, a)
		}
	}

	switch {
	case id.Run != "" && g != nil:
		s.assessWork(&f, g, id, slot, copies)
	case objection == pb.Intent_no_stop:
		s.assessService(&f, g, id, slot, copies)
	}
	if s.hasVolumes && (len(slot.Allocs) > 0 || g == nil) {
		f.homes = s.state.HomeChanges(s.job, id)
	}
	s.tidy(&f, g, id, slot)
	return f
}

// objection says why the job does not want the slot, or no_stop if it does.
func (s *survey) objection(g *groupSurvey, id store.SlotID) pb.Intent_Stop {
	switch {
	case id.Run != "" && (g == nil || g.run.Cancelled() != ""):
		return pb.Intent_cancelled
	case id.Run != "": // work that has begun may finish where it is
		return pb.Intent_no_stop
	case s.job.Stopped():
		return pb.Intent_job_stopped
	case s.retired(g, id):
		return pb.Intent_scaled_down
	case id.Node != "" && !g.ask.Suits(s.state.Node(id.Node)) && !s.keepsNode(g, id):
		return pb.Intent_node_ineligible
	case id.Node != "" && s.state.Node(id.Node).Vacated():
		return pb.Intent_drained
	}
	return pb.Intent_no_stop
}

// retired reports whether the current version has no such slot, running or not.
func (s *survey) retired(g *groupSurvey, id store.SlotID) bool {
	if id.Node != "" {
		return g == nil || s.state.Node(id.Node) == nil
	}
	return g == nil || id.Index >= g.size
}

// tidy finds the allocs and the record that the slot no longer needs. What is
// left of a run's slot goes with the run.
func (s *survey) tidy(f *finding, g *groupSurvey, id store.SlotID, slot *store.Slot) {
	retired, kept := id.Run == "" && s.retired(g, id), 0
	var origin *store.Alloc // it has the slot's sticky disk, or for a run says that it has started, and where
	if g != nil && (g.ask.HasData() || g.guarded || id.Run != "") && !retired {
		origin = slot.Origin()
	}
	for _, a := range slices.Backward(slot.Allocs) {
		if a.Assigned() || a.State() == pb.Alloc_complete || a == origin || a == f.unrecovered {
			continue
		}
		if kept++; kept > keepEnded || retired && f.due(endOf(a).Add(keepRetired), s.now) {
			f.collect = append(f.collect, a.ID)
		}
	}
	// A lapsed record stays while it shows that the last failure was counted.
	if r, last := slot.Record, slot.Last(); r != nil && f.record == nil && id.Run == "" &&
		(last == nil || r.Change != s.basis.change && r.Attempt != last.Placed.Attempt) {
		f.record = &store.SlotChange{Slot: id}
	}
}

// endOf returns when an alloc was last heard of.
func endOf(a *store.Alloc) time.Time {
	end := a.Placed.Time.AsTime()
	for _, t := range a.Status.GetTasks() {
		end = latest(end, pb.AsTime(t.Since))
	}
	return end
}
