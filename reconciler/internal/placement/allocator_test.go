package placement

import (
	"math/rand/v2"
	"slices"
	"testing"

	"pgregory.net/rapid"

	"muster/internal/testing/property"
	"muster/pb"
)

func among(numbers ...uint32) func(uint32) bool {
	return func(number uint32) bool { return slices.Contains(numbers, number) }
}

func TestTakeHighest(t *testing.T) {
	tests := []struct {
		name  string
		pool  pool
		inUse []uint32
		count int
		want  []uint32
	}{
		{"from a range", rangePool(10, 4), nil, 2, []uint32{12, 13}},
		{"from a list with gaps", listPool([]uint32{0, 2, 8, 9}), nil, 3, []uint32{2, 8, 9}},
		{"around those in use", listPool([]uint32{0, 1, 2, 3}), []uint32{1, 3}, 2, []uint32{0, 2}},
		{"more than are free", listPool([]uint32{0, 1, 2}), []uint32{1}, 3, []uint32{0, 2}},
		{"none", rangePool(10, 4), nil, 0, nil},
		{"from an empty pool", listPool(nil), nil, 1, nil},
	}
	for _, test := range tests {
		t.Run(test.name, func(t *testing.T) {
			a := newAllocator(test.pool, among(test.inUse...))
			got := a.takeHighest(test.count)
			if !slices.Equal(got, test.want) {
				t.Errorf("got %v, want %v", got, test.want)
			}
		})
	}
}

func TestTakeNextWrapsAround(t *testing.T) {
	for step, want := range map[int][]uint32{+1: {13, 10, 11}, -1: {11, 10, 13}} {
		a := newAllocator(rangePool(10, 4), among(12))
		var got []uint32
		for range want {
			number, _ := a.takeNext(2, step)
			got = append(got, number)
		}
		if !slices.Equal(got, want) {
			t.Errorf("with a step of %d it took %v, want %v", step, got, want)
		}
	}
}

func TestTakeRandomTakesAPreferredNumberWhenThereAreMany(t *testing.T) {
	a := newAllocator(rangePool(0, 1000), among())
	rng := rand.New(rand.NewPCG(1, 2))
	even := func(number uint32) bool { return number%2 == 0 }
	for range 50 {
		number, ok := a.takeRandom(rng, even)
		if !ok || !even(number) {
			t.Fatalf("it took %d (%t)", number, ok)
		}
	}
}

// Plans are repeatable only if a choice follows from the seed: it is the first draw
// that is free and preferred.
func TestTakeRandomFollowsFromItsSeed(t *testing.T) {
	draws := rand.New(rand.NewPCG(1, 2))
	draw := func() uint32 { return pb.FirstDynamicPort + draws.Uint32N(pb.DynamicPorts) }
	inUse := draw()
	notPreferred := draw()
	want := draw()

	a := newAllocator(rangePool(pb.FirstDynamicPort, pb.DynamicPorts), among(inUse))
	got, _ := a.takeRandom(rand.New(rand.NewPCG(1, 2)), func(number uint32) bool { return number != notPreferred })
	if got != want {
		t.Errorf("it took %d, want %d", got, want)
	}
}

func TestAnAllocatorHandsOutEachFreeNumberExactlyOnce(t *testing.T) {
	property.Check(t, func(t *rapid.T) {
		someNumbers := rapid.SliceOfDistinct(rapid.Uint32Range(0, 40), rapid.ID)
		numbers := slices.Sorted(slices.Values(someNumbers.Draw(t, "pool")))
		inUse := among(someNumbers.Draw(t, "in use")...)
		preferred := among(someNumbers.Draw(t, "preferred")...)
		askedFor := someNumbers.Draw(t, "asked for")
		rng := rand.New(rand.NewPCG(rapid.Uint64().Draw(t, "seed"), 0))

		a := newAllocator(listPool(numbers), inUse)
		for _, number := range askedFor {
			a.take(number)
		}
		got := a.takeHighest(rapid.IntRange(0, 3).Draw(t, "highest"))
		for range len(numbers) + 1 {
			number, ok := a.takeRandom(rng, preferred)
			if ok {
				got = append(got, number)
			}
		}

		slices.Sort(got)
		want := slices.DeleteFunc(slices.Clone(numbers), func(n uint32) bool { return inUse(n) || slices.Contains(askedFor, n) })
		if !slices.Equal(got, want) {
			t.Fatalf("it handed out %v, want %v", got, want)
		}
	})
}
