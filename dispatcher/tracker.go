package dispatcher

import (
	"log/slog"
	"maps"
	"sync"
	"time"

	"muster/internal/base/loop"
	"muster/pb"
	"muster/store"
)

// nodeTracker holds what one leader knows of the nodes in memory: their
// sessions, when each was last heard from, and what each has acknowledged. It
// is given the state and the time, and returns what is to be sent or written.
type nodeTracker struct {
	log           *slog.Logger
	onlineChanged chan struct{} // receives when takeOnlineNotes may have something to return

	// mu guards the fields below and each trackedNode. It is taken inside
	// store.View, and so is never held while calling the store.
	mu    sync.Mutex
	nodes map[string]*trackedNode
	// onlineDirty holds the nodes that may have come online or gone offline
	// since the store was last told.
	onlineDirty store.Set[string]
	detector    failureDetector
}

// trackedNode is what the leader knows of one node. It outlasts the node's sessions.
type trackedNode struct {
	lastHeard time.Time
	session   *sessionState // nil if the node has none
	clock     clockSamples

	// These are the times of the first and the last change to the node's set
	// that it has not acknowledged. Both are zero if there is none.
	firstUnacked time.Time
	lastUnacked  time.Time
}

// sessionState is the part of a session that the tracker needs. It has no stream.
type sessionState struct {
	node       string
	end        func(cause error) // ends the session, and does not block
	setChanged chan struct{}     // receives when the node's set may have changed
	sent       sentSet           // owned by the one goroutine that calls nextUpdates
	pulls      sentPulls         // likewise

	// These are guarded by nodeTracker.mu.
	established bool     // the node has acknowledged a full set
	forget      []string // allocs that the cluster has no record of, for the next update
	unacked     []sentUpdate
}

// sentUpdate says that once the node has applied the chunk with this number, it
// holds its set as it was at asOf.
type sentUpdate struct {
	number uint64
	asOf   time.Time
}

func newNodeTracker(self string, now time.Time, log *slog.Logger) *nodeTracker {
	return &nodeTracker{
		log:           log,
		onlineChanged: make(chan struct{}, 1),
		nodes:         map[string]*trackedNode{},
		onlineDirty:   store.Set[string]{},
		detector:      failureDetector{self: self, resetAt: now},
	}
}

func newSessionState(state *store.State, node string, hello *pb.Hello, end func(error)) *sessionState {
	s := &sessionState{node: node, end: end, setChanged: make(chan struct{}, 1), pulls: sentPulls{}}
	for _, id := range hello.Kept {
		if state.Alloc(id) == nil {
			s.forget = append(s.forget, id)
		}
	}
	return s
}

// track returns a node's entry, which it makes if need be. A new entry starts
// with its set unacknowledged. The caller holds t.mu.
func (t *nodeTracker) track(name string, now time.Time) *trackedNode {
	node := t.nodes[name]
	if node == nil {
		node = &trackedNode{}
		node.markUnacked(now)
		t.nodes[name] = node
	}
	return node
}

// untrackRemoved drops the entries of nodes that have left the cluster. The caller holds t.mu.
func (t *nodeTracker) untrackRemoved(state *store.State) {
	maps.DeleteFunc(t.nodes, func(name string, node *trackedNode) bool {
		return node.session == nil && state.Node(name) == nil
	})
}

// markUnacked records a change that the node must acknowledge.
func (n *trackedNode) markUnacked(now time.Time) {
	n.lastUnacked = now
	if n.firstUnacked.IsZero() {
		n.firstUnacked = now
	}
}

// markAcked records that the node holds its set as it was at asOf.
func (n *trackedNode) markAcked(asOf time.Time) {
	if !n.lastUnacked.After(asOf) {
		n.clearUnacked()
		return
	}
	// What is left is no older than asOf, so a node that keeps up with a set
	// that never stops changing does not time out.
	n.firstUnacked = latest(n.firstUnacked, asOf)
}

func (n *trackedNode) clearUnacked() {
	n.firstUnacked = time.Time{}
	n.lastUnacked = time.Time{}
}

// attach makes s its node's session, and ends any that the node had.
func (t *nodeTracker) attach(s *sessionState, now time.Time) {
	t.mu.Lock()
	defer t.mu.Unlock()
	node := t.track(s.node, now)
	if node.session != nil {
		node.session.end(errSuperseded)
		t.markOnlineDirty(s.node)
	}
	node.session = s
	node.lastHeard = now
	node.markUnacked(now)
}

// detach records that s has ended. It does nothing if the node has a newer session.
func (t *nodeTracker) detach(s *sessionState) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if node := t.nodes[s.node]; node != nil && node.session == s {
		node.session = nil
		t.markOnlineDirty(s.node)
	}
}

