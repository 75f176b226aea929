package dispatcher

import (
	"cmp"
	"fmt"
	"time"

	"muster/internal/base/textfmt"
	"muster/pb"
	"muster/store"
)

const (
	// awayGrace is how long a node that shut down cleanly has to come back.
	awayGrace = 30 * time.Second
	// idleDownAfter is how long a silent node with no allocs counts as disconnected, and not down.
	idleDownAfter = 2 * time.Minute
	// suspicionLimit is how long the leader doubts itself before it believes
	// that most nodes really are down.
	suspicionLimit = 60 * time.Second
	// stallLimit is how late the leader's own timer may be before the silence
	// of the nodes is put down to the leader's having been paused.
	stallLimit = time.Second
	// longestSleep lets a node with a short timeout join without waking the loop.
	longestSleep = time.Second
)

// silence decides which nodes have been silent for too long.
type silence struct {
	self string
	// pardon is when every node was last given a fresh timeout.
	pardon time.Time
	// suspected is when the leader began to doubt itself, or zero.
	suspected time.Time
	// expected is when the next judgement is due.
	expected time.Time
}

// listener is one ready node, as silence sees it.
type listener struct {
	node    string
	timeout time.Duration
	heard   time.Time
	away    time.Time
}

func (s *silence) deadline(l listener) time.Time {
	return latest(latest(l.heard, s.pardon).Add(l.timeout), l.away)
}

// judge returns the nodes that have timed out, and whether it holds back because the
// fault is more likely the leader's own.
func (s *silence) judge(nodes []listener, now time.Time) (down []listener, holding bool) {
	if !s.expected.IsZero() && now.Sub(s.expected) > stallLimit {
		s.pardon = now
	}
	others, quiet := 0, 0
	for _, l := range nodes {
		if l.node != s.self && !l.away.After(now) {
			others++
			// Nodes that lose the leader together do not reach their deadlines together.
			if now.Sub(latest(l.heard, s.pardon)) > l.timeout/2 {
				quiet++
			}
		}
	}
	switch mass := quiet >= 2 && 2*quiet > others; {
	case mass && s.suspected.IsZero():
		s.suspected = now
	case !mass && !s.suspected.IsZero():
		s.suspected, s.pardon = time.Time{}, now
	}
	holding = !s.suspected.IsZero() && now.Sub(s.suspected) < suspicionLimit

	s.expected = now.Add(longestSleep)
	for _, l := range nodes {
		if deadline := s.deadline(l); deadline.After(now) {
			s.expected = earliest(s.expected, deadline)
		} else if !holding {
			down = append(down, l)
		}
	}
	return down, holding
}

// overdue is what a review finds.
type overdue struct {
	edits   []nodeEdit
	unheard []string  // allocs to take back
	next    time.Time // nothing more can fall due before this
}

// review marks silent nodes as disconnected, and later as down, and takes back
// what live ones have not acknowledged.
func (r *roster) review(state *store.State, now time.Time) overdue {
	r.mu.Lock()
	defer r.mu.Unlock()
	due := overdue{next: now.Add(longestSleep)}
	r.forgetRemoved(state)
	var nodes []listener
	for _, n := range state.Nodes() {
		switch record := n.Record; {
		case n.Ready():
			away := pb.AsTime(record.AwayUntil)
			if away.Sub(now) > max(awayGrace, store.RestoreGrace)+clockTolerance { // set by a clock that was ahead
				away = time.Time{}
			}
			nodes = append(nodes, listener{n.Name, record.Info.Timeout.AsDuration(), r.contact(n.Name, now).heard, away})
			if hasSteadied(record, now) {
				due.edits = append(due.edits, markSteady(n.Name, now))
			}
		case pb.AsTime(record.SilentSince).Sub(now) > clockTolerance:
			due.edits = append(due.edits, redate(n.Name, now))
		case record.DownAt != nil && record.DownAt.AsTime().After(now):
			due.next = earliest(due.next, record.DownAt.AsTime())
		case record.DownAt != nil:
			due.edits = append(due.edits, nodeEdit{n.Name, markDown})
		}
	}
	doubted := !r.silence.suspected.IsZero()
	down, holding := r.silence.judge(nodes, now)
	if due.next = earliest(due.next, r.silence.expected); holding && !doubted {
		r.log.Warn("most nodes have fallen silent at once; replacing nothing for now, as the fault may be here", "for", suspicionLimit)
	}
	for _, l := range down {
		due.edits = append(due.edits, r.disconnect(l, tolerance(state.Node(l.node)), now))
	}
	if !holding {
		due.unheard = r.takeBack(state, nodes, now)
	}
	return due
}

// tolerance returns how long it takes until the last of a silent node's allocs is lost.
func tolerance(n *store.Node) (longest time.Duration) {
	for _, a := range n.Live {
		longest = max(longest, a.Group().GetDisconnect().GetLostAfter().AsDuration())
	}
	return cmp.Or(longest, idleDownAfter)
}

// disconnect is called with r.mu held.
func (r *roster) disconnect(l listener, tolerance time.Duration, now time.Time) nodeEdit {
	cause := fmt.Sprintf("no heartbeat for %s", textfmt.Duration(l.timeout))
	if !l.away.IsZero() {
		cause = fmt.Sprintf("shut down, and did not come back within %s", textfmt.Duration(awayGrace))
	}
	c := r.contacts[l.node]
	if c.link != nil {
		c.link.end(fmt.Errorf("the leader had %s", cause))
	}
	r.log.Warn("node is disconnected", "name", l.node, "cause", cause)
	return nodeEdit{l.node, func(record *pb.NodeRecord) string {
		r.mu.Lock()
		defer r.mu.Unlock()
		if c.heard.After(l.heard) {
			return "" // back just in time
		}
		record.State, record.Cause, record.AwayUntil = pb.NodeRecord_disconnected, cause, nil
		record.SilentSince, record.DownAt = pb.Time(now), pb.Time(now.Add(tolerance))
		if noteSilence(record, now) {
			return "disconnected again, so its work moves to other nodes for good: " + cause
		}
		return "disconnected: " + cause
	}}
}

// takeBack returns the allocs that were sent to nodes which have not confirmed
// their sets in time. It is called with r.mu held.
func (r *roster) takeBack(state *store.State, nodes []listener, now time.Time) (unheard []string) {
	for _, l := range nodes {
		c := r.contacts[l.node]
		if c.owedSince.IsZero() || now.Sub(latest(c.owedSince, r.silence.pardon)) < l.timeout {
			continue
		}
		c.owedSince, c.owedLast = time.Time{}, time.Time{}
		if c.link != nil {
			r.log.Warn("node does not acknowledge its assignments", "name", l.node)
			c.link.end(fmt.Errorf("assignments were not acknowledged within %s", textfmt.Duration(l.timeout)))
			c.link = nil
		}
		r.flip(l.node)
		for id, a := range state.LiveOn(l.node) {
			if a.Status == nil {
				unheard = append(unheard, id)
			}
		}
	}
	return unheard
}

func latest(a, b time.Time) time.Time {
	if a.After(b) {
		return a
	}
	return b
}

func earliest(a, b time.Time) time.Time {
	if a.Before(b) {
		return a
	}
	return b
}
