package dispatcher

import (
	"errors"
	"log/slog"
	"slices"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"

	"muster/internal/base/loop"
	"muster/pb"
	"muster/reconciler"
	"muster/store"
)

const (
	// maxWriteTime bounds how long a write takes while its leader still leads.
	maxWriteTime = 2 * time.Second
	// maxPlannerSleep is as in reconciler.Run.
	maxPlannerSleep = 10 * time.Second
)

// simLeader is one leadership. It calls what Dispatcher.Run and reconciler.Run
// call, in the orders in which their goroutines might.
type simLeader struct {
	*sim
	node string

	// These stand in for the dispatcher.
	tracker   *nodeTracker
	awaited   store.Set[string]
	sessions  []*simSession
	statuses  writeQueue
	nodeEdits writeQueue

	// These stand in for the reconciler.
	planner      *reconciler.Planner
	plannerDelta *store.Delta // what the planner has yet to see
	planning     bool         // a plan is about to be made, or is being committed
	plannerTimer time.Time

	// These stand in for the feeds, which wake at a write or a note.
	seenRevision int64
	unseenNote   bool
}

// elect begins a leadership on a random node.
func (s *sim) elect() {
	node := pick(s, s.agents...).name
	predecessor := s.store.Leader.GetNode()
	s.tracef("%s leads", node)
	s.must(s.store.Elect(&pb.LeaderRecord{Node: node}))
	s.store.Take() // A new leader starts from the whole state, and needs no delta.

	l := &simLeader{
		sim:          s,
		node:         node,
		tracker:      newNodeTracker(node, s.now, slog.New(slog.DiscardHandler)),
		awaited:      nodesToAwait(s.store.State, predecessor),
		planner:      reconciler.NewPlanner(),
		plannerDelta: s.store.FullDelta(),
	}
	s.leader = l
	l.afterIfLeading(reconnectTimeout, func() {
		clear(l.awaited)
		loop.Notify(l.tracker.onlineChanged)
	})
	l.afterIfLeading(0, l.enforceDeadlines)
}

// depose leaves the cluster without a leader for a while. The writes and the
// messages that the old one has sent are still on their way.
func (s *sim) depose(gap time.Duration) {
	s.tracef("%s is deposed", s.leader.node)
	if s.oneIn(2) { // Otherwise it vanishes, and its sessions just fall silent.
		for _, session := range slices.Clone(s.leader.sessions) {
			session.end(store.ErrDeposed)
		}
	}
	s.leader = nil
	s.deposeMidPlan = false
	s.after(gap, s.elect)
}

func (l *simLeader) leading() bool { return l.leader == l }

// afterIfLeading schedules an event that is dropped if the leadership ends first.
func (l *simLeader) afterIfLeading(d time.Duration, run func()) {
	l.after(d, func() {
		if l.leading() {
			run()
		}
	})
}

func (l *simLeader) note(notes ...store.Note) {
	l.store.Note(notes...)
	l.unseenNote = true
}

// react does the work of each goroutine that the last step would have woken.
func (l *simLeader) react() {
	if tryReceive(l.tracker.onlineChanged) {
		l.note(l.tracker.takeOnlineNotes(l.awaited)...)
	}
	if l.seenRevision == l.store.Revision && !l.unseenNote {
		return
	}
	l.seenRevision = l.store.Revision
	l.unseenNote = false

	delta := l.store.TakeShared(l.plannerDelta)
	l.tracker.applyDelta(l.store.State, delta, l.now)
	for _, session := range l.sessions {
		if session.opened && tryReceive(session.state.setChanged) {
			session.sendUpdates()
		}
	}
	l.wakePlanner()
}

func tryReceive(c <-chan struct{}) bool {
	select {
	case <-c:
		return true
	default:
		return false
	}
}

// enforceDeadlines is Dispatcher.enforceDeadlines, and schedules its next call.
func (l *simLeader) enforceDeadlines() {
	due := l.tracker.checkDeadlines(l.store.State, l.now)
	if len(due.takeBack) > 0 {
		l.note(store.NoteUnacknowledged(due.takeBack...))
	}
	scheduleNext := func() { l.afterIfLeading(due.nextCheck.Sub(l.now), l.enforceDeadlines) }
	if len(due.edits) == 0 {
		scheduleNext()
		return
	}
	l.editNodes(due.edits, scheduleNext)
}

func (l *simLeader) wakePlanner() {
	if !l.planning {
		l.planning = true
		l.afterIfLeading(l.between(0, 5*time.Millisecond), l.plan)
	}
}

