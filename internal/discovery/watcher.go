package discovery

import (
	"errors"

	"muster/internal/base/loop"
	"muster/pb"
	"muster/store"
)

// maxSubscriptions bounds what one watcher may watch.
const maxSubscriptions = 100_000

var errBadSubscription = errors.New("the node has too many queries, or two with one number")

// Query is what one subscription asks for.
type Query struct {
	Topic
	// Alloc is the alloc on whose behalf variables are watched. It is only
	// handed back with each update, for the check of what that alloc may read.
	Alloc string
}

// Update says that a subscription is new, or that its topic has changed.
type Update struct {
	ID    uint64
	Query Query
	// Answer holds the instances or the services. It is nil for other kinds of topic.
	Answer *pb.Answer
}

// Watcher is one consumer's set of subscriptions. Its methods may be called
// from any goroutine. The package comment gives the order in which to call them.
type Watcher struct {
	publisher *Publisher
	ready     chan struct{}

	// These are guarded by Publisher.mu.
	subscriptions map[uint64]*subscription // by id; nil once the watcher is closed
	dirty         store.Set[*subscription] // those that need an update
	inFlight      map[*subscription]uint64 // the unacknowledged updates, with the topic's version in each
}

// subscription is one query of one watcher. It is guarded by Publisher.mu.
type subscription struct {
	watcher *Watcher
	id      uint64
	query   Query
	topic   *topicState
	acked   uint64 // the topic's version in the last acknowledged update
	// changedInstances holds the ids that have changed since the last update of
	// a service. It is nil until the first, which holds every instance.
	changedInstances store.Set[string]
}

// NewWatcher returns a watcher with no subscriptions. The caller must close it.
func (p *Publisher) NewWatcher() *Watcher {
	return &Watcher{
		publisher:     p,
		ready:         make(chan struct{}, 1),
		subscriptions: map[uint64]*subscription{},
		dirty:         store.Set[*subscription]{},
		inFlight:      map[*subscription]uint64{},
	}
}

// Subscribe adds queries, under ids of the caller's choosing. Each gets an
// update in the next batch. It does nothing on a closed watcher.
func (w *Watcher) Subscribe(queries map[uint64]Query) error {
	p := w.publisher
	p.mu.Lock()
	defer p.mu.Unlock()
	if w.subscriptions == nil || len(queries) == 0 {
		return nil
	}
	if err := p.refresh(); err != nil {
		return err
	}

	for id, query := range queries {
		if w.subscriptions[id] != nil || len(w.subscriptions) == maxSubscriptions {
			return errBadSubscription
		}
		topic := p.topics[query.Topic]
		if topic == nil {
			topic = newTopicState()
			p.topics[query.Topic] = topic
		}
		sub := &subscription{watcher: w, id: id, query: query, topic: topic}
		topic.add(sub)
		w.subscriptions[id] = sub
		w.markDirty(sub)
	}
	return nil
}

// Unsubscribe drops the queries with these ids, and ignores ids that it does not have.
func (w *Watcher) Unsubscribe(ids ...uint64) {
	w.publisher.mu.Lock()
	defer w.publisher.mu.Unlock()
	for _, id := range ids {
		if sub := w.subscriptions[id]; sub != nil {
			w.remove(sub)
		}
	}
}

// Close drops every query, so that nothing waits for this watcher any more.
func (w *Watcher) Close() {
	w.publisher.mu.Lock()
	defer w.publisher.mu.Unlock()
	for _, sub := range w.subscriptions {
		w.remove(sub)
	}
	w.subscriptions = nil
}

// Ready receives when Next may have something to return.
func (w *Watcher) Ready() <-chan struct{} { return w.ready }

// Next returns an update for each subscription that needs one, in no order. It
// returns none while the last batch has not been acknowledged.
func (w *Watcher) Next() ([]Update, error) {
	p := w.publisher
	p.mu.Lock()
	defer p.mu.Unlock()
	if len(w.inFlight) > 0 || len(w.dirty) == 0 {
		return nil, nil
	}
	if err := p.refresh(); err != nil {
		return nil, err
	}

	updates := make([]Update, 0, len(w.dirty))
	for sub := range w.dirty {
		update := Update{ID: sub.id, Query: sub.query}
		switch sub.query.Kind {
		case pb.Query_service:
			update.Answer = sub.takeInstances(p.catalog)
			update.Answer.Namespaces = p.catalog.Namespaces(sub.query.Name)
		case pb.Query_cluster_port, pb.Query_ingress:
			update.Answer = sub.takeInstances(p.catalog)
		case pb.Query_services:
			update.Answer = listServices(p.catalog)
		}
		updates = append(updates, update)
		w.inFlight[sub] = sub.topic.version
	}
	clear(w.dirty)
	return updates, nil
}

// Ack says that the last batch of updates has taken effect.
func (w *Watcher) Ack() {
	w.publisher.mu.Lock()
	defer w.publisher.mu.Unlock()
	for sub, version := range w.inFlight {
		if w.subscriptions[sub.id] == sub { // else it has been dropped meanwhile
			sub.topic.ack(sub, version)
		}
	}
	clear(w.inFlight)
	loop.Notify(w.ready)
}

// markDirty notes that a subscription needs an update. The caller holds Publisher.mu.
func (w *Watcher) markDirty(sub *subscription) {
	w.dirty.Add(sub)
	loop.Notify(w.ready)
}

// remove drops a subscription, and its topic if that has no other. The caller holds Publisher.mu.
func (w *Watcher) remove(sub *subscription) {
	delete(w.subscriptions, sub.id)
	delete(w.dirty, sub)
	sub.topic.remove(sub)
	if len(sub.topic.subscriptions) == 0 {
		delete(w.publisher.topics, sub.query.Topic)
	}
}

// takeInstances returns all of a service's instances the first time, and after
// that those that have changed since the last time.
func (sub *subscription) takeInstances(catalog *Catalog) *pb.Answer {
	changed := sub.changedInstances
	sub.changedInstances = store.Set[string]{}
	if changed == nil {
		return &pb.Answer{Instances: catalog.Instances(sub.query.Topic)}
	}

	answer := &pb.Answer{Diff: true}
	for id := range changed {
		if instance := catalog.instance(sub.query.Topic, id); instance != nil {
			answer.Instances = append(answer.Instances, instance)
		} else {
			answer.Gone = append(answer.Gone, id)
		}
	}
	return answer
}

// listServices returns every service. It leaves out the counts of instances,
// since watchers of the list are not told when those change.
func listServices(catalog *Catalog) *pb.Answer {
	services := catalog.Services()
	for _, service := range services {
		service.Instances = 0
		service.Healthy = 0
	}
	return &pb.Answer{Services: services}
}
