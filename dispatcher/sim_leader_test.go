package dispatcher

import (
	"errors"
	"log/slog"
	"maps"
	"slices"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"

	"muster/internal/base/loop"
	"muster/pb"
	"muster/reconciler"
	"muster/store"
)

const (
	// slowestWrite bounds how long a write of a leader in office takes.
	slowestWrite = 2 * time.Second
	// plannersLongestSleep is as in reconciler.Run.
	plannersLongestSleep = 10 * time.Second
)

// simLeader is one term. It calls what Dispatcher.Run, a session and
// reconciler.Run call, in the orders in which their goroutines might.
type simLeader struct {
	*sim
	node     string
	roster   *roster
	expected store.Set[string]
	conns    []*simConn

	planner  *reconciler.Planner
	pending  *store.Delta // what the planner has yet to see
	planning bool
	alarm    time.Time
	seen     int64 // the revision at the last look at the feed
	noted    bool  // there has been a note since

	statuses, nodeEdits writeQueue
}

func (s *sim) elect() {
	node, predecessor := pick(s, s.agents...).name, s.Leader.GetNode()
	s.say("%s leads", node)
	s.must(s.Elect(&pb.LeaderRecord{Node: node}))
	s.Take()
	l := &simLeader{
		sim: s, node: node, roster: newRoster(node, s.now, slog.New(slog.DiscardHandler)), expected: expectedBack(s.State, predecessor),
		planner: reconciler.NewPlanner(), pending: s.Everything(),
	}
	s.leader = l
	l.later(gatherPatience, func() {
		clear(l.expected)
		loop.Poke(l.roster.moved)
	})
	l.later(0, l.review)
}

// depose leaves the cluster without a leader for a while. The writes and the
// messages that the old one has sent are still on their way.
func (s *sim) depose(gap time.Duration) {
	s.say("%s is deposed", s.leader.node)
	if s.oneIn(2) { // else it has vanished without a word
		for _, c := range slices.Clone(s.leader.conns) {
			c.endByLeader(store.ErrDeposed)
		}
	}
	s.leader, s.ambush = nil, false
	s.after(gap, s.elect)
}

func (l *simLeader) later(d time.Duration, do func()) {
	l.after(d, func() {
		if l.leader == l {
			do()
		}
	})
}

func (l *simLeader) note(notes ...store.Note) {
	l.Note(notes...)
	l.noted = true
}

// react does what has been woken.
func (l *simLeader) react() {
	if taken(l.roster.moved) {
		l.note(l.roster.takeFlipped(l.expected)...)
	}
	if l.seen == l.Revision && !l.noted {
		return
	}
	l.seen, l.noted = l.Revision, false
	l.roster.changed(l.State, l.Share(l.pending), l.now)
	for _, c := range l.conns {
		if c.admitted && taken(c.link.stale) {
			c.sync()
		}
	}
	l.wakePlanner()
}

func taken(c <-chan struct{}) bool {
	select {
	case <-c:
		return true
	default:
		return false
	}
}

func (l *simLeader) review() {
	due := l.roster.review(l.State, l.now)
	if len(due.unheard) > 0 {
		l.note(store.NoteUnheard(due.unheard...))
	}
	again := func() { l.later(due.next.Sub(l.now), l.review) }
	if len(due.edits) == 0 {
		again()
		return
	}
	l.editNodes(again, due.edits...)
}

func (l *simLeader) wakePlanner() {
	if !l.planning {
		l.planning = true
		l.later(l.between(0, 5*time.Millisecond), l.plan)
	}
}

func (l *simLeader) plan() {
	l.noteProtection()
	plan := l.planner.Plan(l.State, l.pending, l.wall(), l.rng)
	l.pending = store.NewDelta()
	l.checkContests(plan)
	l.checkPace(plan)
	done := func(err error) {
		l.planning = false
		l.planner.Done(plan, err, l.wall())
		if err == nil {
			l.Note(plan.Notes...)
		}
		at, ok := l.planner.Next()
		sleep := min(at.Sub(l.wall()), plannersLongestSleep)
		if ok && sleep <= 0 || len(l.pending.Jobs)+len(l.pending.Nodes) > 0 {
			l.wakePlanner()
		} else if ok {
			l.setTimer(sleep)
		}
	}
	if len(plan.Changes) == 0 {
		done(nil)
		return
	}
	delay := l.writeTime()
	if l.ambush && slices.ContainsFunc(plan.Changes, func(c *store.Change) bool { return len(c.Place) > 0 }) {
		l.depose(l.between(100*time.Millisecond, time.Second))
		delay = l.between(0, 8*time.Second)
	}
	l.write(delay, func() error { return l.Commit(plan.Changes...) }, done)
}

// setTimer replaces the planner's one timer.
func (l *simLeader) setTimer(d time.Duration) {
	if at := l.now.Add(d); !at.Equal(l.alarm) {
		l.alarm = at
		l.later(d, func() {
			if l.alarm.Equal(at) {
				l.wakePlanner()
			}
		})
	}
}

func (l *simLeader) writeTime() time.Duration {
	if !l.calm && l.oneIn(25) {
		return l.between(0, slowestWrite)
	}
	return l.between(time.Millisecond, 20*time.Millisecond)
}

// write is prepared now and reaches the store later, whoever leads by then.
func (l *simLeader) write(delay time.Duration, prepare func() error, done func(error)) {
	land := l.Delay(prepare)
	l.after(delay, func() {
		err := land()
		switch {
		case errors.Is(err, store.ErrDeposed):
			l.say("a late write of %s is refused", l.node)
		case errors.Is(err, rpctypes.ErrRequestTooLarge) && l.MaxBytes < store.MaxTxnBytes:
			l.say("a write of %s is too large", l.node)
		case !errors.Is(err, store.ErrConflict):
			l.must(err)
		}
		if l.leader == l {
			done(err)
		}
	})
}

