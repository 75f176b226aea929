package store

import (
	linked "container/list"
	"context"
	"slices"
	"sync"
)

// lockTable lets the writers of a key take turns, so that each builds on the
// write before it and none has to try again. Only the leader writes, so the
// table is in its memory. The zero lockTable is ready to use.
//
// A ticket joins the queues of all of its keys in one step, and holds the keys
// once it is first in each. Any two tickets are in the same order in every
// queue that they share, so they cannot deadlock.
type lockTable struct {
	mu     sync.Mutex              // guards queues, and the mutable fields of each ticket
	queues map[string]*linked.List // of *ticket; a key that no one wants has no entry
}

// ticket is one writer's place in the queues of its keys.
type ticket struct {
	table *lockTable
	keys  []string
	// request, if it is set, may be taken into the batch of the key's holder.
	request any
	// ready is closed when the ticket holds its keys, or has been taken into a batch.
	ready chan struct{}

	places  []*linked.Element // one for each key, or nil once it has left the queues
	holding bool
	batch   *batchResult
}

// enqueue adds a ticket behind all others. The keys must be distinct.
func (l *lockTable) enqueue(request any, keys ...string) *ticket {
	return l.insert(keys, request, func(queue *linked.List, t *ticket) *linked.Element { return queue.PushBack(t) })
}

// enqueueFirst adds a ticket that waits only for those who hold its keys now.
func (l *lockTable) enqueueFirst(keys ...string) *ticket {
	return l.insert(keys, nil, func(queue *linked.List, t *ticket) *linked.Element {
		if front := queue.Front(); front != nil && front.Value.(*ticket).holding {
			return queue.InsertAfter(t, front)
		}
		return queue.PushFront(t)
	})
}

func (l *lockTable) insert(keys []string, request any, place func(*linked.List, *ticket) *linked.Element) *ticket {
	t := &ticket{table: l, keys: keys, request: request, ready: make(chan struct{})}
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.queues == nil {
		l.queues = map[string]*linked.List{}
	}
	for _, key := range keys {
		if l.queues[key] == nil {
			l.queues[key] = linked.New()
		}
		t.places = append(t.places, place(l.queues[key], t))
	}
	l.grantIfFirst(t)
	return t
}

func (l *lockTable) grantIfFirst(t *ticket) {
	behindAnother := func(place *linked.Element) bool { return place.Prev() != nil }
	if t.holding || slices.ContainsFunc(t.places, behindAnother) {
		return
	}
	t.holding = true
	close(t.ready)
}

func (l *lockTable) remove(t *ticket) {
	places := t.places
	t.places = nil
	for i, place := range places {
		queue := l.queues[t.keys[i]]
		queue.Remove(place)
		if queue.Len() == 0 {
			delete(l.queues, t.keys[i])
		} else {
			l.grantIfFirst(queue.Front().Value.(*ticket))
		}
	}
}

// take moves the first waiting request of type R from a key's queue into a
// batch. Only the holder of the key may call it.
func take[R any](l *lockTable, key string, into *batchResult) (request R, found bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for place := l.queues[key].Front().Next(); place != nil; place = place.Next() {
		t := place.Value.(*ticket)
		if request, found = t.request.(R); found {
			l.remove(t)
			t.batch = into
			close(t.ready)
			break
		}
	}
	return request, found
}

// release gives up the ticket's keys, or its place in their queues. It may be
// called more than once, and on a nil ticket.
func (t *ticket) release() {
	if t == nil {
		return
	}
	t.table.mu.Lock()
	defer t.table.mu.Unlock()
	t.table.remove(t)
}

// covers reports whether the ticket is for all of the keys. Its own must be sorted.
func (t *ticket) covers(keys []string) bool {
	if t == nil {
		return len(keys) == 0
	}
	for _, key := range keys {
		if _, found := slices.BinarySearch(t.keys, key); !found {
			return false
		}
	}
	return true
}

// awaitTurn returns nil when the ticket is ready. If the caller has gone away
// or the term has ended, it releases the ticket and says which.
func (s *Store) awaitTurn(ctx context.Context, t *ticket) error {
	select {
	case <-t.ready:
	case <-ctx.Done():
	case <-s.term.Done():
	}
	err := ctx.Err()
	if s.term.Err() != nil {
		err = ErrDeposed
	}
	if err != nil {
		t.release()
	}
	return err
}
