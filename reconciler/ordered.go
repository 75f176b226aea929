package reconciler

import (
	"iter"

	"github.com/google/btree"
)

// ordered is a set that is walked in order, which makes plans repeatable. Its
// zero value is empty, and takes no memory.
type ordered[T interface{ Compare(T) int }] struct{ tree *btree.BTreeG[T] }

func (s *ordered[T]) include(v T, in bool) {
	switch {
	case in && s.tree == nil:
		s.tree = btree.NewWithFreeListG(16, func(a, b T) bool { return a.Compare(b) < 0 }, btree.NewFreeListG[T](0))
		fallthrough
	case in:
		s.tree.ReplaceOrInsert(v)
	case s.tree != nil:
		if s.tree.Delete(v); s.tree.Len() == 0 {
			s.tree = nil
		}
	}
}

func (s *ordered[T]) has(v T) bool { return s.tree != nil && s.tree.Has(v) }

func (s *ordered[T]) len() int {
	if s.tree == nil {
		return 0
	}
	return s.tree.Len()
}

func (s *ordered[T]) first() (v T, ok bool) {
	if s.tree == nil {
		return v, false
	}
	return s.tree.Min()
}

func (s *ordered[T]) all(yield func(T) bool) {
	if s.tree != nil {
		s.tree.Ascend(yield)
	}
}

// from yields the elements that are not before least.
func (s *ordered[T]) from(least T) iter.Seq[T] {
	return func(yield func(T) bool) {
		if s.tree != nil {
			s.tree.AscendGreaterOrEqual(least, yield)
		}
	}
}
