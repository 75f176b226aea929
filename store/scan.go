package store

import "iter"

// ScanBatch is how many items Scan visits in one view. A reader may do about as much work in a view of its own.
const ScanBatch = 256

// Item is something that a State holds and may lose: an *Alloc, a *Job, a *Node or a *Run.
type Item interface {
	// exists reports whether the State still holds the item.
	exists() bool
}

// Scan calls visit with each item, inside a view, until it returns false. It
// lets writers in between batches, so it must be called outside any view.
//
// The items are a snapshot or a copy that was taken in an earlier view. Each is
// visited as it is by then, and one that has been deleted is passed over.
func Scan[T Item](m *Mirror, items iter.Seq[T], visit func(*State, T) bool) {
	var batch []T
	more := true
	visitBatch := func(state *State) {
		for _, item := range batch {
			if item.exists() && !visit(state, item) {
				more = false
				return
			}
		}
		batch = batch[:0]
	}

	for item := range items {
		batch = append(batch, item)
		if len(batch) < ScanBatch {
			continue
		}
		m.View(visitBatch)
		if !more {
			return
		}
	}
	if len(batch) > 0 {
		m.View(visitBatch)
	}
}

// ViewWithPauses is View for a reader that ranges over one large map. It calls step after each
// item, which now and then lets writers in. So the state may have changed whenever step returns,
// as it may between two views. Go lets a map change while it is ranged over.
func (m *Mirror) ViewWithPauses(read func(state *State, step func())) {
	steps := 0
	step := func() {
		steps++
		if steps%ScanBatch == 0 {
			m.mu.RUnlock()
			m.mu.RLock() // A writer that waits goes first.
		}
	}
	m.View(func(state *State) { read(state, step) })
}
