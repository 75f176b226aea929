package dispatcher

import (
	"cmp"
	"fmt"
	"time"

	"muster/pb"
)

// simAlloc is an alloc on its node. It has one task, and a service's task has one check.
type simAlloc struct {
	*pb.Assignment
	spec         *pb.JobSpec
	released     bool // it has left the node's set
	leaseExpired bool
	wantsClaim   bool // it would start if its claim were committed
	// undecidedSince is when it began to wait for the leader to decide whether it stays.
	undecidedSince time.Time

	// These describe its process.
	running      bool
	killed       bool // it has been told to stop, and has yet to exit
	restarting   bool // it has been killed to start again with a new input
	backingOff   bool // it has crashed, and waits to start again
	checkPassing bool
	starts       int
	startedAt    time.Time
	input        int // the value that it was started with

	health       pb.Status_Health
	inputRestart *pb.InputRestart // its request to restart for a changed input
	outcome      pb.Status_State  // zero until it has ended
	lastStatus   *pb.Status
}

func (alloc *simAlloc) String() string {
	return fmt.Sprintf("%s[%d] (%.6s)", alloc.spec.Name, alloc.Placed.Index, alloc.Alloc)
}

func (alloc *simAlloc) group() *pb.Group { return alloc.spec.Group(alloc.Placed.Group) }
func (alloc *simAlloc) command() string  { return commandOf(alloc.group().Tasks[0]) }
func (alloc *simAlloc) ended() bool      { return alloc.outcome != pb.Status_no_state }
func (alloc *simAlloc) mustStop() bool   { return alloc.Stop || alloc.released || alloc.leaseExpired }

// finished reports whether neither the node nor the leader has any more use for the alloc.
func (alloc *simAlloc) finished() bool { return alloc.released && alloc.ended() }

func (alloc *simAlloc) versionID() versionID {
	return versionID{jobID: alloc.Placed.JobId, number: alloc.Version}
}

// leaseLength returns how long the alloc may run without word from the leader, or zero for no limit.
func (alloc *simAlloc) leaseLength() time.Duration {
	return alloc.group().Disconnect.GetStopOnClientAfter().AsDuration()
}

func (alloc *simAlloc) clearProcess() {
	alloc.running = false
	alloc.killed = false
	alloc.restarting = false
	alloc.checkPassing = false
}

// cancelInputRestart withdraws any request to restart, and keeps its number.
func (alloc *simAlloc) cancelInputRestart() {
	if r := alloc.inputRestart; r != nil {
		alloc.inputRestart = &pb.InputRestart{Number: r.Number, Recovering: r.Recovering}
	}
}

// status returns what the agent reports of the alloc, or nil if it has nothing to say.
func (alloc *simAlloc) status() *pb.Status {
	stopping := alloc.Stop || alloc.released
	untouched := alloc.lastStatus == nil && !alloc.running && !alloc.wantsClaim
	if !alloc.ended() && (stopping || untouched) {
		return nil
	}

	state := cmp.Or(alloc.outcome, pb.Status_pending)
	if alloc.running {
		state = pb.Status_running
	}
	task := &pb.TaskStatus{
		Name:  "t",
		State: pb.TaskStatus_State(pb.TaskStatus_State_value[state.String()]),
		Since: pb.Time(alloc.startedAt),
	}
	if alloc.backingOff && !alloc.ended() {
		task.State = pb.TaskStatus_restarting
	}

	status := &pb.Status{
		State:        state,
		Version:      alloc.Version,
		Health:       alloc.health,
		Claimed:      alloc.wantsClaim || alloc.Claimed,
		Tasks:        []*pb.TaskStatus{task},
		InputRestart: alloc.inputRestart,
	}
	if alloc.spec.Batch() {
		status.Started = pb.Time(alloc.startedAt)
	} else {
		status.Checks = []*pb.CheckStatus{{Name: "c", Passing: alloc.checkPassing}}
	}
	return status
}

// advanceAlloc takes an alloc's next step, if it can take one now.
func (a *simAgent) advanceAlloc(alloc *simAlloc) {
	switch {
	case alloc.ended():
	case alloc.mustStop() && alloc.running:
		a.kill(alloc)
	case alloc.mustStop():
		alloc.outcome = pb.Status_stopped
	case alloc.running:
		a.followInput(alloc)
	case !alloc.backingOff:
		a.tryStart(alloc)
	}
}

// followInput asks for leave to restart a service whose input has changed, and
// restarts it once that is granted.
func (a *simAgent) followInput(alloc *simAlloc) {
	if alloc.spec.Batch() || alloc.killed {
		return
	}
	request := alloc.inputRestart
	asked := request.GetCause() != ""
	changed := alloc.input != a.inputs[alloc.spec.Name]

	switch {
	case asked && alloc.RestartGranted >= request.Number:
		alloc.inputRestart = &pb.InputRestart{Number: request.Number, Recovering: true}
		alloc.health = pb.Status_undecided
		alloc.restarting = true
		a.kill(alloc)
	case a.session == nil: // It learns of inputs from the leader.
	case changed && !asked:
		alloc.inputRestart = &pb.InputRestart{
			Number:     max(request.GetNumber(), alloc.RestartGranted) + 1,
			Cause:      "changed",
			Recovering: request.GetRecovering(),
		}
	case !changed && asked:
		alloc.cancelInputRestart()
	}
}

