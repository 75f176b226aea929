package nodeagent

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/timestamppb"

	"muster/internal/base/loop"
	"muster/internal/base/recordfile"
	"muster/internal/base/textfmt"
	"muster/nodeagent/internal/keeper"
	"muster/nodeagent/internal/tasklog"
	"muster/pb"
)

// However fast an alloc's tasks crash or its checks flap, it reports that at
// most once in reportInterval, after a burst. Its end, its verdict and a
// service that leaves do not wait.
const (
	reportInterval = 2 * time.Second
	reportBurst    = 10
)

// findPatience is how long the agent's first reports wait for a driver that does not answer.
const findPatience = 2 * time.Second

// outputTail is how many bytes of its output batch work leaves in the cluster's history.
const outputTail = 2048

// order is what the leader last said of an alloc.
type order struct {
	*pb.Assignment
	spec  *pb.JobSpec
	group *pb.Group
	stop  bool
	spent bool
}

// runner takes one alloc from its assignment to its end. Its loop owns all its
// state. Whatever must wait does so in a helper, and sends back what to do next.
type runner struct {
	agent     *agent
	order     atomic.Pointer[order]
	reordered chan struct{}
	ended     chan struct{}
	cutOff    atomic.Bool // its tether has run out
	adopted   func()      // tells the agent that the status is fresh

	ctx     context.Context
	helpers sync.WaitGroup
	events  chan func()

	current    *order
	tasks      []*task
	health     health
	resolved   map[*pb.Service]*pb.Service
	began      time.Time
	heldUp     string // what the tasks wait for before they may start, if anything
	claiming   bool   // it has asked the leader for leave to start
	mayStart   bool
	firstStart *timestamppb.Timestamp
	firstStop  time.Time
	failure    string // why the alloc fails, once a task has
	releasing  bool
	released   bool // nothing of the alloc is left but files
	wake       time.Time
	saved      *pb.AllocProgress
	reported   *pb.Status
	paced      time.Time // when the reports so far will have been paid for

	inputRestart   inputRestart
	undecidedSince time.Time
}

// newRunner returns a runner that goes on from progress, which may be nil. With
// recovered, the drivers may have tasks of it even so.
func newRunner(a *agent, o *order, progress *pb.AllocProgress, recovered bool) *runner {
	r := &runner{
		agent: a, current: o, began: time.Now(), saved: progress, reported: sinceBoot(progress.GetStatus()),
		reordered: make(chan struct{}, 1), ended: make(chan struct{}), events: make(chan func()),
	}
	r.order.Store(o)
	r.firstStart, r.adopted = progress.GetStatus().GetStarted(), func() {}
	if recovered {
		a.adopting.Add(1)
		r.adopted = sync.OnceFunc(a.adopting.Done)
	}
	for _, spec := range o.group.Tasks {
		t := newTask(spec.Name, progress, recovered)
		if len(spec.Templates) > 0 {
			t.templates = &templates{interest: a.watch.Interest()}
		}
		r.tasks = append(r.tasks, t)
		if t.failed() {
			r.failure = r.describe(t)
		}
	}
	r.health.resume(o, progress.GetStatus())
	if last := progress.GetStatus().GetInputRestart(); last != nil {
		r.inputRestart = inputRestart{number: last.Number, recovering: last.Recovering}
	}
	return r
}

// sinceBoot returns what a saved status is still good for. Tasks from before the
// machine booted do not run, and must not be reported so while their driver is slow to say it.
func sinceBoot(saved *pb.Status) *pb.Status {
	booted := time.Now().Add(-keeper.Uptime())
	gone := func(t *pb.TaskStatus) bool {
		return t.State == pb.TaskStatus_running && pb.AsTime(t.Since).Before(booted)
	}
	if !slices.ContainsFunc(saved.GetTasks(), gone) {
		return saved
	}
	s := proto.CloneOf(saved)
	s.State, s.Checks, s.Services = pb.Status_pending, nil, nil
	for _, t := range s.Tasks {
		if gone(t) {
			t.State, t.Pid = pb.TaskStatus_pending, 0
		}
	}
	return s
}

