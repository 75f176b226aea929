package store

import (
	"slices"

	"muster/pb"
)

// Condition says how an alloc that is wanted is doing.
type Condition uint8

// The conditions. Each from ConditionStarting on has a cause.
const (
	// NoCondition is that of an alloc that is not wanted, or of which there is nothing to say yet.
	NoCondition Condition = iota
	// ConditionHealthy is for one that has turned healthy, and does its work now. Batch work never has it.
	ConditionHealthy
	// ConditionStarting is for one that waits for something, and may still turn healthy in time.
	ConditionStarting
	// ConditionCrashing is for one with a task that is down after a crash, or has been up only briefly since several.
	ConditionCrashing
	// ConditionFailingCheck is for one whose tasks are up, and that has had its verdict.
	ConditionFailingCheck
	// ConditionUnhealthy is for one that has had its verdict, and does not do its work for another reason.
	ConditionUnhealthy
	// ConditionOutOfTouch is for one whose node is silent.
	ConditionOutOfTouch

	conditionCount
)

// Condition returns how the alloc is doing.
func (a *Alloc) Condition() Condition { return a.class.condition }

// Ailing reports whether an alloc that is wanted does not do its work, for a reason other than that it is only starting.
func (a *Alloc) Ailing() bool { return a.Condition() > ConditionStarting }

func conditionOf(a *Alloc) Condition {
	isRun := a.Placed.Run != ""
	hasVerdict := !isRun && a.Status.GetHealth() != pb.Status_undecided && !a.restarting()
	switch {
	case !a.Wanted():
		return NoCondition
	case a.State() == pb.Alloc_unknown:
		return ConditionOutOfTouch
	case !isRun && a.CrashingTask() != nil:
		return ConditionCrashing
	case hasVerdict && a.tasksAreUp() && a.FailingCheck() != nil:
		return ConditionFailingCheck
	case hasVerdict && a.Status.Health == pb.Status_healthy && a.Serving():
		return ConditionHealthy
	case hasVerdict:
		return ConditionUnhealthy
	case a.Status.GetCause() != "":
		return ConditionStarting
	default:
		return NoCondition
	}
}

// CrashingTask returns a task that gives the alloc ConditionCrashing, or nil.
func (a *Alloc) CrashingTask() *pb.TaskStatus {
	for _, t := range a.Status.GetTasks() {
		isDown := t.State == pb.TaskStatus_restarting && t.Crashes > 0
		isLooping := t.State == pb.TaskStatus_running && t.Crashes > 1
		if isDown || isLooping {
			return t
		}
	}
	return nil
}

// FailingCheck returns a check that has failed and counts, or nil.
func (a *Alloc) FailingCheck() *pb.CheckStatus {
	for _, c := range a.Status.GetChecks() {
		if !c.Passing && c.Output != "" && !a.Group().Check(c.Name).Satisfied(c) {
			return c
		}
	}
	return nil
}

// tasksAreUp reports whether every task runs that should.
func (a *Alloc) tasksAreUp() bool {
	return !slices.ContainsFunc(a.Status.GetTasks(), func(t *pb.TaskStatus) bool {
		return t.State != pb.TaskStatus_running && !a.Group().Task(t.Name).Settled(t)
	})
}

// Restarts sums up what has befallen a job's tasks since this mirror was loaded. It is never stored.
type Restarts struct {
	// Total counts the starts of a task after its first, and the allocs of a service that have failed.
	Total int
	// Crashes counts the ends that a service's restart policy has answered.
	Crashes   int
	LastCrash TaskEvent
	// Others counts the restarts of a service's tasks that follow neither a crash nor a changed input.
	Others    int
	LastOther TaskEvent
}

// TaskEvent is something that has befallen one task.
type TaskEvent struct {
	Slot SlotID
	Node string
	Task *pb.TaskStatus
}

// count takes in the status that an alloc is about to get.
func (r *Restarts) count(a *Alloc, next *pb.Status) {
	isService := a.Placed.Run == ""
	if isService && next.GetState() == pb.Status_failed && !a.Status.Ended() {
		r.Total++
	}
	for i, task := range next.GetTasks() {
		var before *pb.TaskStatus
		if tasks := a.Status.GetTasks(); i < len(tasks) {
			before = tasks[i]
		}
		restarts := max(0, int(task.Restarts)-int(before.GetRestarts()))
		r.Total += restarts

		event := TaskEvent{Slot: a.Slot(), Node: a.Placed.Node, Task: task}
		switch {
		case !isService:
		case task.Crashes > before.GetCrashes():
			// A task that was settled goes on from its old count, and may have crashed only once.
			r.Crashes += min(int(task.Crashes-before.GetCrashes()), restarts+1)
			r.LastCrash = event
		case restarts > 0 && task.Crashes == 0 && before.GetCrashes() == 0 && !next.InputRestart.GetRecovering():
			r.Others += restarts
			r.LastOther = event
		}
	}
}
