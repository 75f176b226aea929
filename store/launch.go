package store

import (
	"cmp"
	"crypto/sha256"
	"fmt"
	"slices"
	"strings"

	"google.golang.org/protobuf/proto"

	"muster/pb"
)

// This file holds the rules of a batch job's runs, as lifecycle.go does those of a job.

const (
	// MaxBacklog bounds the live runs of a cluster. Past it, launches by hand are refused.
	MaxBacklog = 50_000
	// maxOwed bounds the live runs of one job past which its due times are skipped.
	maxOwed = 1000
)

// RunChange writes a run's record, or deletes it if Record is nil.
type RunChange struct {
	Record   *pb.Run
	name     string
	revision int64
}

func sameDueTimes(a, b *pb.JobSpec) bool {
	when := func(spec *pb.JobSpec) *pb.JobSpec {
		p := proto.CloneOf(spec.Periodic)
		if p != nil {
			p.Overlap, p.LateLimit, p.CatchUp, p.Jitter = 0, nil, 0, nil
		}
		return &pb.JobSpec{Periodic: p, After: spec.After}
	}
	return proto.Equal(when(a), when(b))
}

// Launch makes a run from its due time, trigger and inputs. Every launch comes
// through here, so they share one check for overlap. A run that has a state
// already is only recorded.
func (c *Change) Launch(run *pb.Run) {
	record := c.Record
	if c.job != nil {
		if run.Trigger == pb.Run_schedule && c.job.runsByName[runName(run)] != nil {
			return // the clock has been set back
		}
		record = cmp.Or(record, c.job.Record)
	}
	live, newestLive := c.liveRuns()
	run.Number, run.Version, run.By = c.schedule().Runs+1, record.Version, c.by
	run.Id = digest(record.Id, runName(run))

	switch overlap := c.spec().Periodic.GetOverlap(); {
	case run.State != pb.Run_no_state:
	case live > 0 && overlap == pb.Periodic_skip:
		run.State, run.Cause = pb.Run_skipped, fmt.Sprintf("run %.8s was still live", newestLive.Id)
	case overlap == pb.Periodic_skip && c.state.OrphanedRun(c.Key):
		run.State, run.Cause = pb.Run_skipped, "a run from before the restore was still live"
	case live >= maxOwed && run.Trigger != pb.Run_manual && run.Trigger != pb.Run_submit:
		run.State, run.Cause = pb.Run_skipped, fmt.Sprintf("the job already had %d live runs, which is the limit", maxOwed)
	case live > 0 && overlap == pb.Periodic_replace:
		c.cancelLiveRuns("a newer run replaced it")
		fallthrough
	default:
		run.State = pb.Run_pending
		c.Schedule.Skipping = c.Schedule.Skipping && run.Trigger == pb.Run_manual
	}
	c.schedule().Runs, c.about = run.Number, run.Id
	c.putRun(run, 0)
}

// liveRuns returns how many of the job's runs the change leaves live, and the
// newest of them. Its cost follows the change, and not the job's backlog.
func (c *Change) liveRuns() (n int, newest *pb.Run) {
	n, newest = c.launchedRuns()
	if c.job == nil {
		return n, newest
	}
	ending := Set[string]{}
	for _, r := range c.Runs {
		if old := c.job.runsByID[r.Record.GetId()]; old != nil && old.Live() {
			ending.Add(old.Id)
		}
	}
	for i := len(c.job.live) - 1; i >= 0 && newest == nil; i-- {
		if r := c.job.live[i]; !ending.Has(r.Id) {
			newest = r.Run
		}
	}
	return n + len(c.job.live) - len(ending), newest
}

// launchedRuns is liveRuns for only those that the change itself has launched.
func (c *Change) launchedRuns() (n int, newest *pb.Run) {
	for _, r := range c.Runs {
		if r.revision == 0 && r.Record.Live() {
			n++
			newest = r.Record
		}
	}
	return n, newest
}

// runOfRequest returns the run that a request has launched, in this change or before it, or nil.
func (c *Change) runOfRequest(request string) *pb.Run {
	if request == "" {
		return nil
	}
	if c.job != nil && c.job.runsByRequest[request] != nil {
		return c.job.runsByRequest[request].Run
	}
	if i := slices.IndexFunc(c.Runs, func(r RunChange) bool { return r.Record.GetRequest() == request }); i >= 0 {
		return c.Runs[i].Record
	}
	return nil
}

func digest(parts ...string) string {
	return fmt.Sprintf("%.8x", sha256.Sum256([]byte(strings.Join(parts, "\x00"))))
}

func (c *Change) cancelLiveRuns(cause string) {
	s := c.schedule()
	s.CancelThrough, s.CancelCause = s.Runs, cause
}

