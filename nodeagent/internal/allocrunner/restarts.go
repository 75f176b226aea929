package allocrunner

import "muster/pb"

// restartRequests is the alloc's side of a restart for a changed input. The leader paces
// those across a group, so the runner asks in its status, and restarts the tasks when its
// assignment grants the request. The alloc's health is then judged anew.
type restartRequests struct {
	group  *taskGroup
	health *healthTracker

	number     uint32 // of the latest request; zero if there has been none
	recovering bool   // a granted restart has yet to lead back to health
}

func newRestartRequests(group *taskGroup, health *healthTracker, saved *pb.InputRestart) *restartRequests {
	return &restartRequests{group: group, health: health, number: saved.GetNumber(), recovering: saved.GetRecovering()}
}

func (t *taskRunner) awaitsGrant() bool { return t.queuedRestart != nil }

// request has a running task restarted once the leader grants it. Batch work and
// tasks that are meant to end serve nobody, so they are restarted at once.
func (q *restartRequests) request(t *taskRunner, r restart) {
	alloc := q.group.alloc
	if alloc.Job.Batch() || t.spec().Transient() {
		t.restartNow(r)
		return
	}
	if !t.restartable() {
		return
	}

	// Tasks that ask while a request is open share it.
	if !q.group.any((*taskRunner).awaitsGrant) {
		q.number = max(q.number, alloc.RestartGranted) + 1
	}
	t.queuedRestart = &r
}

// cancelPlanned withdraws a task's request, unless that is for a failure.
func (q *restartRequests) cancelPlanned(t *taskRunner) {
	if t.awaitsGrant() && t.queuedRestart.planned {
		t.queuedRestart = nil
	}
}

// applyGrant restarts the tasks that have waited, if the leader has granted their request.
func (q *restartRequests) applyGrant() {
	if q.group.alloc.RestartGranted < q.number || !q.group.any((*taskRunner).awaitsGrant) {
		return
	}
	for _, t := range q.group.tasks {
		if t.awaitsGrant() {
			t.restartNow(*t.queuedRestart)
			t.queuedRestart = nil
		}
	}
	q.recovering = true
	q.health.resetVerdict()
}

// status returns nil for an alloc that has never asked. A cause in it is what marks a request as open.
func (q *restartRequests) status() *pb.InputRestart {
	if q.number == 0 {
		return nil
	}
	status := &pb.InputRestart{Number: q.number, Recovering: q.recovering}
	for _, t := range q.group.tasks {
		if t.awaitsGrant() {
			status.Cause = t.label(t.queuedRestart.reason)
			break
		}
	}
	return status
}
