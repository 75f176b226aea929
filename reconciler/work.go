package reconciler

import (
	"slices"

	"muster/pb"
	"muster/store"
)

// assessWork is for a slot of a live run.
func (s *survey) assessWork(f *finding, g *groupSurvey, id store.SlotID, slot *store.Slot, copies []*store.Alloc) {
	record, last := slot.Record, slot.Last()
	if done := completed(slot); done != nil && record.GetOutcome() != pb.Run_succeeded {
		record = &pb.SlotRecord{Attempt: last.Placed.Attempt, Node: done.Placed.Node, Outcome: pb.Run_succeeded, Starts: last.Starts()}
		f.record = &store.SlotChange{Slot: id, Record: record}
	}
	for _, a := range copies {
		if record.GetOutcome() == pb.Run_succeeded { // the result of an earlier attempt came in late
			f.stop(a, pb.Intent_surplus)
		} else if a.Version() < g.ask.Version.Version {
			f.moves = append(f.moves, a)
		}
	}

	switch {
	case slices.ContainsFunc(slot.Allocs, func(a *store.Alloc) bool { return !a.Ended() }):
		f.standing = working
		return
	case record.GetOutcome() == pb.Run_succeeded:
		f.standing = finished
		return
	case g.run.Cancelled() != "":
		return
	}

	// An attempt that was never claimed never started, and does not count.
	if last != nil && last.Claimed() && record.GetAttempt() != last.Placed.Attempt {
		record = countFailure(g.spec().Reschedule, record, 0, last, s.now)
		if record.Outcome, record.Starts = outcomeOf(last), last.Starts(); record.Outcome == pb.Run_lost && !g.spec().Disconnect.Replace {
			record.RetryAt = nil
		}
		f.record = &store.SlotChange{Slot: id, Record: record}
	}
	switch {
	case record != nil && record.RetryAt == nil:
		f.standing = gaveUp
	case id.Node != "" && (!s.open(s.state.Node(id.Node)) || !g.ask.Suits(s.state.Node(id.Node))):
	case g.run.Sealed:
		f.standing = gaveUp
		if record == nil && id.Node != "" { // the run's spec says how many indexes it had, but not how many nodes
			f.record = &store.SlotChange{Slot: id, Record: &pb.SlotRecord{Outcome: pb.Run_lost, Cause: unfinishedAtRestore}}
			f.standing = working // until that is on record
		}
	case record != nil && s.backsOff(f, g, record):
		f.standing = backingOff
	default:
		f.standing = s.room(g, id)
	}
}

// completed returns the alloc that did a slot's work, or nil.
func completed(slot *store.Slot) *store.Alloc {
	for _, a := range slot.Allocs {
		if a.State() == pb.Alloc_complete {
			return a
		}
	}
	return nil
}

// outcomeOf is for an attempt that was claimed.
func outcomeOf(a *store.Alloc) pb.Run_State {
	switch {
	case !a.Ended():
		return pb.Run_running
	case a.State() == pb.Alloc_complete:
		return pb.Run_succeeded
	case a.State() == pb.Alloc_lost:
		return pb.Run_lost
	case a.State() == pb.Alloc_stopped && a.Intent.GetStop() == pb.Intent_cancelled:
		return pb.Run_cancelled
	default:
		return pb.Run_failed
	}
}
