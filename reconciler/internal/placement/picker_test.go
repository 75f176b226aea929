package placement

import (
	"math/rand/v2"
	"slices"
	"testing"

	"pgregory.net/rapid"

	"muster/internal/testing/property"
	"muster/store"
)

func TestThePickerAgreesWithANaiveScan(t *testing.T) {
	property.Check(t, func(t *rapid.T) {
		cluster, model := randomCluster(t)
		count := rapid.IntRange(1, 30).Draw(t, "count")
		model.memory = rapid.SampledFrom([]uint32{100, 300, 700}).Draw(t, "memory")
		req := submit(t, cluster, "web", count, model.memory, model.drawRules(t))
		ledger := NewLedger(cluster.State)
		picker := ledger.Picker(req)

		// The copies are shared among the racks that have room at first. They are shared anew
		// once room must be made.
		racks := countRacks(model.nodesThatFit(0))
		evicting := false

		for range count {
			avoid := rapid.SampledFrom([]string{"", "", "n0", "n1"}).Draw(t, "avoid")
			spot, fits := picker.Pick(avoid)

			possible := model.nodesThatFit(defaultPriority - priorityGap)
			if fits != (len(possible) > 0) {
				t.Fatalf("the picker finds a spot: %t; %d nodes could take it", fits, len(possible))
			}
			if !fits {
				return
			}

			switch {
			case len(model.nodesThatFit(0)) > 0:
				checkBestFreeNode(t, model, spot, avoid, float64(count)/float64(racks))
			case !evicting:
				evicting = true
				racks = countRacks(possible)
			}
			checkVictims(t, model, spot)

			ledger.Reserve(req, spot, rand.New(rand.NewPCG(1, 2)))
			model.reserve(spot)
		}
	})
}

// checkBestFreeNode checks that a spot evicts nothing, and that no node with room is better.
func checkBestFreeNode(t *rapid.T, m *model, spot Spot, avoid string, rackTarget float64) {
	candidates := m.nodesThatFit(0)
	if len(candidates) > 1 {
		candidates = slices.DeleteFunc(candidates, func(n *store.Node) bool { return n.Name == avoid })
	}

	compare := func(a, b *store.Node) int { return m.compare(a, b, rackTarget) }
	best := slices.MinFunc(candidates, compare)
	if len(spot.Evict) > 0 || !slices.Contains(candidates, spot.Node) || compare(best, spot.Node) < 0 {
		t.Fatalf("the picker takes %s and evicts %d; the best is %s", spot.Node.Name, len(spot.Evict), best.Name)
	}
}

// checkVictims checks that a spot's victims make room, that each is needed, and that no node would
// do with lower priorities.
func checkVictims(t *rapid.T, m *model, spot Spot) {
	if !m.fits(spot.Node, func(a modelAlloc) bool { return evicts(spot, a) }) {
		t.Fatalf("the alloc does not fit on %s", spot.Node.Name)
	}

	for _, victim := range spot.Evict {
		if m.fits(spot.Node, func(a modelAlloc) bool { return evicts(spot, a) && a.id != victim.ID }) {
			t.Fatalf("%s need not be evicted", victim.ID)
		}
		priority := victim.Priority()
		if priority > defaultPriority-priorityGap || len(m.nodesThatFit(uint32(priority-1))) > 0 {
			t.Fatalf("%s is evicted with the priority %d", victim.ID, priority)
		}
	}
}
