package discovery

import (
	"context"
	"iter"
	"slices"
	"sync"
	"time"

	"muster/internal/base/loop"
	"muster/pb"
	"muster/store"
)

// idleTimeout is how long the catalog is kept up to date after its last use.
const idleTimeout = time.Minute

// feed is a *store.Feed. Tests supply one that needs no etcd.
type feed interface {
	Wake() <-chan struct{}
	Take(read func(*store.State, *store.Delta))
	Close()
}

// Publisher keeps a catalog up to date, and marks the subscriptions that each
// change bears on. It follows the store only while it is in use.
type Publisher struct {
	leadership context.Context
	openFeed   func() feed
	feedOpened chan struct{} // tells Run that there is a new feed to wait on

	// mu guards the fields below, and every topicState, subscription and Watcher.
	mu       sync.Mutex
	feed     feed     // nil while not in use
	catalog  *Catalog // nil while not in use
	lastUsed time.Time
	topics   map[Topic]*topicState // only those that have a subscription
}

// NewPublisher returns a publisher that works until the store's leadership
// ends. The caller must call Run.
func NewPublisher(st *store.Store) *Publisher {
	return newPublisher(st.Context(), func() feed { return st.Feed() })
}

func newPublisher(leadership context.Context, openFeed func() feed) *Publisher {
	return &Publisher{
		leadership: leadership,
		openFeed:   openFeed,
		feedOpened: make(chan struct{}, 1),
		topics:     map[Topic]*topicState{},
	}
}

// Run passes the store's changes on to the watchers, until the leadership ends.
func (p *Publisher) Run() {
	var changed <-chan struct{}
	for {
		select {
		case <-p.feedOpened:
		case <-changed:
		case <-p.leadership.Done():
			p.mu.Lock()
			p.closeFeed()
			p.mu.Unlock()
			return
		}
		changed = p.follow()
	}
}

// follow applies the store's changes, or stops following it if the publisher
// is idle. It returns the channel that tells of more changes, or nil.
func (p *Publisher) follow() <-chan struct{} {
	p.mu.Lock()
	defer p.mu.Unlock()
	if len(p.topics) == 0 && time.Since(p.lastUsed) > idleTimeout {
		p.closeFeed()
	}
	if p.feed == nil {
		return nil
	}
	p.applyChanges()
	return p.feed.Wake()
}

// ReadCatalog calls read with the services as the store has them now. read must
// not keep the catalog, nor call the publisher.
func (p *Publisher) ReadCatalog(read func(*Catalog)) error {
	p.mu.Lock()
	defer p.mu.Unlock()
	if err := p.refresh(); err != nil {
		return err
	}
	read(p.catalog)
	return nil
}

// AwaitAcks returns once every watcher of a topic has acknowledged all that
// the store shows of it now. It does not wait for later changes.
func (p *Publisher) AwaitAcks(ctx context.Context, key Topic) error {
	p.mu.Lock()
	defer p.mu.Unlock()
	topic := p.topics[key]
	if topic == nil {
		return nil
	}
	if err := p.refresh(); err != nil {
		return err
	}

	version := topic.version
	for !topic.allAcked(version) {
		progress := topic.nextProgress()
		p.mu.Unlock()
		select {
		case <-progress:
			p.mu.Lock()
		case <-ctx.Done():
			p.mu.Lock()
			return ctx.Err()
		}
	}
	return nil
}

// refresh brings the catalog up to the store as it is now, building it if need
// be. The caller holds p.mu.
func (p *Publisher) refresh() error {
	if p.leadership.Err() != nil {
		// Run may have returned, and then nothing would close a new feed.
		return store.ErrDeposed
	}
	p.lastUsed = time.Now()
	if p.feed != nil {
		p.applyChanges()
		return nil
	}

	p.feed = p.openFeed()
	p.buildCatalog()
	loop.Notify(p.feedOpened)
	return nil
}

// buildCatalog derives the claims and the instances a few jobs or nodes at a time,
// so that no write waits for the whole. Each step also takes in what has changed since the last. The caller holds p.mu.
func (p *Publisher) buildCatalog() {
	var nodes []string
	var jobs iter.Seq[*store.Job]
	p.feed.Take(func(state *store.State, _ *store.Delta) {
		p.catalog = newCatalog(state.Revision)
		jobs = state.Jobs()
		for _, node := range state.Nodes() {
			nodes = append(nodes, node.Name)
		}
	})

	for batch := range slices.Chunk(slices.Collect(jobs), store.ScanBatch) {
		p.feed.Take(func(state *store.State, delta *store.Delta) {
			for _, job := range batch {
				if delta.Jobs[job.Key] == nil {
					delta.Jobs[job.Key] = store.Set[store.SlotID]{}
				}
			}
			p.catalog.update(state, delta)
		})
	}
	for len(nodes) > 0 {
		p.feed.Take(func(state *store.State, delta *store.Delta) {
			for work := 0; work < store.ScanBatch && len(nodes) > 0; nodes = nodes[1:] {
				delta.Nodes.Add(nodes[0])
				work += 1 + len(state.AssignedTo(nodes[0]))
			}
			p.catalog.update(state, delta)
		})
	}
}

// closeFeed stops following the store. The caller holds p.mu.
func (p *Publisher) closeFeed() {
	if p.feed == nil {
		return
	}
	p.feed.Close()
	p.feed = nil
	p.catalog = nil
}

// applyChanges takes what the feed holds, and publishes it. The caller holds p.mu.
func (p *Publisher) applyChanges() {
	var change catalogChange
	var variables store.Set[store.VariableKey]
	p.feed.Take(func(state *store.State, delta *store.Delta) {
		change = p.catalog.update(state, delta)
		variables = delta.Variables
	})

	for topic, ids := range change.instances {
		p.publish(topic, ids...)
	}
	if change.listing {
		p.publish(Topic{Kind: pb.Query_services})
	}
	for v := range variables {
		p.publish(Topic{Kind: pb.Query_variable, Namespace: v.Namespace, Name: v.Path})
		// Any prefix of the path may be watched, the empty one included.
		for n := range len(v.Path) + 1 {
			p.publish(Topic{Kind: pb.Query_variables, Namespace: v.Namespace, Name: v.Path[:n]})
		}
	}
}

// publish marks each subscription to a topic as needing an update. For a
// service, instances holds the ids that have changed. The caller holds p.mu.
func (p *Publisher) publish(key Topic, instances ...string) {
	topic := p.topics[key]
	if topic == nil {
		return
	}
	topic.version++
	for sub := range topic.subscriptions {
		if sub.changedInstances != nil {
			for _, id := range instances {
				sub.changedInstances.Add(id)
			}
		}
		sub.watcher.markDirty(sub)
	}
}
