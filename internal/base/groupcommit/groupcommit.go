// Package groupcommit lets concurrent callers share a slow operation, such as a
// commit or an fsync. There is no timer: a lone caller goes at once, and those
// who arrive while it is busy go together next.
package groupcommit

import "sync"

// Batcher gathers items for its Flush. Flushes run one at a time, in order.
type Batcher[T any] struct {
	Flush func([]T) error
	// Enough, if it is not zero, is the number of items at which a round takes no more callers.
	Enough int

	mu   sync.Mutex // guards last, and the items and closed of each round
	last *round[T]
}

type round[T any] struct {
	items  []T
	closed bool
	done   chan struct{}
	err    error
}

// Do returns when a Flush that began after the call has taken the items.
func (b *Batcher[T]) Do(items ...T) error {
	b.mu.Lock()
	before := b.last
	if before == nil || before.closed {
		b.last = &round[T]{done: make(chan struct{})}
	}
	r := b.last
	r.items = append(r.items, items...)
	r.closed = b.Enough > 0 && len(r.items) >= b.Enough
	b.mu.Unlock()

	if r != before { // its first caller flushes a round
		if before != nil {
			<-before.done
		}
		b.mu.Lock()
		items, r.items, r.closed = r.items, nil, true
		b.mu.Unlock()
		r.err = b.Flush(items)
		close(r.done)
	}
	<-r.done
	return r.err
}