// currentSession returns a node's session, or nil.
func (t *nodeTracker) currentSession(name string) *sessionState {
	t.mu.Lock()
	defer t.mu.Unlock()
	if node := t.nodes[name]; node != nil {
		return node.session
	}
	return nil
}

// recordMessage notes that a message of any kind has come on a session. applied
// is the number of the update that it acknowledges, or zero. It returns how long
// the oldest change that this acknowledges has taken to reach the node.
func (t *nodeTracker) recordMessage(s *sessionState, applied uint64, now time.Time) (lag time.Duration) {
	t.mu.Lock()
	defer t.mu.Unlock()
	node := t.track(s.node, now)
	node.lastHeard = latest(node.lastHeard, now)

	for len(s.unacked) > 0 && s.unacked[0].number <= applied {
		// The first set has no lag, as that would count the node's absence.
		if s.established && !node.firstUnacked.IsZero() {
			lag = max(lag, now.Sub(node.firstUnacked))
		}
		node.markAcked(s.unacked[0].asOf)
		s.unacked = s.unacked[1:]
		if !s.established {
			s.established = true
			t.markOnlineDirty(s.node)
		}
	}
	return lag
}

// nextUpdates returns what a node lacks of its set, which the caller must send.
func (t *nodeTracker) nextUpdates(s *sessionState, state *store.State, now time.Time) []*pb.SetUpdate {
	t.mu.Lock()
	forget := s.forget
	s.forget = nil
	t.mu.Unlock()

	// This takes long for a large set. It runs without the lock, so that no heartbeat waits for it.
	updates := s.sent.advance(state, s.node, forget)

	t.mu.Lock()
	defer t.mu.Unlock()
	switch {
	case len(updates) > 0:
		s.unacked = append(s.unacked, sentUpdate{number: s.sent.lastNumber, asOf: now})
	case len(s.unacked) > 0:
		// The last update that is on its way is still the current set.
		s.unacked[len(s.unacked)-1].asOf = now
	default:
		// The node already holds the current set.
		t.track(s.node, now).markAcked(now)
	}
	return updates
}

// applyDelta wakes the session of each node whose set or pulls may have changed, and
// ends that of each node that has been removed.
func (t *nodeTracker) applyDelta(state *store.State, delta *store.Delta, now time.Time) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for name := range delta.Nodes {
		node := t.nodes[name]
		if node == nil || node.session == nil {
			continue
		}
		switch stored := state.Node(name); {
		case stored == nil:
			node.session.end(errRemoved)
		case len(stored.Record.Orphans) > 0: // One of them may have been told to stop.
			loop.Notify(node.session.setChanged)
		}
	}

	for name := range delta.PullNodes {
		if node := t.nodes[name]; node != nil && node.session != nil {
			loop.Notify(node.session.setChanged)
		}
	}

	for name, deleted := range delta.AllocNodes {
		node := t.track(name, now)
		node.markUnacked(now)
		if node.session != nil {
			node.session.forget = append(node.session.forget, deleted...)
			loop.Notify(node.session.setChanged)
		}
	}
}

// wakeSessions has every session look for something to send.
func (t *nodeTracker) wakeSessions() {
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, node := range t.nodes {
		if node.session != nil {
			loop.Notify(node.session.setChanged)
		}
	}
}

// nodesToAwait returns the nodes that a new leader expects to reconnect.
func nodesToAwait(state *store.State, predecessor string) store.Set[string] {
	awaited := store.Set[string]{}
	for _, node := range state.Nodes() {
		if node.Ready() && node.Record.AwayUntil == nil && node.Name != predecessor {
			awaited.Add(node.Name)
		}
	}
	return awaited
}

// takeOnlineNotes returns the notes that tell the store which nodes have come
// online or gone offline. It first deletes those nodes from awaited, and holds
// every note back while any node is left there.
func (t *nodeTracker) takeOnlineNotes(awaited store.Set[string]) []store.Note {
	t.mu.Lock()
	defer t.mu.Unlock()
	for name := range t.onlineDirty {
		delete(awaited, name)
	}
	if len(awaited) > 0 {
		return nil
	}

	var notes []store.Note
	for name := range t.onlineDirty {
		node := t.nodes[name]
		online := node != nil && node.session != nil && node.session.established
		notes = append(notes, store.NoteOnline(online, name))
	}
	clear(t.onlineDirty)
	return notes
}

// markOnlineDirty has the store told whether a node is online. The caller holds t.mu.
func (t *nodeTracker) markOnlineDirty(name string) {
	t.onlineDirty.Add(name)
	loop.Notify(t.onlineChanged)
}