// tryStart starts an alloc's process, unless something holds it back.
func (a *simAgent) tryStart(alloc *simAlloc) {
	a.trackUndecided(alloc)
	awaitsDecision := alloc.Undecided && a.now.Sub(alloc.undecidedSince) < leaderWaitTimeout
	if awaitsDecision || a.holdStartsUntil.After(a.now) || a.awaitsMemory(alloc) || a.awaitsLease(alloc) {
		return
	}
	alloc.wantsClaim = alloc.Placed.Claim
	if alloc.wantsClaim && !alloc.Claimed {
		return
	}
	a.startProcess(alloc)
}

// trackUndecided notes when an alloc begins to wait for the leader's decision, and when it stops.
func (a *simAgent) trackUndecided(alloc *simAlloc) {
	switch {
	case !alloc.Undecided:
		alloc.undecidedSince = time.Time{}
	case alloc.undecidedSince.IsZero():
		alloc.undecidedSince = a.now
		a.after(leaderWaitTimeout, a.advance)
	}
}

// awaitsMemory reports whether an alloc does not fit while another is still stopping.
func (a *simAgent) awaitsMemory(alloc *simAlloc) bool {
	needed := alloc.Placed.Memory
	someStopping := false
	for _, other := range a.allocs {
		willRestart := other.backingOff && !other.ended()
		if other.running || willRestart {
			needed += other.Placed.Memory
			someStopping = someStopping || other.mustStop()
		}
	}
	return someStopping && needed > a.info.Capacity.Memory
}

// awaitsLease reports whether an alloc needs a fresher lease before it asks for its claim.
func (a *simAgent) awaitsLease(alloc *simAlloc) bool {
	length := alloc.leaseLength()
	return !alloc.Claimed && length > 0 && a.now.Sub(a.lease) >= length/2
}

func (a *simAgent) startProcess(alloc *simAlloc) {
	a.tracef("%s runs %s", a.name, alloc)
	alloc.running = true
	alloc.starts++
	alloc.startedAt = a.now
	alloc.input = a.inputs[alloc.spec.Name]
	alloc.cancelInputRestart()
	a.checkStart(a, alloc)

	if alloc.spec.Batch() {
		outcome := pick(a.sim, pb.Status_complete, pb.Status_complete, pb.Status_complete, pb.Status_failed)
		a.afterIfRunning(alloc, a.between(100*time.Millisecond, 15*time.Second), func() { a.exit(alloc, outcome) })
		return
	}
	a.afterIfRunning(alloc, a.between(0, 2*time.Second), func() { a.finishStartup(alloc) })
}

// finishStartup has a service's process turn out healthy, unhealthy, or unable to run.
func (a *simAgent) finishStartup(alloc *simAlloc) {
	if alloc.command() == crashingCommand {
		a.exit(alloc, pb.Status_failed)
		return
	}
	if alloc.killed {
		return
	}

	alloc.checkPassing = alloc.command() != unhealthyCommand && alloc.command() != missingCommand && alloc.input >= 0
	switch {
	case alloc.checkPassing:
		alloc.health = pb.Status_healthy
		if r := alloc.inputRestart; r != nil { // It is no longer recovering.
			alloc.inputRestart = &pb.InputRestart{Number: r.Number, Cause: r.Cause}
		}
	case alloc.health == pb.Status_undecided:
		alloc.health = pb.Status_unhealthy
	}
	a.advance()
}

// afterIfRunning schedules an event that is dropped if the alloc's current process ends first.
func (a *simAgent) afterIfRunning(alloc *simAlloc, d time.Duration, run func()) {
	starts := alloc.starts
	a.after(d, func() {
		if alloc.running && alloc.starts == starts {
			run()
		}
	})
}

// kill tells a process to stop, which it does within its kill timeout.
func (a *simAgent) kill(alloc *simAlloc) {
	if alloc.running && !alloc.killed {
		alloc.killed = true
		a.afterIfRunning(alloc, a.between(0, simKillTimeout), func() { a.exit(alloc, pb.Status_stopped) })
	}
}

// exit ends a process. That ends its alloc too, unless it was killed to be restarted.
func (a *simAgent) exit(alloc *simAlloc, outcome pb.Status_State) {
	a.tracef("%s on %s has ended as %s", alloc, a.name, outcome)
	if alloc.restarting && outcome == pb.Status_stopped {
		outcome = pb.Status_no_state
	}
	alloc.outcome = outcome
	alloc.clearProcess()
	alloc.cancelInputRestart()
	a.advance()
}

// crashAndRestart has a process crash, and start again by its restart policy.
func (a *simAgent) crashAndRestart(alloc *simAlloc) {
	a.tracef("%s on %s crashes", alloc, a.name)
	alloc.running = false
	alloc.checkPassing = false
	alloc.backingOff = true
	alloc.cancelInputRestart()
	a.after(a.between(time.Second, 15*time.Second), func() {
		alloc.backingOff = false
		a.advance()
	})
	a.advance()
}
