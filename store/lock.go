package store

import (
	"container/list"
	"context"
	"slices"
	"sync"
)

// lockTable holds the key locks. They put the writers of a key in order, so that
// each builds on the write before it and none has to try again. Only the leader
// writes, so the table is in its memory. The zero lockTable is ready to use.
//
// A ticket joins the queues of all of its keys in one step, and holds the keys
// once it is first in each. Any two tickets are in the same order in every
// queue that they share, so they cannot deadlock.
type lockTable struct {
	mu     sync.Mutex            // guards queues, and the mutable fields of each ticket
	queues map[string]*list.List // of *ticket; a key that no one wants has no entry
}

// ticket is one writer's place in the queues of its keys.
type ticket struct {
	table *lockTable
	keys  []string
	// request, if it is set, may be taken into the batch of the key's holder.
	request any
	// ready is closed when the ticket holds its keys, or has been taken into a batch.
	ready chan struct{}

	places  []*list.Element // one for each key, or nil once it has left the queues
	granted bool
	batch   *batchResult // that it has been taken into, if any
}

// enqueue adds a ticket behind all others. The keys must be distinct.
func (l *lockTable) enqueue(request any, keys ...string) *ticket {
	return l.insert(keys, request, func(queue *list.List, t *ticket) *list.Element { return queue.PushBack(t) })
}

// enqueueFirst adds a ticket that waits only for those who hold its keys now.
func (l *lockTable) enqueueFirst(keys ...string) *ticket {
	return l.insert(keys, nil, func(queue *list.List, t *ticket) *list.Element {
		if front := queue.Front(); front != nil && front.Value.(*ticket).granted {
			return queue.InsertAfter(t, front)
		}
		return queue.PushFront(t)
	})
}

// insert makes a ticket, and has place put it in the queue of each key.
func (l *lockTable) insert(keys []string, request any, place func(*list.List, *ticket) *list.Element) *ticket {
	t := &ticket{table: l, keys: keys, request: request, ready: make(chan struct{})}
	l.mu.Lock()
	defer l.mu.Unlock()

	if l.queues == nil {
		l.queues = map[string]*list.List{}
	}
	for _, key := range keys {
		if l.queues[key] == nil {
			l.queues[key] = list.New()
		}
		t.places = append(t.places, place(l.queues[key], t))
	}
	l.grantIfFirst(t)
	return t
}

// grantIfFirst gives a ticket its keys if it heads all of their queues. The caller holds l.mu.
func (l *lockTable) grantIfFirst(t *ticket) {
	behindAnother := func(place *list.Element) bool { return place.Prev() != nil }
	if t.granted || slices.ContainsFunc(t.places, behindAnother) {
		return
	}
	t.granted = true
	close(t.ready)
}

// remove takes a ticket out of its queues, and lets those behind it move up. The caller holds l.mu.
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

// takeWaiting moves the first waiting request of type R from a key's queue into
// a batch. Only the holder of the key may call it.
func takeWaiting[R any](l *lockTable, key string, into *batchResult) (R, bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for place := l.queues[key].Front().Next(); place != nil; place = place.Next() {
		t := place.Value.(*ticket)
		if request, ok := t.request.(R); ok {
			l.remove(t)
			t.batch = into
			close(t.ready)
			return request, true
		}
	}
	var none R
	return none, false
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

// awaitLocks returns nil when the ticket is ready. If the caller has gone away
// or the leadership has ended, it releases the ticket and says which.
func (s *Store) awaitLocks(ctx context.Context, t *ticket) error {
	select {
	case <-t.ready:
	case <-ctx.Done():
	case <-s.ctx.Done():
	}

	err := ctx.Err()
	if s.ctx.Err() != nil {
		err = ErrDeposed
	}
	if err != nil {
		t.release()
	}
	return err
}
