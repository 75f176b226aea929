package reconciler

import (
	"slices"

	"muster/pb"
	"muster/store"
)

// diffBatchSlot diffs a slot of a live run. copies are its wanted allocs.
func (d *slotDiffer) diffBatchSlot(copies []*store.Alloc) {
	record := d.recordSuccess()
	succeeded := record.GetOutcome() == pb.Run_succeeded
	for _, a := range copies {
		switch {
		case succeeded: // The result of an earlier attempt has come in late.
			d.stop(a, pb.Intent_surplus)
		case a.Version() < d.group.request.Version.Version:
			d.diff.moves = append(d.diff.moves, a)
		}
	}

	switch {
	case slices.ContainsFunc(d.slot.Allocs, func(a *store.Alloc) bool { return !a.Ended() }):
		d.diff.state = slotWorking
	case succeeded:
		d.diff.state = slotSucceeded
	case d.group.run.CancelCause() != "":
		d.diff.state = slotUnwanted
	default:
		d.diffNextAttempt()
	}
}

// recordSuccess returns the slot's record, which may be nil. If an alloc has completed and the
// record does not say so, it updates it.
func (d *slotDiffer) recordSuccess() *pb.SlotRecord {
	done := completedAlloc(d.slot)
	if done == nil || d.slot.Record.GetOutcome() == pb.Run_succeeded {
		return d.slot.Record
	}

	last := d.slot.Last()
	record := &pb.SlotRecord{
		Attempt: last.Placed.Attempt,
		Node:    done.Placed.Node,
		Outcome: pb.Run_succeeded,
		Starts:  last.Starts(),
	}
	d.setRecord(record)
	return record
}

// diffNextAttempt decides whether and when a slot whose work is neither done nor
// under way gets an alloc.
func (d *slotDiffer) diffNextAttempt() {
	record := d.recordFailedAttempt()
	switch {
	case record != nil && record.RetryAt == nil:
		d.diff.state = slotGaveUp
	case d.id.Node != "" && !d.nodeTakesRun():
		d.diff.state = slotUnwanted
	case d.group.run.Sealed:
		d.diffSealed(record)
	case record != nil && d.backsOff(record):
		d.diff.state = slotBackingOff
	default:
		d.diff.state = d.fillableState()
	}
}

// recordFailedAttempt returns the slot's record, which may be nil, with the end of its
// last attempt counted.
func (d *slotDiffer) recordFailedAttempt() *pb.SlotRecord {
	// An attempt that was never claimed never started, and does not count. Nor does one that had no use of its port.
	last := d.slot.Last()
	if last == nil || !last.Claimed() || last.Status.Declined() || d.slot.Record.GetAttempt() == last.Placed.Attempt {
		return d.slot.Record
	}

	const noChange = 0 // The record of a run's slot does not lapse with the job's changes.
	spec := d.group.spec()
	record := countFailure(spec.Reschedule, d.slot.Record, noChange, last, d.now)
	record.Outcome = outcomeOf(last)
	record.Starts = last.Starts()

	// Work that was lost may have been done, so it is tried again only if the job asks for that.
	if record.Outcome == pb.Run_lost && !spec.Disconnect.Replace {
		record.RetryAt = nil
	}
	d.setRecord(record)
	return record
}

// nodeTakesRun reports whether a per-node slot's node is one that the run is to start on.
func (d *slotDiffer) nodeTakesRun() bool {
	n := d.state.Node(d.id.Node)
	return d.takesPerNodeWork(n) && d.group.request.Suits(n)
}

// diffSealed gives up a slot of a run that was live in restored state, as its work may have been
// done since the backup.
func (d *slotDiffer) diffSealed(record *pb.SlotRecord) {
	if record != nil || d.id.Node == "" {
		d.diff.state = slotGaveUp
		return
	}

	// The run's spec says how many indexes it had, but not how many nodes. So a
	// per-node slot needs a record to be counted, and the run must not end before that is written.
	d.setRecord(&pb.SlotRecord{Outcome: pb.Run_lost, Cause: unfinishedAtRestore})
	d.diff.state = slotWorking
}

// completedAlloc returns the alloc that did a slot's work, or nil.
func completedAlloc(slot *store.Slot) *store.Alloc {
	for _, a := range slot.Allocs {
		if a.State() == pb.Alloc_complete {
			return a
		}
	}
	return nil
}

// outcomeOf returns what has become of an attempt that was claimed.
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
