package reconciler

import (
	"testing"

	"muster/store"
)

// A plan's notes follow its commit, so a status can be read between the two.
func TestPerNodeWorkThatHasJustBeenPlacedNoLongerWaits(t *testing.T) {
	for _, kind := range []string{"system", "sysbatch"} {
		t.Run(kind, func(t *testing.T) {
			tc := newTestCluster(t)
			tc.join("a", 1000, "dc1", nil)
			tc.join("unsuited", 1000, "dc2", nil)
			tc.Note(store.NoteOnline(false, "a"))

			j := simpleJob("each", 1)
			j.kind = kind
			j.jobHCL = `datacenters = ["dc1"]`
			tc.mustSubmit(j)
			tc.reconcile()
			job := tc.Job(keyOf("each"))
			if waiting := Explain(tc.State, job); len(waiting) != 1 || waiting[0].Unsuited {
				t.Fatalf("while its node has no session, the job waits for %v", waiting)
			}

			tc.Note(store.NoteOnline(true, "a"))
			tc.must(tc.Commit(tc.plan().Changes...))
			if waiting := Explain(tc.State, job); job.LiveCount() != 1 || len(waiting) > 0 {
				t.Errorf("with %d live allocs, the job waits for %v", job.LiveCount(), waiting)
			}
		})
	}
}