func (r *runner) give(o *order) {
	r.order.Store(o)
	loop.Poke(r.reordered)
}

// run starts no task before the agent has settled and the runners in before have ended.
func (r *runner) run(ctx context.Context, before []*runner) {
	ctx, cancel := context.WithCancel(ctx)
	defer r.closeTemplates()
	defer r.helpers.Wait()
	defer cancel()
	defer r.adopted()
	r.ctx = ctx
	r.holdFor(before)

	timer := time.NewTimer(0)
	defer timer.Stop()
	for {
		now := time.Now()
		r.wake = time.Time{}
		if next := r.order.Load(); next != r.current {
			r.health.reorder(r.current, next)
			r.current = next
		}
		r.mayStart = r.hasLeave(now)
		r.limitRunTime(now)
		r.takeTurn()
		for again := true; again; {
			again = false
			for _, t := range r.tasks {
				again = r.advance(t, now) || again
			}
		}
		r.release()
		r.judge(now)
		if status := r.publish(now); status.Ended() {
			close(r.ended)
			r.adopted()
			r.agent.closeDirs(r.current)
			// The keeper's records are small, and go with the alloc's files. A container goes once its end is on disk here.
			if r.any(func(t *task) bool { return r.spec(t).GetDocker() != nil }) && proto.Equal(status, r.saved.GetStatus()) {
				r.agent.forgetTasks(r.current.Alloc, status)
			}
			return
		}
		if !r.finding() || r.due(r.began.Add(findPatience), now) {
			r.adopted()
		}

		if timer.Stop(); !r.wake.IsZero() {
			timer.Reset(time.Until(r.wake))
		}
		select {
		case event := <-r.events:
			event()
		case <-r.reordered:
		case <-timer.C:
		case <-ctx.Done():
			return
		}
	}
}

func (r *runner) holdFor(before []*runner) {
	select {
	case <-r.agent.settled:
	default:
		r.heldUp = "waiting to hear from the leader after a restart of the node"
	}
	if len(before) > 0 {
		r.heldUp = fmt.Sprintf("waiting for alloc %s to stop and free its room", before[0].order.Load().Alloc)
	}
	if r.heldUp == "" {
		return
	}
	r.helpers.Go(func() {
		gates := []<-chan struct{}{r.agent.settled}
		for _, other := range before {
			gates = append(gates, other.ended)
		}
		for _, gate := range gates {
			select {
			case <-gate:
			case <-r.ctx.Done():
				return
			}
		}
		r.post(r.ctx, func() { r.heldUp = "" })
	})
}

// post has the loop call event, unless ctx has ended by then.
func (r *runner) post(ctx context.Context, event func()) {
	select {
	case r.events <- func() {
		if ctx.Err() == nil {
			event()
		}
	}:
	case <-ctx.Done():
	}
}

// due reports whether a time has come, and has the loop woken for it if not.
func (r *runner) due(at, now time.Time) bool {
	if at.After(now) && (r.wake.IsZero() || at.Before(r.wake)) {
		r.wake = at
	}
	return !at.After(now)
}

func (r *runner) ending() bool { return r.current.stop || r.failure != "" || r.cutOff.Load() }

func (r *runner) any(is func(*task) bool) bool { return slices.ContainsFunc(r.tasks, is) }

func (r *runner) finding() bool { return r.any(func(t *task) bool { return t.phase == finding }) }

// describe says how a task last ended.
func (r *runner) describe(t *task) string { return r.about(t, t.status.Cause) }

// about says which task the text is about, if there are several.
func (r *runner) about(t *task, text string) string {
	if len(r.tasks) > 1 {
		return fmt.Sprintf("task %s: %s", t.status.Name, text)
	}
	return text
}

