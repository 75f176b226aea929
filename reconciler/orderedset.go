package reconciler

import (
	"iter"

	"github.com/google/btree"
)

// orderedSet is a set that is walked in order, which makes plans repeatable.
// Its zero value is empty, and an empty one takes no memory.
type orderedSet[T interface{ Compare(T) int }] struct {
	tree *btree.BTreeG[T] // nil while the set is empty
}

func (s *orderedSet[T]) add(v T) {
	if s.tree == nil {
		const degree = 16
		less := func(a, b T) bool { return a.Compare(b) < 0 }
		s.tree = btree.NewWithFreeListG(degree, less, btree.NewFreeListG[T](0))
	}
	s.tree.ReplaceOrInsert(v)
}

func (s *orderedSet[T]) remove(v T) {
	if s.tree == nil {
		return
	}
	s.tree.Delete(v)
	if s.tree.Len() == 0 {
		s.tree = nil
	}
}

// setMember adds v if member is true, and removes it otherwise.
func (s *orderedSet[T]) setMember(v T, member bool) {
	if member {
		s.add(v)
	} else {
		s.remove(v)
	}
}

func (s *orderedSet[T]) has(v T) bool { return s.tree != nil && s.tree.Has(v) }

func (s *orderedSet[T]) len() int {
	if s.tree == nil {
		return 0
	}
	return s.tree.Len()
}

// first returns the lowest element, or false if there is none.
func (s *orderedSet[T]) first() (v T, ok bool) {
	if s.tree == nil {
		return v, false
	}
	return s.tree.Min()
}

// all yields every element.
func (s *orderedSet[T]) all(yield func(T) bool) {
	if s.tree != nil {
		s.tree.Ascend(yield)
	}
}

// from yields the elements that are not before start.
func (s *orderedSet[T]) from(start T) iter.Seq[T] {
	return func(yield func(T) bool) {
		if s.tree != nil {
			s.tree.AscendGreaterOrEqual(start, yield)
		}
	}
}
