package store

import (
	"iter"
	"sync"

	"github.com/google/btree"
)

// indexDegree makes a node of a tree of pointers about half a kilobyte, which
// is what a write copies at each level after a snapshot.
const indexDegree = 32

// index is an ordered set. A nil index is empty, and may be read.
//
// The order of an item must not change while it is in the index. Its sequences
// are snapshots: they are taken inside a view, in constant time, and may be
// ranged over after it, because the tree copies a shared node before it writes to it.
type index[T any] struct {
	tree *btree.BTreeG[T]
	// cloning is needed because a clone writes to the tree's header, and readers share the mirror's lock.
	cloning sync.Mutex
}

func newIndex[T any](compare func(a, b T) int) *index[T] {
	less := func(a, b T) bool { return compare(a, b) < 0 }
	// There is an index for each job and node, so none keeps spare nodes.
	return &index[T]{tree: btree.NewWithFreeListG(indexDegree, less, btree.NewFreeListG[T](0))}
}

// put adds an item, in place of any that compares equal.
func (x *index[T]) put(item T) { x.tree.ReplaceOrInsert(item) }

func (x *index[T]) delete(item T) { x.tree.Delete(item) }

// set puts or deletes an item.
func (x *index[T]) set(item T, present bool) {
	if present {
		x.put(item)
	} else {
		x.delete(item)
	}
}

// setSparse is set for one of many indexes that are mostly empty. It returns
// the index to keep, which is nil whenever it is empty.
func setSparse[T any](x *index[T], compare func(a, b T) int, item T, present bool) *index[T] {
	if x == nil {
		x = newIndex(compare)
	}
	x.set(item, present)
	if x.len() == 0 {
		return nil
	}
	return x
}

func (x *index[T]) len() int {
	if x == nil {
		return 0
	}
	return x.tree.Len()
}

// ascend visits the items in order until visit returns false. It takes no snapshot, so it belongs in a view.
func (x *index[T]) ascend(visit func(T) bool) { x.tree.Ascend(visit) }

// all returns a snapshot of every item. Ranging over it compares nothing.
func (x *index[T]) all() iter.Seq[T] {
	if x == nil {
		return func(func(T) bool) {}
	}
	tree := x.clone()
	return func(yield func(T) bool) { tree.Ascend(yield) }
}

// from returns a snapshot of the items that are not before first. Ranging over
// it compares items outside any view, so their order must be by fields that never change.
func (x *index[T]) from(first T) iter.Seq[T] {
	if x == nil {
		return func(func(T) bool) {}
	}
	tree := x.clone()
	return func(yield func(T) bool) { tree.AscendGreaterOrEqual(first, yield) }
}

// collect returns the items from first on, for as long as belongs holds. It takes no snapshot.
func (x *index[T]) collect(first T, belongs func(T) bool) []T {
	var items []T
	x.tree.AscendGreaterOrEqual(first, func(item T) bool {
		if !belongs(item) {
			return false
		}
		items = append(items, item)
		return true
	})
	return items
}

func (x *index[T]) clone() *btree.BTreeG[T] {
	x.cloning.Lock()
	defer x.cloning.Unlock()
	return x.tree.Clone()
}