// status sums up the tasks and the checks.
func (r *runner) status(now time.Time) *pb.Status {
	s := &pb.Status{State: pb.Status_pending, Version: r.current.Version, Claimed: r.claiming || r.current.Claimed}
	s.InputRestart = r.inputRestartStatus()
	if r.current.spec.Batch() {
		s.Started = r.firstStart
	}
	var trouble string
	for _, t := range r.tasks {
		s.Tasks = append(s.Tasks, proto.CloneOf(t.status))
		switch t.status.State {
		case pb.TaskStatus_running:
			if s.State = pb.Status_running; t.stale != "" {
				trouble = cmp.Or(trouble, r.about(t, t.stale))
			}
		case pb.TaskStatus_restarting:
			trouble = fmt.Sprintf("%s; restarting in %s", r.describe(t), textfmt.Duration(t.pause()))
		}
		if t.waiting != "" && r.due(t.asked.Add(time.Second), now) {
			trouble = r.about(t, t.waiting)
		}
	}
	if r.released {
		r.conclude(s)
		return s
	}
	if r.heldUp != "" && s.State == pb.Status_pending && r.due(r.began.Add(time.Second), now) {
		trouble = r.heldUp
	}
	s.Health, s.Checks, s.Services = r.health.verdict, slices.Clone(r.health.checks), r.offers()
	s.Cause = cmp.Or(r.failure, r.health.cause, trouble, r.health.failingCheck())
	return s
}

// conclude says how an alloc has ended, once all its tasks have.
func (r *runner) conclude(s *pb.Status) {
	is := func(state pb.TaskStatus_State) bool {
		return r.any(func(t *task) bool { return t.status.State == state })
	}
	s.State, s.Cause = pb.Status_stopped, r.failure
	switch {
	case r.succeeded():
		s.State, s.Cause = pb.Status_complete, ""
	case is(pb.TaskStatus_lost):
		s.State = pb.Status_lost
	case r.failure != "":
		s.State = pb.Status_failed
	case r.cutOff.Load():
		s.Cause = fmt.Sprintf("its node did not hear from the leader within the stop_on_client_after of %s", textfmt.Duration(r.current.tether()))
	}
	if r.current.spec.Batch() {
		s.Output = tasklog.Tail(r.agent.logDir(r.current.Alloc), outputTail)
		for _, t := range r.tasks {
			s.Output = r.concealer(t)(s.Output)
		}
	}
}

// publish puts the alloc's progress on disk and then reports it.
func (r *runner) publish(now time.Time) *pb.Status {
	status := r.status(now)
	// That nothing has happened yet, or that a stop is under way, is no news. Nor is what a driver has yet to confirm.
	untouched := r.reported == nil && status.State == pb.Status_pending && status.Cause == "" && !status.Claimed
	if !status.Ended() && (untouched || r.current.stop || r.releasing || r.finding()) {
		return status
	}
	progress := &pb.AllocProgress{Status: status, Tasks: map[string]*pb.TaskProgress{}}
	for _, t := range r.tasks {
		progress.Tasks[t.status.Name] = proto.CloneOf(t.progress)
	}
	// Of a first attempt with no verdict, the driver's record says all that there is to say.
	worthSaving := r.saved != nil || status.Ended() || status.Health != pb.Status_undecided || r.any(func(t *task) bool { return t.progress.Attempt > 1 })
	if worthSaving && !proto.Equal(progress, r.saved) {
		if err := r.agent.records.Write(recordfile.Put(progressPrefix+r.current.Alloc, progress)); err != nil {
			r.agent.Log.Error("cannot record an alloc", "alloc", r.current.Alloc, "error", err)
		} else {
			r.saved = progress
		}
	}

	urgent := status.Ended() || status.Claimed != r.reported.GetClaimed() || status.Health != r.reported.GetHealth() || status.Version != r.reported.GetVersion() ||
		len(status.Services) < len(r.reported.GetServices())
	if !proto.Equal(status, r.reported) && (urgent || r.due(r.paced.Add(-reportBurst*reportInterval), now)) {
		if r.paced.Before(now) {
			r.paced = now
		}
		r.paced, r.reported = r.paced.Add(reportInterval), status
		r.agent.report(r.current.Alloc, status)
	}
	return status
}
