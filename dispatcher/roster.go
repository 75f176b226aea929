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

// gatherPatience is how long a new leader waits for the nodes to reconnect
// before it offers any for work. Otherwise the first would get all of it.
const gatherPatience = 500 * time.Millisecond

// roster is what one leader knows of the nodes in memory. It is told the state
// and the time, and returns what is to be sent or written.
type roster struct {
	log   *slog.Logger
	moved chan struct{} // receives when a session has come or gone

	// mu guards the fields below and each contact. It is taken inside
	// store.View, and so is never held while calling the store.
	mu       sync.Mutex
	contacts map[string]*contact
	flipped  store.Set[string] // nodes whose readiness for work the store has yet to hear of
	silence  silence
}

func newRoster(self string, now time.Time, log *slog.Logger) *roster {
	return &roster{
		log: log, moved: make(chan struct{}, 1),
		contacts: map[string]*contact{}, flipped: store.Set[string]{}, silence: silence{self: self, pardon: now},
	}
}

// contact is what the leader knows of a node in memory. Heartbeats write nothing.
type contact struct {
	heard time.Time
	link  *link
	clock clockSamples
	// The node's set has been changing since owedSince, last at owedLast, and the
	// node has not confirmed that. Both are zero if it has.
	owedSince, owedLast time.Time
}

// contact is called with r.mu held.
func (r *roster) contact(node string, now time.Time) *contact {
	c := r.contacts[node]
	if c == nil {
		c = &contact{}
		c.owe(now)
		r.contacts[node] = c
	}
	return c
}

// forgetRemoved drops the contacts of nodes that have left the cluster. It is called with r.mu held.
func (r *roster) forgetRemoved(state *store.State) {
	maps.DeleteFunc(r.contacts, func(node string, c *contact) bool { return c.link == nil && state.Node(node) == nil })
}

func (c *contact) owe(now time.Time) {
	if c.owedLast = now; c.owedSince.IsZero() {
		c.owedSince = now
	}
}

// confirm records that the node holds its set as it was at that time.
func (c *contact) confirm(asOf time.Time) {
	if !c.owedLast.After(asOf) {
		c.owedSince, c.owedLast = time.Time{}, time.Time{}
	} else if asOf.After(c.owedSince) {
		c.owedSince = asOf
	}
}

// link is a session without its stream.
type link struct {
	node  string
	end   func(error)
	stale chan struct{} // receives when the set may have changed
	set   sentSet       // owned by the caller of sync

	// Guarded by roster.mu.
	established bool // the node has confirmed a full set
	forget      []string
	unconfirmed []snapshot
}

// snapshot says that once the node has applied update number, it holds its set
// as it was at a time.
type snapshot struct {
	number uint64
	asOf   time.Time
}

func newLink(state *store.State, node string, hello *pb.Hello, end func(error)) *link {
	l := &link{node: node, end: end, stale: make(chan struct{}, 1)}
	for _, id := range hello.Kept {
		if state.Alloc(id) == nil {
			l.forget = append(l.forget, id)
		}
	}
	return l
}

func (r *roster) attach(l *link, now time.Time) {
	r.mu.Lock()
	defer r.mu.Unlock()
	c := r.contact(l.node, now)
	if c.link != nil {
		c.link.end(errSuperseded)
		r.flip(l.node)
	}
	c.link, c.heard = l, now
	c.owe(now)
}

func (r *roster) detach(l *link) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if c := r.contacts[l.node]; c != nil && c.link == l {
		c.link = nil
		r.flip(l.node)
	}
}

// linkOf returns nil if the node has no session.
func (r *roster) linkOf(node string) *link {
	r.mu.Lock()
	defer r.mu.Unlock()
	if c := r.contacts[node]; c != nil {
		return c.link
	}
	return nil
}

// hear takes note of any message. applied is the update that it confirms, or zero.
// It returns how long the oldest change that this confirms has been on its way.
func (r *roster) hear(l *link, applied uint64, now time.Time) (lag time.Duration) {
	r.mu.Lock()
	defer r.mu.Unlock()
	c := r.contact(l.node, now)
	c.heard = latest(c.heard, now)
	for len(l.unconfirmed) > 0 && l.unconfirmed[0].number <= applied {
		if l.established && !c.owedSince.IsZero() { // else it counts a node's absence
			lag = max(lag, now.Sub(c.owedSince))
		}
		c.confirm(l.unconfirmed[0].asOf)
		l.unconfirmed = l.unconfirmed[1:]
		if !l.established {
			l.established = true
			r.flip(l.node)
		}
	}
	return lag
}

// sync returns what the node lacks of its set, which the caller must send.
func (r *roster) sync(l *link, state *store.State, now time.Time) []*pb.SetUpdate {
	r.mu.Lock()
	forget := l.forget
	l.forget = nil
	r.mu.Unlock()

	updates := l.set.advance(state, l.node, forget) // which is long for a large set, so no heartbeat waits for it

	r.mu.Lock()
	defer r.mu.Unlock()
	switch n := len(l.unconfirmed); {
	case len(updates) > 0:
		l.unconfirmed = append(l.unconfirmed, snapshot{l.set.number, now})
	case n > 0:
		l.unconfirmed[n-1].asOf = now
	default:
		r.contact(l.node, now).confirm(now)
	}
	return updates
}

// changed wakes the session of each node whose allocs have changed.
func (r *roster) changed(state *store.State, delta *store.Delta, now time.Time) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for node := range delta.Nodes {
		switch c, n := r.contacts[node], state.Node(node); {
		case c == nil || c.link == nil:
		case n == nil:
			c.link.end(errRemoved)
		case len(n.Record.Orphans) > 0:
			loop.Poke(c.link.stale)
		}
	}
	for node, gone := range delta.Hosts {
		c := r.contact(node, now)
		c.owe(now)
		if c.link != nil {
			c.link.forget = append(c.link.forget, gone...)
			loop.Poke(c.link.stale)
		}
	}
}

// expectedBack returns the nodes that a new leader waits for.
func expectedBack(state *store.State, predecessor string) store.Set[string] {
	expected := store.Set[string]{}
	for _, n := range state.Nodes() {
		if n.Ready() && n.Record.AwayUntil == nil && n.Name != predecessor {
			expected.Add(n.Name)
		}
	}
	return expected
}

// takeFlipped returns the notes that say which nodes can take work, once none is expected.
func (r *roster) takeFlipped(expected store.Set[string]) []store.Note {
	r.mu.Lock()
	defer r.mu.Unlock()
	for node := range r.flipped {
		delete(expected, node)
	}
	if len(expected) > 0 {
		return nil
	}
	var notes []store.Note
	for node := range r.flipped {
		c := r.contacts[node]
		notes = append(notes, store.NoteOnline(c != nil && c.link != nil && c.link.established, node))
	}
	clear(r.flipped)
	return notes
}

// flip is called with r.mu held.
func (r *roster) flip(node string) {
	r.flipped.Add(node)
	loop.Poke(r.moved)
}
