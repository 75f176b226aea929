package reconciler

import (
	"cmp"
	"slices"

	"muster/pb"
	"muster/reconciler/internal/placement"
	"muster/store"
)

// assessService is for a wanted slot of a service or a system job.
func (s *survey) assessService(f *finding, g *groupSurvey, id store.SlotID, slot *store.Slot, copies []*store.Alloc) {
	var here []*store.Alloc
	for _, a := range s.contest(f, g, s.leaveFlappingNode(f, g, slices.Clone(copies))) {
		switch {
		case !s.away(a):
			here = append(here, a)
		case s.outdated(g, a):
			f.outOfReach = true
		}
	}
	if len(here) > 0 {
		s.assessHeld(f, g, id, slot, here)
	} else if id.Node == "" || s.open(s.state.Node(id.Node)) {
		s.assessVacant(f, g, id, slot)
	}
	s.markTraits(f, g, id, slot, copies)
	s.assessRestarts(f, slot, copies)
}

// open reports whether a per-node job can expect to start on the node.
func (s *survey) open(n *store.Node) bool {
	return n != nil && n.Ready() && n.Record.Drain == nil && (!n.Record.Cordoned || !s.job.Spec().Batch())
}

// outdated reports whether the rollout has yet to make the alloc run as the job now says.
func (s *survey) outdated(g *groupSurvey, a *store.Alloc) bool {
	return s.mustReplace(g, a) || s.differs(g, a.Version())
}

// mustReplace reports whether that takes a new alloc.
func (s *survey) mustReplace(g *groupSurvey, a *store.Alloc) bool {
	n := s.state.Node(a.Placed.Node)
	return a.Placed.Change < s.job.Record.Restarted || s.replaces(a.Version(), a.Placed.Group) || n != nil && !g.ask.Suits(n)
}

// superseded reports whether a restart or a version has come since that outdates the alloc.
func (s *survey) superseded(g *groupSurvey, a *store.Alloc) bool {
	return a.Placed.Change < s.job.Record.Restarted || s.differs(g, a.Version())
}

// assessHeld is for a slot with allocs that are wanted and in touch: its holder,
// and perhaps one that is to take over.
func (s *survey) assessHeld(f *finding, g *groupSurvey, id store.SlotID, slot *store.Slot, live []*store.Alloc) {
	// An old alloc that was started beside a canary is the holder, though it came later.
	if len(live) > 1 && s.unpromotedCanary(live[0]) && live[1].Version() < live[0].Version() {
		live[0], live[1] = live[1], live[0]
	}
	holder, extras := s.assessExit(f, g, id, slot, live[0], live[1:])
	var canary *store.Alloc
	for _, a := range slices.Backward(extras) {
		standsIn := available(a) && !available(holder)
		switch {
		case canary == nil && s.outdated(g, holder) && !s.outdated(g, a) && (!s.basis.failed || standsIn):
			canary = a
		case a.Placed.Purpose == pb.Placed_canary:
			f.stop(a, pb.Intent_canary_dropped)
		default:
			f.stop(a, pb.Intent_surplus)
		}
	}
	f.holder, f.canary = holder, canary

	switch {
	case canary != nil && !s.assessCurrent(f, canary):
		f.standing = canaryStarting
	case canary != nil && s.heldBack(g):
		f.standing = canaryHealthy
	case canary != nil:
		f.stop(holder, pb.Intent_replaced)
		f.holder, f.canary, f.standing = canary, nil, healthy
	case s.outdated(g, holder):
		f.standing = outdatedStanding(holder)
		if last := slot.Last(); failedByItself(last) && last.Placed.Purpose == pb.Placed_canary && last.Placed.Change == s.basis.change {
			f.fatal, f.culprit = "the canary failed: "+last.Cause(), last
		}
	case s.assessCurrent(f, holder):
		f.standing = healthy
	default:
		f.standing = starting
	}
	if g.guarded && s.heldBack(g) && !s.differs(g, holder.Version()) {
		s.assessUnproven(f, g, id, slot, len(live) == 1)
	}
}

func (s *survey) unpromotedCanary(a *store.Alloc) bool {
	return a.Placed.Purpose == pb.Placed_canary && a.Placed.Change > s.job.Record.Promoted
}

// assessUnproven is for a slot whose holder is of a version that is held back.
// It brings the version that works back to a slot that the other was never to have for itself.
func (s *survey) assessUnproven(f *finding, g *groupSurvey, id store.SlotID, slot *store.Slot, alone bool) {
	canary := s.unpromotedCanary(f.holder)
	switch {
	case s.basis.failed && canary && !f.holder.Serving():
		f.stop(f.holder, pb.Intent_canary_dropped)
	case g.retreating && !f.holder.Serving():
		f.stop(f.holder, pb.Intent_replaced)
	case canary && alone && !g.fallback.Group.Exclusive():
		f.uncovered = true
		if failedByItself(slot.Last()) {
			record := s.failure(f, g, id, slot)
			f.uncovered = record.Change != s.basis.change || record.RetryAt != nil && !s.backsOff(f, g, record)
		}
	}
}

