package control

import "iter"

// window returns the items from position from up to, and not including, position to.
func window[T any](items iter.Seq[T], from, to int) iter.Seq[T] {
	return func(yield func(T) bool) {
		i := 0
		for item := range items {
			if i >= to {
				return
			}
			if i >= from && !yield(item) {
				return
			}
			i++
		}
	}
}

// take returns the first n items, or none if n is negative.
func take[T any](items iter.Seq[T], n int) iter.Seq[T] { return window(items, 0, n) }

func filter[T any](items iter.Seq[T], keep func(T) bool) iter.Seq[T] {
	return func(yield func(T) bool) {
		for item := range items {
			if keep(item) && !yield(item) {
				return
			}
		}
	}
}

func takeWhile[T any](items iter.Seq[T], holds func(T) bool) iter.Seq[T] {
	return func(yield func(T) bool) {
		for item := range items {
			if !holds(item) || !yield(item) {
				return
			}
		}
	}
}

func concat[T any](parts ...iter.Seq[T]) iter.Seq[T] {
	return func(yield func(T) bool) {
		for _, part := range parts {
			for item := range part {
				if !yield(item) {
					return
				}
			}
		}
	}
}

func mapSlice[T, V any](items []T, convert func(T) V) []V {
	converted := make([]V, len(items))
	for i, item := range items {
		converted[i] = convert(item)
	}
	return converted
}

// firstN returns the first n items, or all if there are fewer.
func firstN[T any](items []T, n int) []T { return items[:min(len(items), n)] }
