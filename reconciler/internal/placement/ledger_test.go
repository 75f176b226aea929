package placement

import (
	"testing"

	"pgregory.net/rapid"

	"muster/internal/testing/property"
)

func TestAnAllocThatWasReleasedForAWhileCanStillBeEvicted(t *testing.T) {
	property.Check(t, func(t *rapid.T) {
		cluster, _ := randomCluster(t)
		req := submit(t, cluster, "web", 1, 500, "")
		ledger := NewLedger(cluster.State)

		for _, n := range cluster.Nodes() {
			before, fitted := ledger.fit(req, n, WithEviction)
			for _, a := range n.Assigned {
				ledger.WhileReleased(a, func() {})
			}

			after, fits := ledger.fit(req, n, WithEviction)
			if fits != fitted || after.cost != before.cost {
				t.Fatalf("on %s, the cost was %v (%t) and is %v (%t)", n.Name, before, fitted, after, fits)
			}
			if ledger.ProtectsVictims()(req) {
				t.Fatalf("an alloc on %s is still protected", n.Name)
			}
		}
	})
}
