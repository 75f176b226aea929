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
