package dispatcher

import (
	"maps"
	"slices"
	"time"

	"muster/pb"
	"muster/store"
)

// simSession is one stream between an agent and a leader. A message is a
// function that runs when it arrives. The on... methods are the leader's end,
// and call what a real session calls.
type simSession struct {
	*sim
	server   *simLeader // the leader that was dialled, which may no longer lead
	agent    *simAgent
	up, down pipe

	hello  *pb.Hello
	state  *sessionState
	opened bool // the opening reports are committed, and the node is ready
	ended  bool // the leader has closed its end
	// openingIntents holds the intents of the node's allocs as the session opened, by alloc id.
	openingIntents map[string]*pb.Intent
}

// pipe is one direction of a stream. It keeps its order, as TCP does.
type pipe struct {
	lastArrival time.Time
	broken      bool // it drops every message from now on
}

// transmit delivers a message after all that went before it, and not before a partition is over.
func (s *simSession) transmit(p *pipe, blockedUntil time.Time, deliver func()) {
	delay := s.between(time.Millisecond, 10*time.Millisecond)
	if s.rareFault(150) {
		delay = s.between(0, 4*time.Second)
	}
	p.broken = p.broken || s.rareFault(400)
	if p.broken {
		return
	}
	p.lastArrival = latest(p.lastArrival, latest(s.now, blockedUntil).Add(delay))
	s.at(p.lastArrival, deliver)
}

func (s *simSession) toLeader(deliver func()) {
	s.transmit(&s.up, s.agent.sendBlockedUntil, func() {
		if s.server.leading() && !s.ended {
			deliver()
		}
	})
}

func (s *simSession) toAgent(deliver func()) {
	s.transmit(&s.down, s.agent.receiveBlockedUntil, func() {
		if s.agent.session == s {
			s.agent.lastHeard = s.now
			deliver()
		}
	})
}

// end closes the leader's end. The tracker calls it with its lock held, so the
// session is detached in a step of its own.
func (s *simSession) end(cause error) {
	if s.ended {
		return
	}
	s.tracef("the session of %s ends: %v", s.agent.name, cause)
	s.ended = true
	s.toAgent(s.agent.hangUp)
	s.server.afterIfLeading(0, func() {
		s.server.sessions = slices.DeleteFunc(s.server.sessions, func(other *simSession) bool { return other == s })
		if s.state != nil {
			s.server.tracker.detach(s.state)
		}
	})
}

func (s *simSession) onHello(hello *pb.Hello) {
	if s.store.Node(s.agent.name) == nil {
		s.end(errRemoved)
		return
	}
	s.hello = hello
	s.state = newSessionState(s.store.State, s.agent.name, hello, s.end)
	s.server.tracker.attach(s.state, s.now)
	s.server.sessions = append(s.server.sessions, s)
}

// onHeartbeat answers a heartbeat. lease is zero unless the agent asks for one.
func (s *simSession) onHeartbeat(lease time.Time) {
	s.server.tracker.recordMessage(s.state, 0, s.now)
	if !s.opened {
		lease = time.Time{}
	}
	s.toAgent(func() { s.agent.onHeartbeat(lease) })
}

func (s *simSession) onApplied(number uint64) {
	s.server.tracker.recordMessage(s.state, number, s.now)
}

func (s *simSession) onReport(statuses map[string]*pb.Status, opening bool) {
	s.server.tracker.recordMessage(s.state, 0, s.now)
	var reports []store.StatusReport
	for _, id := range slices.Sorted(maps.Keys(statuses)) {
		reports = append(reports, store.StatusReport{Node: s.agent.name, Alloc: id, Status: statuses[id]})
	}
	s.server.putStatuses(reports, func() {
		if !s.ended {
			s.toAgent(s.agent.onCommitted)
		}
		if opening { // A real session does this too even if it has ended meanwhile.
			s.finishOpening(statuses)
		}
	})
}

func (s *simSession) finishOpening(statuses map[string]*pb.Status) {
	live := store.Set[string]{}
	addLive(live, statuses)
	ended := s.store.EndedRemnants(s.agent.name, live)

	commitReady := func() { s.server.editNodes([]nodeEdit{markReady(s.agent.name, s.hello, s.now)}, s.onOpened) }
	if len(ended) == 0 {
		commitReady()
		return
	}
	s.server.putStatuses(ended, commitReady)
}

func (s *simSession) onOpened() {
	s.opened = true
	s.openingIntents = map[string]*pb.Intent{}
	for id, a := range s.store.AssignedTo(s.agent.name) {
		s.openingIntents[id] = a.Intent
	}
	s.sendUpdates()
}

func (s *simSession) onGoodbye() {
	s.server.tracker.recordMessage(s.state, 0, s.now)
	s.server.editNodes([]nodeEdit{markAway(s.agent.name, s.now)}, func() { s.end(errGoodbye) })
}

func (s *simSession) sendUpdates() {
	if s.ended {
		return
	}
	for _, update := range s.server.tracker.nextUpdates(s.state, s.store.State, s.now) {
		if s.rareFault(60) {
			continue // No stream should drop a message, but the protocol must survive one that does.
		}
		s.toAgent(func() { s.agent.onUpdate(update) })
	}
	s.sendPulls()
}