// plan makes one plan, checks it, and sends it to the store.
func (l *simLeader) plan() {
	l.observeFallbacks()
	plan := l.planner.Plan(l.store.State, l.plannerDelta, l.leaderClock(), l.rng)
	l.plannerDelta = store.NewDelta()
	l.checkDuplicateStops(plan)
	l.checkAvailability(plan)
	l.checkPulledFirst(plan)
	if len(plan.Changes) == 0 {
		l.finishPlan(plan, nil)
		return
	}

	delay := l.writeTime()
	places := slices.ContainsFunc(plan.Changes, func(c *store.Change) bool { return len(c.Place) > 0 })
	if l.deposeMidPlan && places {
		l.depose(l.between(100*time.Millisecond, time.Second))
		delay = l.between(0, 8*time.Second)
	}
	commit := func() error { return l.store.Commit(plan.Changes...) }
	l.write(delay, commit, func(err error) { l.finishPlan(plan, err) })
}

// finishPlan tells the planner how a plan fared, and arranges for the next.
func (l *simLeader) finishPlan(plan reconciler.Plan, err error) {
	l.planning = false
	l.planner.Done(plan, err, l.leaderClock())
	if err == nil && len(plan.Notes) > 0 {
		l.note(plan.Notes...)
	}

	deadline, hasDeadline := l.planner.Next()
	sleep := min(deadline.Sub(l.leaderClock()), maxPlannerSleep)
	due := hasDeadline && sleep <= 0
	changed := len(l.plannerDelta.Jobs)+len(l.plannerDelta.Nodes) > 0
	switch {
	case due || changed:
		l.wakePlanner()
	case hasDeadline:
		l.setPlannerTimer(sleep)
	}
}

// setPlannerTimer replaces the planner's one timer.
func (l *simLeader) setPlannerTimer(d time.Duration) {
	at := l.now.Add(d)
	if at.Equal(l.plannerTimer) {
		return
	}
	l.plannerTimer = at
	l.afterIfLeading(d, func() {
		if l.plannerTimer.Equal(at) {
			l.wakePlanner()
		}
	})
}

// writeTime returns how long the next write takes.
func (l *simLeader) writeTime() time.Duration {
	if l.rareFault(25) {
		return l.between(0, maxWriteTime)
	}
	return l.between(time.Millisecond, 20*time.Millisecond)
}

// write prepares a transaction now, and applies it after a delay, whoever leads
// by then. It calls done only if this leader still does.
func (l *simLeader) write(delay time.Duration, prepare func() error, done func(error)) {
	apply := l.store.Prepare(prepare)
	l.after(delay, func() {
		err := apply()
		switch {
		case errors.Is(err, store.ErrDeposed):
			l.tracef("a late write of %s is refused", l.node)
		case errors.Is(err, rpctypes.ErrRequestTooLarge) && l.store.MaxBytes < store.MaxTxnBytes:
			l.tracef("a write of %s is too large", l.node)
		case !errors.Is(err, store.ErrConflict):
			l.must(err)
		}
		if l.leading() {
			done(err)
		}
	})
}

// writeQueue stands in for a groupcommit.Batcher. It has one write in flight at
// a time, which is made again after a conflict.
type writeQueue []queuedWrite

type queuedWrite struct {
	prepare func() error
	done    func()
}

func (l *simLeader) enqueue(q *writeQueue, w queuedWrite) {
	*q = append(*q, w)
	if len(*q) == 1 {
		l.writeFirst(q)
	}
}

func (l *simLeader) writeFirst(q *writeQueue) {
	w := (*q)[0]
	l.write(l.writeTime(), w.prepare, func(err error) {
		if err != nil {
			l.writeFirst(q)
			return
		}
		*q = (*q)[1:]
		if len(*q) > 0 {
			l.writeFirst(q)
		}
		w.done()
	})
}

func (l *simLeader) editNodes(edits []nodeEdit, done func()) {
	txn, _ := splitNodeEdits(edits) // There are few nodes, so they all fit.
	l.enqueue(&l.nodeEdits, queuedWrite{
		prepare: func() error { return l.store.EditNodes(l.now, txn) },
		done:    done,
	})
}

func (l *simLeader) putStatuses(reports []store.StatusReport, done func()) {
	l.enqueue(&l.statuses, queuedWrite{
		prepare: func() error { return l.store.PutStatuses(reports) },
		done:    done,
	})
}