// assessCurrent is for an alloc that need not be replaced. It reports whether
// the alloc is healthy.
func (s *survey) assessCurrent(f *finding, a *store.Alloc) bool {
	// A move has the node judge an alloc anew, unless it is healthy. A scale must not put the verdict off.
	if a.Version() < s.job.BaseVersion() {
		f.moves = append(f.moves, a)
		return false
	}
	health := a.Health()
	if health == pb.Status_healthy && a.Version() != s.job.Record.Version {
		f.moves = append(f.moves, a)
	}
	if health == pb.Status_unhealthy {
		f.fatal, f.culprit = cmp.Or(a.Cause(), "it is unhealthy"), a
	}
	return health == pb.Status_healthy
}

func outdatedStanding(a *store.Alloc) standing {
	switch {
	case available(a):
		return outdatedHealthy
	case a.Serving():
		return outdatedUnproven
	default:
		return outdatedDown
	}
}

func failedByItself(a *store.Alloc) bool {
	return a != nil && a.State() == pb.Alloc_failed && a.Intent.GetStop() == pb.Intent_no_stop
}

// room says whether a slot that may be filled has to wait for its own node.
func (s *survey) room(g *groupSurvey, id store.SlotID) standing {
	fits := func(ask *placement.Ask) bool { return s.vacancies.Fits(ask, s.state.Node(id.Node)) }
	if id.Node != "" && !slices.ContainsFunc(s.nodeAsks(g, id), fits) {
		return crowdedOut
	}
	return empty
}

// nodeAsks returns the versions that a vacant per-node slot could be given.
func (s *survey) nodeAsks(g *groupSurvey, id store.SlotID) []*placement.Ask {
	switch {
	case !g.guarded || s.isReached(g, nil, s.job.Slots[id].Last()):
		return []*placement.Ask{g.ask}
	case s.heldBack(g):
		return []*placement.Ask{g.fallback}
	}
	return []*placement.Ask{g.ask, g.fallback}
}

// assessVacant is for a slot with no alloc that is wanted and in touch.
func (s *survey) assessVacant(f *finding, g *groupSurvey, id store.SlotID, slot *store.Slot) {
	if f.standing = s.occupancy(f, g, id, slot); f.standing != empty {
		f.outOfReach = f.outOfReach || f.standing == stranded
		return
	}
	f.standing = s.room(g, id)
	last := slot.Last()
	// The failures of an old version are no reason to keep a new one waiting.
	if !failedByItself(last) || s.superseded(g, last) && !g.guarded {
		return
	}
	record := s.failure(f, g, id, slot)
	if givesWay := g.retreating && !s.differs(g, last.Version()); givesWay || record.Change != s.basis.change {
		return
	}
	if record.RetryAt == nil {
		f.standing = gaveUp
	} else if s.backsOff(f, g, record) {
		f.standing = backingOff
	}
	// An alloc from before the deployment, of tasks that have worked, fails it only when there is no hope for the slot.
	unstartable := slices.ContainsFunc(last.Status.Tasks, func(t *pb.TaskStatus) bool { return t.State == pb.TaskStatus_unstartable })
	hopeless := f.standing == gaveUp || unstartable || g.spec().Update.ProgressDeadline.AsDuration() == 0
	if !s.superseded(g, last) && (last.Placed.Change == s.basis.change || g.untried() || hopeless) {
		f.fatal, f.culprit = record.Cause, last
	}
}

// backsOff reports whether a slot's next attempt is still to come, and has the slot woken for it if so.
func (s *survey) backsOff(f *finding, g *groupSurvey, record *pb.SlotRecord) bool {
	at, delay := record.RetryAt.AsTime(), backoff(g.spec().Reschedule, record.Failures)
	return stillToCome(at, s.now, delay+delay/10) && !f.due(at, s.now)
}

// failure returns the slot's record with the failure of its last alloc counted.
func (s *survey) failure(f *finding, g *groupSurvey, id store.SlotID, slot *store.Slot) *pb.SlotRecord {
	record, last := slot.Record, slot.Last()
	if record.GetAttempt() != last.Placed.Attempt {
		record = countFailure(g.spec().Reschedule, record, s.basis.change, last, s.now)
		f.record = &store.SlotChange{Slot: id, Record: record}
	}
	return record
}
