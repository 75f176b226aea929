package store

import (
	"context"
	"errors"
	"iter"
)

// A batch stays far below MaxTxnOps and MaxTxnBytes.
const (
	// maxBatchRequests is far fewer than the cluster's history holds, so that a
	// batch never pushes out its own events.
	maxBatchRequests = 100
	// maxBatchBytes is the size of its records at which a batch takes no more
	// requests. As JSON they can be six times as large.
	maxBatchBytes = 512 << 10
)

// errBatchPanicked is what the other callers get if the one that runs their batch panics.
var errBatchPanicked = errors.New("a request that shared this one's transaction failed with a bug; see the leader's log")

// batchResult is how a batch's commit went. The other fields are set before done is closed.
type batchResult struct {
	done  chan struct{}
	wrote bool
	err   error
}

// batchFunc builds one transaction from requests and commits it, with their
// key locked. It handles each request that it takes from the sequence, and stops
// when the transaction is large enough. It leaves each request's own outcome in
// that request, and returns only an error that is common to all.
type batchFunc[R any] func(requests iter.Seq[R]) (wrote bool, err error)

// commitInBatch commits a request together with the others of its type that
// wait for the same key. There is no timer and no goroutine: the caller that gets
// the lock does the work for those behind it, so a lone caller goes at once.
func commitInBatch[R any](ctx context.Context, s *Store, key string, request R, commit batchFunc[R]) error {
	for {
		t := s.locks.enqueue(request, key)
		err := s.awaitLocks(ctx, t)
		result := t.batch // set if another caller has taken the request into its batch
		switch {
		case result != nil:
			// Another caller is using the request, so this waits even if ctx has ended.
			<-result.done
		case err != nil:
			return err
		default:
			result = runBatch(t, request, commit)
		}

		switch {
		case errors.Is(result.err, ErrConflict):
			continue
		case result.err == nil && !result.wrote:
			// With no write to prove it, the outcome may be that of a deposed leader.
			return s.ConfirmLeadership(ctx)
		}
		return result.err
	}
}

// runBatch commits the request of a ticket that holds its key, and those that wait behind it.
func runBatch[R any](holder *ticket, first R, commit batchFunc[R]) *batchResult {
	result := &batchResult{done: make(chan struct{}), err: errBatchPanicked}
	defer close(result.done)
	defer holder.release()

	requests := func(yield func(R) bool) {
		if !yield(first) {
			return
		}
		for range maxBatchRequests - 1 {
			next, found := takeWaiting[R](holder.table, holder.keys[0], result)
			if !found || !yield(next) {
				return
			}
		}
	}
	result.wrote, result.err = commit(requests)
	return result
}
