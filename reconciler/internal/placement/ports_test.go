package placement

import (
	"math/rand/v2"
	"slices"
	"testing"
)

func TestBusyPortsAreTakenLast(t *testing.T) {
	ports := newAllocator(rangePool(1, 6), func(port uint32) bool { return port == 2 })
	rng := rand.New(rand.NewPCG(1, 1))
	var taken []uint32
	for range 5 {
		taken = append(taken, takeDynamicPort(ports, []uint32{1, 3, 5}, rng, func(uint32) bool { return true }))
	}
	slices.Sort(taken[:2])
	slices.Sort(taken[2:])
	if !slices.Equal(taken, []uint32{4, 6, 1, 3, 5}) {
		t.Errorf("it took %v", taken)
	}
}
