package nodeagent

import (
	"muster/pb"
)

// This file holds the alloc's side of a restart for a changed input. The leader
// paces those across a group, so the runner asks in its status, and restarts the
// tasks when its assignment grants that. It then judges the alloc's health anew.

// inputRestart is the state of an alloc's requests.
type inputRestart struct {
	number     uint32 // of the latest
	recovering bool
}

// askToRestart has a running task restarted in its alloc's turn. Batch work and hooks serve nobody, and need none.
func (r *runner) askToRestart(t *task, b bounce) {
	switch {
	case r.current.spec.Batch() || r.spec(t).Transient():
		t.restart(b)
	case t.phase == up && t.bounce == nil:
		if !r.any((*task).awaitsTurn) {
			r.inputRestart.number = max(r.inputRestart.number, r.current.RestartGranted) + 1
		}
		t.deferred = &b
	}
}

func (t *task) awaitsTurn() bool { return t.deferred != nil }

// takeTurn restarts the tasks that have waited, once the leader has granted it.
func (r *runner) takeTurn() {
	if r.current.RestartGranted < r.inputRestart.number || !r.any((*task).awaitsTurn) {
		return
	}
	for _, t := range r.tasks {
		if t.awaitsTurn() {
			t.restart(*t.deferred)
			t.deferred = nil
		}
	}
	r.inputRestart.recovering = true
	r.health.reopen()
}

// inputRestartStatus returns nil for an alloc that has never asked.
func (r *runner) inputRestartStatus() *pb.InputRestart {
	if r.inputRestart.number == 0 {
		return nil
	}
	s := &pb.InputRestart{Number: r.inputRestart.number, Recovering: r.inputRestart.recovering}
	for _, t := range r.tasks {
		if t.awaitsTurn() && s.Cause == "" {
			s.Cause = r.about(t, t.deferred.reason)
		}
	}
	return s
}
