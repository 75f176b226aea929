package dispatcher

import (
	"context"
	"sync"
	"time"

	"muster/internal/auth/keyring"
	"muster/internal/base/loop"
	"muster/internal/discovery"
	"muster/pb"
	"muster/store"
)

// linger is how long the catalog is kept up after its last use.
const linger = time.Minute

// hub knows which nodes watch what, and marks what each has yet to be told. It
// follows the store only while it is in use.
type hub struct {
	store  *store.Store
	secret keyring.Key
	begun  chan struct{} // receives when there is a feed again

	// mu guards the fields below, and every topic, subscription and watcher. It is taken before store.View.
	mu      sync.Mutex
	feed    *store.Feed // nil while not in use
	catalog *discovery.Catalog
	used    time.Time
	topics  map[topicKey]*topic
}

type topicKey struct {
	kind      pb.Query_Kind
	namespace string // for variables
	name      string
}

// topic is something that can change, and those who watch it.
type topic struct {
	subscriptions store.Set[*subscription]
	changes       uint64
	heard         map[uint64]int // subscriptions, by how many of the changes their nodes have confirmed
	progress      chan struct{}  // closed when a count in heard has run out; nil unless someone waits
}

func newHub(st *store.Store, secret keyring.Key) *hub {
	return &hub{store: st, secret: secret, begun: make(chan struct{}, 1), topics: map[topicKey]*topic{}}
}

func (h *hub) run(ctx context.Context) {
	var wake <-chan struct{}
	for {
		select {
		case <-h.begun:
		case <-wake:
		case <-ctx.Done():
		}
		h.mu.Lock()
		if h.feed != nil && (ctx.Err() != nil || len(h.topics) == 0 && time.Since(h.used) > linger) {
			h.feed.Close()
			h.feed, h.catalog, wake = nil, nil, nil
		} else if h.feed != nil {
			wake = h.feed.Wake()
			h.catchUp()
		}
		h.mu.Unlock()
		if ctx.Err() != nil {
			return
		}
	}
}

// use brings the catalog up to the store as it is now. The caller holds h.mu.
func (h *hub) use() error {
	if h.store.Term().Err() != nil { // nobody would close the feed
		return store.ErrDeposed
	}
	if h.used = time.Now(); h.feed != nil {
		h.catchUp()
		return nil
	}
	h.feed = h.store.Feed()
	h.feed.Take(func(state *store.State, _ *store.Delta) { h.catalog = discovery.NewCatalog(state) })
	loop.Poke(h.begun)
	return nil
}

func (h *hub) catchUp() {
	var change discovery.Change
	h.feed.Take(func(state *store.State, delta *store.Delta) {
		change = h.catalog.Update(state, delta)
		h.variablesChanged(delta)
	})
	for name, ids := range change.Instances {
		h.mark(topicKey{kind: pb.Query_service, name: name}, ids...)
	}
	if change.Listing {
		h.mark(topicKey{kind: pb.Query_services})
	}
}

func (h *hub) mark(key topicKey, instances ...string) {
	t := h.topics[key]
	if t == nil {
		return
	}
	t.changes++
	for s := range t.subscriptions {
		if s.instances != nil {
			for _, id := range instances {
				s.instances.Add(id)
			}
		}
		s.watcher.owe(s)
	}
}

func (h *hub) subscribe(s *subscription) {
	t := h.topics[s.key]
	if t == nil {
		t = &topic{subscriptions: store.Set[*subscription]{}, heard: map[uint64]int{}}
		h.topics[s.key] = t
	}
	s.topic, s.heard = t, t.changes
	t.subscriptions.Add(s)
	t.heard[s.heard]++
	s.watcher.owe(s)
}

func (h *hub) unsubscribe(s *subscription) {
	t := s.topic
	delete(s.watcher.subscriptions, s.id)
	delete(s.watcher.owed, s)
	t.release(s.heard)
	if delete(t.subscriptions, s); len(t.subscriptions) == 0 {
		delete(h.topics, s.key)
	}
}

func (t *topic) release(heard uint64) {
	if t.heard[heard]--; t.heard[heard] > 0 {
		return
	}
	if delete(t.heard, heard); t.progress != nil {
		close(t.progress)
		t.progress = nil
	}
}

// behind returns nil if every subscriber has confirmed that many changes, and else a channel to wait on.
func (t *topic) behind(changes uint64) <-chan struct{} {
	for heard := range t.heard {
		if heard < changes {
			if t.progress == nil {
				t.progress = make(chan struct{})
			}
			return t.progress
		}
	}
	return nil
}

// awaitHeard returns once those who watch a service know all that the store shows of it now.
func (h *hub) awaitHeard(ctx context.Context, name string) error {
	h.mu.Lock()
	defer h.mu.Unlock()
	t := h.topics[topicKey{kind: pb.Query_service, name: name}]
	if t == nil {
		return nil
	}
	err := h.use()
	for changes := t.changes; err == nil; {
		progress := t.behind(changes)
		if progress == nil {
			break
		}
		h.mu.Unlock()
		select {
		case <-progress:
		case <-ctx.Done():
			err = ctx.Err()
		}
		h.mu.Lock()
	}
	return err
}

// ReadCatalog calls read with the services as the store has them now.
func (d *Dispatcher) ReadCatalog(read func(*discovery.Catalog)) error {
	d.hub.mu.Lock()
	defer d.hub.mu.Unlock()
	err := d.hub.use()
	if err == nil {
		read(d.hub.catalog)
	}
	return err
}
