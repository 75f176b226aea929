// Package groupcommit lets concurrent callers share a slow operation, such as a
// commit or an fsync. There is no timer: a lone caller goes at once, and those
// that arrive while it is busy go together next.
package groupcommit

import "sync"

// Batcher gathers the items of concurrent callers into batches. It has no
// goroutine: the first caller of each batch flushes it.
type Batcher[T any] struct {
	// Flush handles one batch. Its calls run one at a time, in the batches' order.
	Flush func([]T) error
	// FullAt is the number of items at which a batch takes no more callers, or
	// zero for no limit. One caller's items are never split, so a batch may hold more.
	FullAt int

	mu     sync.Mutex // guards newest, and the items and closed of each batch
	newest *batch[T]
}

type batch[T any] struct {
	items  []T
	closed bool          // it takes no more items
	done   chan struct{} // closed once it has been flushed, and err is set
	err    error
}

// Do adds items to a batch that has yet to be flushed. It waits until that batch
// has been, and returns the error of the whole batch.
func (b *Batcher[T]) Do(items ...T) error {
	b.mu.Lock()
	previous := b.newest
	first := previous == nil || previous.closed
	if first {
		b.newest = &batch[T]{done: make(chan struct{})}
	}
	current := b.newest
	current.items = append(current.items, items...)
	current.closed = b.FullAt > 0 && len(current.items) >= b.FullAt
	b.mu.Unlock()

	if first {
		b.flushAfter(previous, current)
	}
	<-current.done
	return current.err
}

// flushAfter flushes current once previous is done. Until then, other callers can join it.
func (b *Batcher[T]) flushAfter(previous, current *batch[T]) {
	if previous != nil {
		<-previous.done
	}
	b.mu.Lock()
	items := current.items
	current.items = nil // b.newest may keep the batch for a long time.
	current.closed = true
	b.mu.Unlock()

	current.err = b.Flush(items)
	close(current.done)
}