// writeQueue is a batch.Batcher: one write at a time, made again after a conflict.
type writeQueue []queuedWrite

type queuedWrite struct {
	prepare func() error
	done    func()
}

func (l *simLeader) enqueue(q *writeQueue, w queuedWrite) {
	if *q = append(*q, w); len(*q) == 1 {
		l.flush(q)
	}
}

func (l *simLeader) flush(q *writeQueue) {
	w := (*q)[0]
	l.write(l.writeTime(), w.prepare, func(err error) {
		if err == nil {
			*q = (*q)[1:]
		}
		if len(*q) > 0 {
			l.flush(q)
		}
		if err == nil {
			w.done()
		}
	})
}

func (l *simLeader) editNodes(done func(), all ...nodeEdit) {
	edits, _ := oneTransaction(all) // which is all, as there are few nodes
	l.enqueue(&l.nodeEdits, queuedWrite{func() error { return l.EditNodes(l.now, edits) }, done})
}

// simConn is one stream. Each direction keeps its order, as TCP does.
type simConn struct {
	*simLeader
	agent    *simAgent
	up, down wire

	hello           *pb.Hello
	link            *link
	admitted, ended bool
	// undecided holds the intents of the allocs that were unknown as the node was admitted.
	undecided map[string]*pb.Intent
}

type wire struct {
	busyUntil time.Time
	broken    bool
}

// carry delivers after all that went before, and not before a partition is over.
func (c *simConn) carry(w *wire, cutUntil time.Time, deliver func()) {
	delay := c.between(time.Millisecond, 10*time.Millisecond)
	if !c.calm && c.oneIn(150) {
		delay = c.between(0, 4*time.Second)
	}
	if w.broken = w.broken || !c.calm && c.oneIn(400); !w.broken {
		w.busyUntil = latest(w.busyUntil, latest(c.now, cutUntil).Add(delay))
		c.at(w.busyUntil, deliver)
	}
}

func (c *simConn) toLeader(deliver func()) {
	c.carry(&c.up, c.agent.muteUntil, func() {
		if c.leader == c.simLeader && !c.ended {
			deliver()
		}
	})
}

func (c *simConn) toAgent(deliver func()) {
	c.carry(&c.down, c.agent.deafUntil, func() {
		if c.agent.conn == c {
			c.agent.heard = c.now
			deliver()
		}
	})
}

// endByLeader may be called inside the roster, and so detaches in a step of its own.
func (c *simConn) endByLeader(cause error) {
	if c.ended {
		return
	}
	c.say("the session of %s ends: %v", c.agent.name, cause)
	c.ended = true
	c.toAgent(c.agent.hangUp)
	c.later(0, func() {
		if c.conns = slices.DeleteFunc(c.conns, func(other *simConn) bool { return other == c }); c.link != nil {
			c.roster.detach(c.link)
		}
	})
}

func (c *simConn) onHello(hello *pb.Hello) {
	if c.Node(c.agent.name) == nil {
		c.endByLeader(errRemoved)
		return
	}
	c.hello, c.link = hello, newLink(c.State, c.agent.name, hello, c.endByLeader)
	c.roster.attach(c.link, c.now)
	c.conns = append(c.conns, c)
}

func (c *simConn) onHeartbeat(lease time.Time) {
	c.roster.hear(c.link, 0, c.now)
	if !c.admitted {
		lease = time.Time{}
	}
	c.toAgent(func() { c.agent.renew(lease) })
}

func (c *simConn) onReport(statuses map[string]*pb.Status, opening bool) {
	c.roster.hear(c.link, 0, c.now)
	var reports []store.Report
	for _, id := range slices.Sorted(maps.Keys(statuses)) {
		reports = append(reports, store.Report{Node: c.agent.name, Alloc: id, Status: statuses[id]})
	}
	c.enqueue(&c.statuses, queuedWrite{func() error { return c.PutStatuses(reports) }, func() {
		if !c.ended {
			c.toAgent(c.agent.onCommitted)
		}
		if opening { // which a session does even if it has ended meanwhile
			c.finishOpening(statuses)
		}
	}})
}

func (c *simConn) finishOpening(statuses map[string]*pb.Status) {
	live := store.Set[string]{}
	addLive(live, statuses)
	ended := c.Vanished(c.agent.name, live)
	admit := func() { c.editNodes(c.onAdmitted, admit(c.agent.name, c.hello, c.now)) }
	if len(ended) == 0 {
		admit()
		return
	}
	c.enqueue(&c.statuses, queuedWrite{func() error { return c.PutStatuses(ended) }, admit})
}

func (c *simConn) onAdmitted() {
	c.admitted, c.undecided = true, map[string]*pb.Intent{}
	for id, a := range c.LiveOn(c.agent.name) {
		c.undecided[id] = a.Intent
	}
	c.sync()
}

func (c *simConn) onGoodbye() {
	c.roster.hear(c.link, 0, c.now)
	c.editNodes(func() { c.endByLeader(errGoodbye) }, grantLeave(c.agent.name, c.now))
}

func (c *simConn) sync() {
	if c.ended {
		return
	}
	for _, update := range c.roster.sync(c.link, c.State, c.now) {
		if c.calm || !c.oneIn(60) { // else it is dropped, which no stream should do
			c.toAgent(func() { c.agent.onUpdate(update) })
		}
	}
}
