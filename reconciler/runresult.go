package reconciler

import (
	"cmp"
	"fmt"
	"slices"
	"time"

	"google.golang.org/protobuf/proto"

	"muster/pb"
	"muster/store"
)

// This file works out a run's result from those of its slots.

// keepResults is how many of its slots' results a run's record holds.
const keepResults = 5

// unfinishedAtRestore is the cause of a sealed run's loss.
const unfinishedAtRestore = "it was unfinished in the state that was restored, and may have run since"

// SummarizeRun returns a run's record as it would be if the run ended now.
// It calls step between slots, and lets the state change there. See [store.Mirror.ViewWithPauses].
// It returns nil if the run or its job is deleted meanwhile.
func SummarizeRun(run *store.Run, now time.Time, step func()) *pb.Run {
	record := proto.CloneOf(run.Run)
	record.Ended = pb.Time(now)
	record.Slots = 0
	record.SlotsSucceeded = 0

	var worst []slotResult
	for id := range run.Slots() {
		if slot := run.Job.Slots[id]; slot != nil {
			noteFirstStart(record, slot)
			worst = countResult(record, worst, slotResult{id: id, result: resultOf(slot)})
		}
		step()
	}
	if run.Deleted() {
		return nil
	}

	record.Results = nil
	for _, entry := range worst {
		entry.result.Slot = run.Job.SlotName(entry.id)
		record.Results = append(record.Results, entry.result)
	}
	setOutcome(record, run)
	return record
}

// noteFirstStart moves a run's start back to that of a slot's first alloc, if that is earlier.
func noteFirstStart(record *pb.Run, slot *store.Slot) {
	for _, a := range slot.Allocs {
		started := a.Status.GetStarted()
		if started == nil {
			continue
		}
		if record.Started == nil || started.AsTime().Before(record.Started.AsTime()) {
			record.Started = started
		}
	}
}

// countResult counts a slot in the record if it has a result, and returns the worst results so far.
func countResult(record *pb.Run, worst []slotResult, entry slotResult) []slotResult {
	if entry.result == nil {
		return worst
	}
	record.Slots++
	if entry.result.State == pb.Run_succeeded {
		record.SlotsSucceeded++
	}

	i, _ := slices.BinarySearchFunc(worst, entry, worstFirst)
	worst = slices.Insert(worst, i, entry)
	return worst[:min(len(worst), keepResults)]
}

type slotResult struct {
	id     store.SlotID
	result *pb.Result
}

func worstFirst(a, b slotResult) int {
	return cmp.Or(cmp.Compare(severity(b.result.State), severity(a.result.State)), a.id.Compare(b.id))
}

func severity(state pb.Run_State) int {
	switch state {
	case pb.Run_failed:
		return 3
	case pb.Run_lost:
		return 2
	case pb.Run_cancelled:
		return 1
	default:
		return 0
	}
}

// setOutcome sets the state and the cause of a record that has its results.
func setOutcome(record *pb.Run, run *store.Run) {
	spec := run.Job.Versions[run.Version].GetSpec()

	// The slots of a sealed run that have no result may have been done since the backup. They have
	// no records, but are counted.
	attempted := record.Slots
	if run.Sealed && !spec.PerNode() {
		record.Slots = max(attempted, spec.Slots(), run.Run.Slots)
	}
	someUnknown := record.Slots > attempted

	// A run that is cancelled too late to stop any of its work has succeeded.
	cancelCause := run.CancelCause()
	mayHaveWorkLeft := record.SlotsSucceeded < spec.Slots() || spec.PerNode()

	switch {
	case run.Live() && cancelCause != "" && mayHaveWorkLeft:
		record.State = pb.Run_cancelled
		record.Cause = cancelCause
	case someUnknown && record.SlotsSucceeded == attempted:
		record.State = pb.Run_lost
		record.Cause = unfinishedAtRestore
	case record.SlotsSucceeded < record.Slots:
		record.State = record.Results[0].State
		record.Cause = describeWorstResult(record)
	case record.Slots == 0 && spec.PerNode():
		record.State = pb.Run_failed
		record.Cause = "no node that is ready suits the job"
	default:
		record.State = pb.Run_succeeded
		record.Cause = ""
	}
}

func describeWorstResult(record *pb.Run) string {
	worst := record.Results[0]
	if record.Slots == 1 {
		return worst.Cause
	}
	unsuccessful := record.Slots - record.SlotsSucceeded
	return fmt.Sprintf("%d of %d did not succeed; %s: %s", unsuccessful, record.Slots, worst.Slot, worst.Cause)
}

// resultOf returns how a slot's work last ended, or nil if it never began.
func resultOf(slot *store.Slot) *pb.Result {
	if a := decidingAlloc(slot); a != nil {
		return resultOfAlloc(slot, a)
	}
	if record := slot.Record; record != nil {
		return &pb.Result{State: record.Outcome, NodeName: record.Node, Attempts: record.Starts, Cause: record.Cause}
	}
	return nil
}

// decidingAlloc returns the alloc that has a slot's result: the one that completed, or else the
// last that was claimed. It returns nil if that one has been collected, or there is none.
func decidingAlloc(slot *store.Slot) *store.Alloc {
	if a := completedAlloc(slot); a != nil {
		return a
	}
	if slot.Record.GetOutcome() == pb.Run_succeeded {
		return nil
	}
	for _, a := range slices.Backward(slot.Allocs) {
		if a.Claimed() {
			return a
		}
	}
	return nil
}

func resultOfAlloc(slot *store.Slot, a *store.Alloc) *pb.Result {
	result := &pb.Result{
		State:    outcomeOf(a),
		Alloc:    a.ID,
		NodeName: a.Placed.Node,
		Attempts: slot.Last().Starts(),
		Cause:    a.Cause(),
		Output:   a.Status.Output,
	}
	if result.State == pb.Run_succeeded {
		result.ExitCode = new(int32(0))
		return result
	}

	// The exit code is that of the first failed task that has one other than 0.
	for _, task := range a.Status.Tasks {
		if task.State == pb.TaskStatus_failed && task.ExitCode != nil && result.GetExitCode() == 0 {
			result.ExitCode = task.ExitCode
		}
	}
	return result
}
