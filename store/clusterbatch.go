package store

import (
	"context"
	"iter"

	"google.golang.org/protobuf/proto"

	"muster/pb"
)

// clusterBatch is one transaction of writes to variables and tokens. They
// all queue for one key, whichever variable or token they are about.
type clusterBatch struct {
	state *State
	log   *requestLog
	txn   txn
	size  int // of the records that it has handled

	droppedExpired bool // the batch has looked for expired tokens

	// These are what the batch has changed so far. Nil is a deletion.
	variables map[VariableKey][]VariableVersion
	tokens    map[string]*pb.TokenRecord
	requests  []requestEntry
}

// clusterWrite is one request for a clusterBatch, with its outcome.
type clusterWrite struct {
	// apply adds the write to the batch, or returns an error and adds nothing.
	apply func(*clusterBatch) error
	err   error
}

// writeCluster calls apply, perhaps more than once and from another goroutine,
// and commits the batch. If ctx ends while it waits, nothing is written.
func (s *Store) writeCluster(ctx context.Context, apply func(*clusterBatch) error) error {
	w := &clusterWrite{apply: apply}
	if err := commitInBatch(ctx, s, clusterHistoryLock, w, s.commitClusterBatch); err != nil {
		return err
	}
	return w.err
}

func (s *Store) commitClusterBatch(writes iter.Seq[*clusterWrite]) (wrote bool, err error) {
	if err := s.loadRequests(); err != nil {
		return false, err
	}
	b := &clusterBatch{
		log:       s.requests,
		variables: map[VariableKey][]VariableVersion{},
		tokens:    map[string]*pb.TokenRecord{},
	}
	s.View(func(state *State) {
		b.state = state
		for w := range writes {
			w.err = w.apply(b)
			if b.size >= maxBatchBytes {
				break
			}
		}
		b.writeVariables()
		b.writeTokens()
	})

	s.requests.write(&b.txn, b.requests)
	if err := s.send(&b.txn); err != nil {
		return false, err
	}
	s.requests.committed(b.requests)
	return len(b.txn.writes) > 0, nil
}

// lookup reports whether a request has taken effect, in this batch or before
// it, and if so fills in the answer that was remembered.
func (b *clusterBatch) lookup(id RequestID, answer proto.Message) (found bool, err error) {
	for _, e := range b.requests {
		if e.id == id {
			return true, unmarshal([]byte(e.answer), answer)
		}
	}
	return b.log.lookup(id, answer)
}

// remember records that a request takes effect in this batch. The answer is stored as it is, so it must hold no secret.
func (b *clusterBatch) remember(id RequestID, answer proto.Message) {
	b.requests = b.log.appendEntry(&b.txn, b.requests, id, answer)
}