// withdrawEarly calls off the runs that have been launched for a time that is still to come.
func (c *Change) withdrawEarly(cause string) {
	c.requireSchedule = true // or a run that is being launched would slip past
	for _, r := range newest(c.job.live, 10) {
		if pb.AsTime(r.NotBefore).After(c.now) {
			record := proto.CloneOf(r.Run)
			record.Cause, record.Withdrawn = cause, true
			c.putRun(record, r.Revision)
		}
	}
}

// Trigger is Launch for a person, who is refused where the cluster would skip.
func (c *Change) Trigger(run *pb.Run) (pb.Receipt_Effect, error) {
	if earlier := c.runOfRequest(run.Request); earlier != nil {
		c.about = earlier.Id
		return pb.Receipt_launched, nil
	}
	launched, _ := c.launchedRuns()
	switch {
	case !c.spec().Batch():
		return refuse("job %s is a %s job, and has no runs; `muster restart %[1]s` replaces its allocs", c.Key.Name, c.spec().Type)
	case c.Record.GetStopped() || c.Record == nil && c.job.Stopped():
		return refuse("job %s is stopped; start it with `muster start %[1]s`", c.Key.Name)
	case c.state.backlog+launched >= MaxBacklog:
		return refuse("the cluster has %d runs that are live or waiting, which is the limit; try again when some have ended, or cancel some", MaxBacklog)
	}
	run.Due = pb.Time(c.now)
	c.Launch(run)
	return pb.Receipt_launched, nil
}

// Cancel has a live run end.
func (c *Change) Cancel(r *Run) (pb.Receipt_Effect, error) {
	c.about = r.Id
	if r.State == pb.Run_cancelled || r.Live() && r.Cancelled() != "" {
		return pb.Receipt_cancelled, nil
	} else if !r.Live() {
		return refuse("run %.8s has already ended, as %s", r.Id, r.State)
	}
	record := proto.CloneOf(r.Run)
	record.Cause = "cancelled by " + c.by
	c.putRun(record, r.Revision)
	return pb.Receipt_cancelled, nil
}

// EndRun writes a run's last record.
func (c *Change) EndRun(r *Run, record *pb.Run) { c.putRun(record, r.Revision) }

// DropRun deletes an ended run's record.
func (c *Change) DropRun(r *Run) {
	c.Runs = append(c.Runs, RunChange{name: runName(r.Run), revision: r.Revision})
}

func (c *Change) putRun(run *pb.Run, revision int64) {
	c.Runs = append(c.Runs, RunChange{run, runName(run), revision})
	if run.Live() {
		return
	}
	run.Payload = nil
	outcome := run.Outcome()
	if run.State == pb.Run_skipped && run.Trigger != pb.Run_manual && !c.schedule().Skipping {
		outcome, c.Schedule.Skipping = pb.Outcome_failure, true // the first of a stretch speaks for the rest
	}
	if outcome == pb.Outcome_failure {
		c.Log(pb.Event_run, "run %.8s %s: %s", run.Id, run.State, run.Cause)
	}
	c.Notify(outcome, run.Id+run.State.String(), &pb.Notification{Run: run})
}

// Pause stops or resumes the job's schedule. Live runs go on.
func (c *Change) Pause(paused bool) (pb.Receipt_Effect, error) {
	spec := c.spec()
	switch {
	case c.job.Record.Paused == paused && (!paused || spec.Periodic != nil || spec.After != nil):
		return pb.Receipt_unchanged, nil
	case !paused:
		c.record().Paused = false
		c.countFromNow(spec)
		c.transition(pb.Transition_resume, "resumed")
		return pb.Receipt_resumed, nil
	case spec.Periodic == nil && spec.After == nil:
		return refuse("job %s has no schedule to pause; `muster stop %[1]s` ends its tasks", c.Key.Name)
	}
	c.record().Paused = true
	c.withdrawEarly("the job was paused")
	c.transition(pb.Transition_pause, "paused")
	return pb.Receipt_paused, nil
}

func (c *Change) addRunsTo(t *txn) {
	c.lockChain(t)
	if c.Schedule != nil || c.requireSchedule {
		t.require(c.Key.schedule(), c.scheduleRevision)
	}
	if c.Schedule != nil {
		t.put(c.Key.schedule(), c.Schedule)
	}
	for _, run := range c.Runs {
		if t.require(c.Key.run(run.name), run.revision); run.Record == nil {
			t.delete(c.Key.run(run.name))
		} else {
			t.put(c.Key.run(run.name), run.Record)
		}
	}
	for _, notice := range c.Notices {
		t.put(c.Key.notice(notice.Body.Id), notice)
	}
}
