package placement

import (
	"testing"

	"pgregory.net/rapid"
)

func TestLookingWithoutAnAllocLeavesItOpenToEviction(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		m, _ := randomCluster(t)
		job := submit(t, m, "web", 1, 500, "")
		ask, ledger := NewRequest(job, job.Current(), "g"), NewLedger(m.State)
		for _, n := range m.Nodes() {
			before, fitted := ledger.fit(ask, n, WithEviction)
			for _, a := range n.Live {
				ledger.WhileReleased(a, func() {})
			}
			if after, fits := ledger.fit(ask, n, WithEviction); fits != fitted || after.cost != before.cost || ledger.ProtectsVictims()(ask) {
				t.Fatalf("on %s, the price was %v (%t) and is %v (%t)", n.Name, before, fitted, after, fits)
			}
		}
	})
}
