package control

import (
	"slices"
	"strconv"
	"testing"

	"muster/internal/auth/caller"
	"muster/internal/testing/expect"
	"muster/pb"
	"muster/store"
)

func TestAResumedReaderGetsAllInBatchesThatEndWithARevision(t *testing.T) {
	const total, perRevision = 2500, 7
	n := unreadEvents{revision: 1000}
	for i := range int64(total) { // by a clock that goes backwards
		revision := 1 + i/perRevision
		record := &pb.Event{Message: strconv.FormatInt(revision, 10)}
		n.events = append(n.events, subjectEvent{Event: store.Event{Event: record, ID: -i, Revision: revision}})
	}
	var sizes []int
	var after int64
	expect.NoError(t, n.send(caller.Caller{}, func(batch *pb.EventBatch) error {
		for _, e := range batch.Events {
			if revision, _ := strconv.ParseInt(e.Message, 10, 64); revision <= after || revision > batch.Revision {
				t.Fatalf("an event of revision %d is in the batch from %d to %d", revision, after, batch.Revision)
			}
		}
		sizes = append(sizes, len(batch.Events))
		after = batch.Revision
		return nil
	}))
	if !slices.Equal(sizes, []int{1001, 1001, 498}) || after != n.revision {
		t.Errorf("the batches held %d events, and ended at %d", sizes, after)
	}
}
