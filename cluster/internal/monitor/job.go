package monitor

import (
	"cmp"
	"fmt"
	"slices"
	"time"

	"muster/internal/base/textfmt"
	"muster/internal/health"
	"muster/internal/health/problem"
	"muster/pb"
	"muster/reconciler"
	"muster/store"
)

// jobWatch is what the monitor remembers of a job.
type jobWatch struct {
	id string // a job that is purged and submitted again has another
	// These are the job's counts as they were when its restarts were last logged.
	crashes, others  int
	health, restarts pacer
}

// skipPastRestarts keeps the restarts that the mirror has seen before this leadership from being logged.
func (m *monitor) skipPastRestarts(state *store.State) {
	for job := range state.Jobs() {
		if r := job.Restarts; r.Crashes+r.Others > 0 {
			m.jobs[job.Key] = &jobWatch{id: job.Record.Id, crashes: r.Crashes, others: r.Others}
		}
	}
}

// checkJob tells what there is to tell of a job, and returns when to look at it again if it does not change, or the zero time.
func (m *monitor) checkJob(key store.JobKey) (next time.Time) {
	now := time.Now()
	var w *jobWatch
	var tellHealth, tellRestarts bool
	m.Store.View(func(state *store.State) {
		job := state.Job(key)
		if job == nil {
			delete(m.jobs, key)
			return
		}
		judge := health.Judge{State: state, Now: now}
		hasNews := !newsOfJob(judge, job, job.Waiting).isEmpty()
		next = judge.NextChange(job)

		w = m.jobs[key]
		if w == nil || w.id != job.Record.Id {
			w = &jobWatch{id: job.Record.Id}
		}
		hasRestarts := job.Restarts.Crashes > w.crashes || job.Restarts.Others > w.others
		if hasNews || hasRestarts {
			m.jobs[key] = w
		}

		var healthDue, restartsDue time.Time
		tellHealth, healthDue = w.health.turn(hasNews, settleTime, now)
		tellRestarts, restartsDue = w.restarts.turn(hasRestarts, 0, now)
		next = earliest(next, earliest(healthDue, restartsDue))
	})
	if !tellHealth && !tellRestarts {
		return next
	}

	var logged store.Restarts
	err := m.Store.ChangeJob(func(state *store.State) (*store.Change, error) {
		change := state.Change(key, now, "")
		job := state.Job(key)
		if job == nil || job.Record.Id != w.id {
			return change, nil
		}
		logged = job.Restarts
		if tellRestarts {
			logRestarts(change, job, "crashed", logged.Crashes-w.crashes, logged.LastCrash)
			logRestarts(change, job, "restarted", logged.Others-w.others, logged.LastOther)
		}
		if tellHealth {
			newsOfJob(health.Judge{State: state, Now: now}, job, reconciler.Explain(state, job)).tell(change, job, now)
		}
		return change, nil
	})
	if err != nil {
		return m.failed(err)
	}
	if tellRestarts {
		w.crashes, w.others = logged.Crashes, logged.Others
	}
	return next
}

func logRestarts(change *store.Change, job *store.Job, verb string, count int, last store.TaskEvent) {
	if count == 0 {
		return
	}
	text := verb + " " + job.SlotNameOn(last.Slot, last.Node)
	if len(job.Spec().Group(last.Slot.Group).GetTasks()) > 1 {
		text += ", task " + last.Task.Name
	}
	if count > 1 {
		text += fmt.Sprintf(", the last of %d", count)
	}
	change.Log(pb.Event_alloc, "%s: %s", text, cmp.Or(last.Task.Cause, "it was asked to"))
}

// jobNews is how a job's health differs from what has been told.
type jobNews struct {
	began   []*pb.Problem // of kinds that have not been told of
	current []*pb.Problem
	isOver  bool // there has been trouble, and the job is whole again
}

func newsOfJob(judge health.Judge, job *store.Job, waiting []*pb.Waiting) jobNews {
	told := job.ToldProblems()
	current := slices.DeleteFunc(judge.Job(job, waiting), func(p *pb.Problem) bool {
		return !problem.NeedsAttention(p) || p.Kind == pb.Problem_awaiting_promotion
	})
	// A hung run that ends by failing is no recovery, although its own webhook tells of the failure.
	isOver := len(told) > 0 && len(current) == 0 && health.IsWhole(job)
	current = slices.DeleteFunc(current, problem.IsOfResult)
	return jobNews{
		began:   without(current, told),
		current: current,
		isOver:  isOver,
	}
}

func (n jobNews) isEmpty() bool { return len(n.began) == 0 && !n.isOver }

// tell adds the news to a change. The problems that have been told of stay on record until all are over,
// since a crash loop passes through several kinds again and again.
func (n jobNews) tell(change *store.Change, job *store.Job, now time.Time) {
	told := job.ToldProblems()
	body := &pb.Notification{Health: &pb.HealthChange{}, Problems: n.current}
	switch {
	case n.isOver:
		change.SetToldProblems(nil)
		body.Health = &pb.HealthChange{Recovered: true, Ended: told, Stopped: job.Stopped()}
		if !job.Stopped() {
			change.Log(pb.Event_job, "recovered, after %s", textfmt.CoarseDuration(now.Sub(told[0].Since.AsTime())))
		}
	case len(n.began) > 0:
		change.SetToldProblems(slices.Concat(told, n.began))
		for _, p := range n.began {
			change.Log(pb.Event_job, "unhealthy: %s", problem.Line(p))
		}
	default:
		return
	}
	// Whoever has heard of the trouble must hear of its end, so both count as failures.
	change.Notify(pb.Outcome_failure, "health "+now.Format(time.RFC3339Nano), body)
}

// without returns one of each of the problems that are not among the others.
func without(problems, others []*pb.Problem) []*pb.Problem {
	var rest []*pb.Problem
	for _, p := range problems {
		same := func(other *pb.Problem) bool { return health.Same(p, other) }
		if !slices.ContainsFunc(others, same) && !slices.ContainsFunc(rest, same) {
			rest = append(rest, p)
		}
	}
	return rest
}
