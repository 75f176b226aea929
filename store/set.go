package store

import (
	"cmp"
	"maps"
	"slices"
)

// Set is a set.
type Set[T comparable] map[T]struct{}

// Add puts v in the set.
func (s Set[T]) Add(v T) { s[v] = struct{}{} }

// with adds v and returns the set, which it makes if s is nil.
func (s Set[T]) with(v T) Set[T] {
	if s == nil {
		s = Set[T]{}
	}
	s.Add(v)
	return s
}

// Has reports whether v is in the set.
func (s Set[T]) Has(v T) bool {
	_, ok := s[v]
	return ok
}

// addMember adds v to the set with that key, which it makes if there is none.
func addMember[K, T comparable](sets map[K]Set[T], key K, v T) {
	if sets[key] == nil {
		sets[key] = Set[T]{}
	}
	sets[key].Add(v)
}

// deleteMember takes v out of the set with that key, and keeps no empty set.
func deleteMember[K, T comparable](sets map[K]Set[T], key K, v T) {
	delete(sets[key], v)
	if len(sets[key]) == 0 {
		delete(sets, key)
	}
}

// addCount adds n to a count, and keeps no zeros.
func addCount[K comparable](counts map[K]int, key K, n int) {
	counts[key] += n
	if counts[key] == 0 {
		delete(counts, key)
	}
}

// setOrDelete sets an entry, or deletes it if the value is nil.
func setOrDelete[K comparable, T any](m map[K]*T, key K, value *T) {
	if value == nil {
		delete(m, key)
	} else {
		m[key] = value
	}
}

// withEntry is setOrDelete for a map that may be nil, as most of its owners never need it.
func withEntry[K comparable, T any](m map[K]*T, key K, value *T) map[K]*T {
	if m == nil {
		m = map[K]*T{}
	}
	setOrDelete(m, key, value)
	return m
}

// appendNew appends v unless the list has it.
func appendNew[T comparable](list []T, v T) []T {
	if slices.Contains(list, v) {
		return list
	}
	return append(list, v)
}

func sortedKeys[K cmp.Ordered, V any](m map[K]V) []K { return slices.Sorted(maps.Keys(m)) }

// lastN returns the last n items, or all if there are fewer.
func lastN[T any](list []T, n int) []T { return list[max(0, len(list)-n):] }
