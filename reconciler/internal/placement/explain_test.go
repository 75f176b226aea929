package placement

import (
	"testing"
	"time"

	"pgregory.net/rapid"

	"muster/pb"
	"muster/store"
)

func TestWorkIsNotHopelessWhileANodeHasYetToSayWhatItOffers(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		m, _ := randomCluster(t)
		job := submit(t, m, "huge", 1, 100_000, "")
		hopeless := func() bool {
			return NewLedger(m.State).Explain(NewRequest(job, job.Current(), "g"), m.Nodes()).Unsuited
		}
		if !hopeless() {
			t.Fatal("work that is larger than every node has hope")
		}
		must(t, m.EditNodes(time.Unix(1, 0), map[string]store.NodeEdit{"new": func(r *pb.NodeRecord) (string, error) {
			r.Id, r.State, r.Info = "new", pb.NodeRecord_disconnected, &pb.NodeInfo{Address: "127.0.0.1:7460"}
			return "", nil
		}}))
		if hopeless() {
			t.Fatal("a node that has only just joined was ruled out")
		}
	})
}
