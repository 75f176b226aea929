package allocrunner

import (
	"cmp"
	"slices"
	"time"

	"google.golang.org/protobuf/proto"

	"muster/internal/base/textfmt"
	"muster/nodeagent/internal/tasklog"
	"muster/pb"
)

// However fast an alloc's tasks crash or its checks flap, it reports at most once
// in reportInterval, after a burst of reportBurst. An urgent change does not wait.
const (
	reportInterval = 2 * time.Second
	reportBurst    = 10
)

// slowStart is how long a start must wait before the status says what for.
const slowStart = time.Second

// outputTail is how many bytes of its output batch work leaves in the cluster's history.
const outputTail = 2048

// reporter sums up an alloc in a status, puts that on disk, and reports it.
type reporter struct {
	group    *taskGroup
	gate     *startGate
	health   *healthTracker
	services *serviceSet
	restarts *restartRequests

	saved    *pb.AllocProgress // what is on disk, or nil
	saving   *backgroundSave   // nil unless one is under way, or its result has yet to be taken
	reported *pb.Status        // what the agent was last given, or nil
	// pacedUntil is when the reports so far would have ended, had they come reportInterval apart.
	pacedUntil time.Time
}

// withoutTasksBefore returns a saved status in which no task that started before the machine booted
// is running. Such a task is gone, and must not be reported as running while its driver is slow to say so.
func withoutTasksBefore(boot time.Time, saved *pb.Status) *pb.Status {
	gone := func(t *pb.TaskStatus) bool {
		return t.State == pb.TaskStatus_running && pb.AsTime(t.Since).Before(boot)
	}
	if !slices.ContainsFunc(saved.GetTasks(), gone) {
		return saved
	}

	status := proto.CloneOf(saved)
	status.State = pb.Status_pending
	status.Checks = nil
	status.Services = nil
	for _, t := range status.Tasks {
		if gone(t) {
			t.State = pb.TaskStatus_pending
			t.Pid = 0
		}
	}
	return status
}

// publish saves and reports the status of an alloc that has not ended, if that is news.
func (r *reporter) publish(now time.Time) {
	// A stop that is under way is no news, and what a driver has yet to confirm may be wrong.
	if r.group.alloc.Stopping || r.group.finding() {
		return
	}
	status := r.liveStatus(now)
	nothingYet := status.State == pb.Status_pending && status.Cause == "" && !status.Claimed
	if nothingYet && r.reported == nil {
		return
	}

	// Of a first attempt with no verdict, the driver's record says all that there is to say.
	// Leaving it at that keeps an fsync out of every start.
	pastFirstAttempt := r.group.any(func(t *taskRunner) bool { return t.progress.Attempt > 1 })
	if r.saved != nil || pastFirstAttempt || status.Health != pb.Status_undecided {
		r.save(status)
	}

	if proto.Equal(status, r.reported) {
		return
	}
	if r.isUrgent(status) || r.group.shuttingDown() || r.group.loop.dueOrWake(r.pacedUntil.Add(-reportBurst*reportInterval), now) {
		if r.pacedUntil.Before(now) {
			r.pacedUntil = now
		}
		r.pacedUntil = r.pacedUntil.Add(reportInterval)
		r.report(status)
	}
}

// publishEnd saves and reports the alloc's last status.
func (r *reporter) publishEnd() {
	status := r.finalStatus()
	r.save(status)
	r.report(status)
}

// endRecorded reports whether the alloc's last status is on disk.
func (r *reporter) endRecorded() bool { return r.saved.GetStatus().Ended() }

// isUrgent reports whether a status has a change that the leader acts on: a claim, a verdict, a version, or a service that leaves.
func (r *reporter) isUrgent(status *pb.Status) bool {
	return status.Claimed != r.reported.GetClaimed() ||
		status.Health != r.reported.GetHealth() ||
		status.Version != r.reported.GetVersion() ||
		r.services.withdraws(status.Services)
}

func (r *reporter) report(status *pb.Status) {
	r.setReported(status)
	r.group.config.Agent.Report(r.group.alloc.ID(), status)
}

func (r *reporter) setReported(status *pb.Status) {
	r.reported = status
	r.services.reported = status.GetServices()
}

// baseStatus returns what every status of the alloc has.
func (r *reporter) baseStatus() *pb.Status {
	alloc := r.group.alloc
	status := &pb.Status{
		Version:      alloc.Version,
		Claimed:      r.gate.claiming || alloc.Claimed,
		InputRestart: r.restarts.status(),
	}
	if alloc.Job.Batch() {
		status.Started = r.group.firstStart
	}
	for _, t := range r.group.tasks {
		status.Tasks = append(status.Tasks, proto.CloneOf(t.status))
	}
	return status
}

func (r *reporter) liveStatus(now time.Time) *pb.Status {
	status := r.baseStatus()
	status.State = pb.Status_pending
	if r.group.any(func(t *taskRunner) bool { return t.status.State == pb.TaskStatus_running }) {
		status.State = pb.Status_running
	}

	problem := r.taskProblem(now)
	blocked := status.State == pb.Status_pending && r.gate.blockedBy != ""
	if blocked && r.group.loop.dueOrWake(r.gate.created.Add(slowStart), now) {
		problem = r.gate.blockedBy
	}

	if r.group.shuttingDown() {
		problem = shutdownCause
	}

	status.Health = r.health.verdict
	status.Checks = r.health.checkStatuses()
	status.Services = r.services.offers()
	if address := r.group.config.privateAddress(r.group.alloc); address.IsValid() {
		status.PrivateAddress = address.String()
	}
	status.Cause = cmp.Or(r.group.declined, r.group.failure, r.group.ports.waitingFor, r.health.cause, problem, r.health.failingCheck())
	return status
}

// taskProblem says what is wrong with a task, if anything. A task that does not run matters more than a warning.
func (r *reporter) taskProblem(now time.Time) string {
	var problem string
	for _, t := range r.group.tasks {
		switch {
		case t.waitingFor != "" && r.group.loop.dueOrWake(t.startBegan.Add(slowStart), now):
			problem = t.label(t.waitingFor)
		case t.status.State == pb.TaskStatus_restarting:
			problem = t.lastCause()
		case t.status.State == pb.TaskStatus_running && t.warning != "":
			problem = cmp.Or(problem, t.label(t.warning))
		}
	}
	return problem
}

// finalStatus says how the alloc has ended, once all its tasks have.
func (r *reporter) finalStatus() *pb.Status {
	g := r.group
	status := r.baseStatus()
	switch {
	case g.succeeded():
		status.State = pb.Status_complete
	case g.any(func(t *taskRunner) bool { return t.status.State == pb.TaskStatus_lost }):
		status.State = pb.Status_lost
		status.Cause = g.failure
	case g.declined != "" && g.failure == "":
		status.State = pb.Status_stopped
		status.Cause = g.declined
	case g.failure != "":
		status.State = pb.Status_failed
		status.Cause = g.failure
	case g.leaseExpired.Load():
		status.State = pb.Status_stopped
		status.Cause = "its node did not hear from the leader within the stop_on_client_after of " + textfmt.Duration(g.alloc.LeaseLimit())
	default:
		status.State = pb.Status_stopped
	}

	if g.alloc.Job.Batch() {
		status.Output = tasklog.Tail(g.config.dir(g.alloc.ID()).Logs(), outputTail)
		for _, t := range g.tasks {
			if len(t.spec().Templates) > 0 {
				status.Output = t.snapshot().redact(status.Output)
			}
		}
	}
	return status
}
