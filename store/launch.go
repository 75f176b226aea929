package store

import (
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
	// maxLiveRunsPerJob bounds the live runs of one job past which its due times are skipped.
	maxLiveRunsPerJob = 1000
	// maxEarlyRuns is how many of a job's newest runs are looked at for those that were launched ahead of their time.
	maxEarlyRuns = 10
)

// RunChange writes a run's record, or deletes it if Record is nil.
type RunChange struct {
	Record   *pb.Run
	name     string
	revision int64 // of the record that it replaces, or zero
}

func (r RunChange) isNew() bool { return r.revision == 0 }

// sameDueTimes reports whether two specs launch at the same times, and after the same jobs.
func sameDueTimes(a, b *pb.JobSpec) bool {
	when := func(spec *pb.JobSpec) *pb.JobSpec {
		p := proto.CloneOf(spec.Periodic)
		if p != nil {
			p.Overlap = 0
			p.LateLimit = nil
			p.CatchUp = 0
			p.Jitter = nil
		}
		return &pb.JobSpec{Periodic: p, After: spec.After}
	}
	return proto.Equal(when(a), when(b))
}

// Launch makes a run from its due time, trigger and inputs. Every launch comes
// through here, so they share one check for overlap. A run that has a state
// already is only recorded.
func (c *Change) Launch(run *pb.Run) {
	if c.job != nil && run.Trigger == pb.Run_schedule && c.job.runsByName[runName(run)] != nil {
		return // the clock has been set back
	}
	record, schedule := c.record(), c.editSchedule()
	run.Number = schedule.Runs + 1
	run.Version = record.Version
	run.By = c.by
	run.Id = digest(record.Id, runName(run))
	if run.State == pb.Run_no_state {
		c.applyOverlapPolicy(run)
	}

	schedule.Runs = run.Number
	c.receiptRun = run.Id
	c.putRun(run, 0)
}

// applyOverlapPolicy makes a new run pending or skipped, and cancels the live ones if it replaces them.
func (c *Change) applyOverlapPolicy(run *pb.Run) {
	live, newestLive := c.liveRuns()
	overlap := c.spec().Periodic.GetOverlap()
	byPerson := run.Trigger == pb.Run_manual || run.Trigger == pb.Run_submit

	var skipCause string
	switch {
	case overlap == pb.Periodic_skip && live > 0:
		skipCause = fmt.Sprintf("run %.8s was still live", newestLive.Id)
	case overlap == pb.Periodic_skip && c.state.OrphanedRun(c.Key):
		skipCause = "a run from before the restore was still live"
	case live >= maxLiveRunsPerJob && !byPerson:
		skipCause = fmt.Sprintf("the job already had %d live runs, which is the limit", maxLiveRunsPerJob)
	}
	if skipCause != "" {
		run.State = pb.Run_skipped
		run.Cause = skipCause
		return
	}

	if overlap == pb.Periodic_replace && live > 0 {
		c.cancelLiveRuns("a newer run replaced it")
	}
	run.State = pb.Run_pending
	if run.Trigger != pb.Run_manual {
		c.Schedule.Skipping = false
	}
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
	n += len(c.job.liveRuns) - len(ending)
	if newest != nil {
		return n, newest
	}
	for _, r := range slices.Backward(c.job.liveRuns) {
		if !ending.Has(r.Id) {
			return n, r.Run
		}
	}
	return n, nil
}

