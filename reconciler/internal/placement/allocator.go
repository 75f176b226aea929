package placement

import (
	"math/rand/v2"
	"slices"

	"muster/store"
)

// randomTries is how many numbers takeRandom draws before it searches in order.
const randomTries = 16

// pool is the numbers that an allocator chooses from, in ascending order.
type pool struct {
	size int
	// list holds the numbers. If it is nil, they are consecutive and begin at first.
	list  []uint32
	first uint32
}

func rangePool(first uint32, size int) pool { return pool{first: first, size: size} }

func listPool(numbers []uint32) pool { return pool{list: numbers, size: len(numbers)} }

func (p pool) at(i int) uint32 {
	if p.list != nil {
		return p.list[i]
	}
	return p.first + uint32(i)
}

// allocator chooses one alloc's share of a resource that a node hands out by
// number, such as its ports or its cores. It never chooses a number that is in
// use, and never one twice.
type allocator struct {
	pool pool
	// inUse reports whether another alloc on the node holds a number.
	inUse func(number uint32) bool
	// taken holds the numbers that this alloc has so far.
	taken store.Set[uint32]
}

func newAllocator(pool pool, inUse func(number uint32) bool) allocator {
	return allocator{pool: pool, inUse: inUse, taken: store.Set[uint32]{}}
}

func (a *allocator) isFree(number uint32) bool { return !a.taken.Has(number) && !a.inUse(number) }

// take gives the alloc a number that it has asked for, which need not be in the pool.
func (a *allocator) take(number uint32) { a.taken.Add(number) }

// takeNext takes the first free number at or after a position in the pool. It goes up
// if step is +1 and down if it is -1, and wraps around. It reports false if none is free.
func (a *allocator) takeNext(position, step int) (uint32, bool) {
	for range a.pool.size {
		if number := a.pool.at(position); a.isFree(number) {
			a.take(number)
			return number, true
		}
		position = (position + step + a.pool.size) % a.pool.size
	}
	return 0, false
}

// takeRandom takes a random free number, and reports false if none is free. It
// looks for one that is preferred, and after a few draws settles for any.
func (a *allocator) takeRandom(rng *rand.Rand, preferred func(number uint32) bool) (uint32, bool) {
	if a.pool.size == 0 {
		return 0, false
	}

	var position int
	for range randomTries {
		position = int(rng.Uint32N(uint32(a.pool.size)))
		if number := a.pool.at(position); a.isFree(number) && preferred(number) {
			break
		}
	}
	return a.takeNext(position, +1)
}

// takeHighest takes the count highest free numbers, or all if there are fewer, and returns
// them in ascending order.
func (a *allocator) takeHighest(count int) []uint32 {
	var numbers []uint32
	for range count {
		number, ok := a.takeNext(a.pool.size-1, -1)
		if !ok {
			break
		}
		numbers = append(numbers, number)
	}
	slices.Reverse(numbers)
	return numbers
}
