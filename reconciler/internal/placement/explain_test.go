package placement

import (
	"testing"

	"pgregory.net/rapid"

	"muster/internal/testing/property"
	"muster/pb"
)

func TestWorkIsNotUnsuitedWhileANodeHasYetToSayWhatItOffers(t *testing.T) {
	property.Check(t, func(t *rapid.T) {
		cluster, _ := randomCluster(t)
		req := submit(t, cluster, "huge", 1, 100_000, "")
		unsuited := func() bool { return NewLedger(cluster.State).Explain(req, cluster.Nodes()).Unsuited }
		if !unsuited() {
			t.Fatal("work that is larger than every node is said to suit one")
		}

		addNode(t, cluster, "new", pb.NodeRecord_disconnected, false, &pb.NodeInfo{Address: "127.0.0.1:7460"})
		if unsuited() {
			t.Fatal("a node that has only just joined was ruled out")
		}
	})
}