// launchedRuns is liveRuns for only those that the change itself has launched.
func (c *Change) launchedRuns() (n int, newest *pb.Run) {
	for _, r := range c.Runs {
		if r.isNew() && r.Record.Live() {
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

// digest returns an id that is the same whenever the parts are.
func digest(parts ...string) string {
	return fmt.Sprintf("%.8x", sha256.Sum256([]byte(strings.Join(parts, "\x00"))))
}

func (c *Change) cancelLiveRuns(cause string) {
	s := c.editSchedule()
	s.CancelThrough = s.Runs
	s.CancelCause = cause
}

// withdrawEarlyRuns calls off the runs that have been launched for a time that is still to come.
func (c *Change) withdrawEarlyRuns(cause string) {
	c.guardSchedule = true // or a run that is being launched would slip past
	for _, r := range lastN(c.job.liveRuns, maxEarlyRuns) {
		if pb.AsTime(r.NotBefore).After(c.now) {
			record := proto.CloneOf(r.Run)
			record.Cause = cause
			record.Withdrawn = true
			c.putRun(record, r.Revision)
		}
	}
}

// Trigger is Launch for a person, who is refused where the cluster would skip.
func (c *Change) Trigger(run *pb.Run) (pb.Receipt_Effect, error) {
	if earlier := c.runOfRequest(run.Request); earlier != nil {
		c.receiptRun = earlier.Id
		return pb.Receipt_launched, nil
	}

	launched, _ := c.launchedRuns()
	switch {
	case !c.spec().Batch():
		return refuse("job %s is a %s job, and has no runs; `muster restart %[1]s` replaces its allocs", c.Key.Name, c.spec().Type)
	case c.record() == nil || c.record().Stopped:
		return refuse("job %s is stopped; start it with `muster start %[1]s`", c.Key.Name)
	case c.state.liveRuns+launched >= MaxBacklog:
		return refuse("the cluster has %d runs that are live or waiting, which is the limit; "+
			"try again when some have ended, or cancel some", MaxBacklog)
	}
	run.Due = pb.Time(c.now)
	c.Launch(run)
	message := fmt.Sprintf("run %.8s triggered", c.receiptRun)
	c.audit(Act{Class: AuditTriggers, Kind: pb.Event_run, Message: message, Detail: describeInputs(run)})
	return pb.Receipt_launched, nil
}

// describeInputs gives a run's meta, and the size of its payload.
func describeInputs(run *pb.Run) string {
	var words []string
	for _, key := range sortedKeys(run.Meta) {
		words = append(words, pb.ShellWord(key+"="+run.Meta[key]))
	}
	if len(run.Payload) > 0 {
		words = append(words, fmt.Sprintf("(a payload of %d bytes)", len(run.Payload)))
	}
	return strings.Join(words, " ")
}

// Cancel has a live run end.
func (c *Change) Cancel(r *Run) (pb.Receipt_Effect, error) {
	c.receiptRun = r.Id
	beingCancelled := r.Live() && r.CancelCause() != ""
	if beingCancelled || r.State == pb.Run_cancelled {
		return pb.Receipt_cancelled, nil
	}
	if !r.Live() {
		return refuse("run %.8s has already ended, as %s", r.Id, r.State)
	}
	record := proto.CloneOf(r.Run)
	record.Cause = "cancelled by " + c.by
	c.putRun(record, r.Revision)
	c.logAct(pb.Event_run, "run %.8s cancelled", r.Id)
	return pb.Receipt_cancelled, nil
}

// EndRun writes a run's last record.
func (c *Change) EndRun(r *Run, record *pb.Run) { c.putRun(record, r.Revision) }

// DropRun deletes an ended run's record.
func (c *Change) DropRun(r *Run) {
	isLaterSuccess := func(other *Run) bool { return other.Number > r.Number && other.State == pb.Run_succeeded }
	if r.State == pb.Run_succeeded && !slices.ContainsFunc(c.job.endedRuns, isLaterSuccess) {
		c.editSchedule().LastSuccess = r.Ended
	}
	c.Runs = append(c.Runs, RunChange{name: runName(r.Run), revision: r.Revision})
}

// AmendRun rewrites the record of a run that has ended, with no event and no webhook.
func (c *Change) AmendRun(r *Run, record *pb.Run) {
	c.Runs = append(c.Runs, RunChange{Record: record, name: runName(record), revision: r.Revision})
}

// putRun writes a run's record over the one of that revision. If the run has ended, it also tells of that.
func (c *Change) putRun(run *pb.Run, revision int64) {
	c.Runs = append(c.Runs, RunChange{Record: run, name: runName(run), revision: revision})
	if run.Live() {
		return
	}
	run.Payload = nil

	outcome := run.Outcome()
	if run.State == pb.Run_skipped && run.Trigger != pb.Run_manual {
		// Of several launches in a row that are skipped, only the first counts as a failure.
		schedule := c.editSchedule()
		if !schedule.Skipping {
			outcome = pb.Outcome_failure
		}
		schedule.Skipping = true
	}
	if outcome == pb.Outcome_failure {
		c.Log(pb.Event_run, "run %.8s %s: %s", run.Id, run.State, run.Cause)
	}
	c.Notify(outcome, run.Id+run.State.String(), &pb.Notification{Run: run})
}

// Pause stops or resumes the job's schedule. Live runs go on.
func (c *Change) Pause(paused bool) (pb.Receipt_Effect, error) {
	spec := c.spec()
	launchesItself := spec.Periodic != nil || spec.After != nil
	if paused && !launchesItself {
		return refuse("job %s has no schedule to pause; `muster stop %[1]s` ends its tasks", c.Key.Name)
	}
	if paused == c.job.Record.Paused {
		return pb.Receipt_unchanged, nil
	}

	c.editRecord().Paused = paused
	if !paused {
		c.scheduleFromNow(spec)
		c.addTransition(pb.Transition_resume, "resumed")
		return pb.Receipt_resumed, nil
	}
	c.withdrawEarlyRuns("the job was paused")
	c.addTransition(pb.Transition_pause, "paused")
	return pb.Receipt_paused, nil
}

func (c *Change) addRunsTo(t *txn) {
	if c.Schedule != nil || c.guardSchedule {
		t.require(c.Key.key(scheduleKind), c.scheduleRevision)
	}
	if c.Schedule != nil {
		t.put(c.Key.key(scheduleKind), c.Schedule)
	}
	for _, run := range c.Runs {
		if run.isNew() {
			t.creates(runKind, c.by)
		}
		key := c.Key.item(runKind, run.name)
		t.require(key, run.revision)
		t.putOrDelete(key, run.Record)
	}
}
