package store

import (
	"context"
	"errors"
	"slices"

	"google.golang.org/protobuf/proto"
)

// This file holds the requests that delete a job or a node, and with it the
// record by which their retries would be known. They are remembered in the request log.

// Recall reports whether a request has taken effect, and if so fills in its answer.
func (s *Store) Recall(ctx context.Context, request RequestID, answer proto.Message) (bool, error) {
	if request == "" {
		return false, nil
	}
	held := s.locks.enqueue(nil, clusterEvents)
	if err := s.awaitTurn(ctx, held); err != nil {
		return false, err
	}
	defer held.release()
	return s.recall(request, answer)
}

// recall is Recall for the holder of the cluster's history.
func (s *Store) recall(request RequestID, answer proto.Message) (bool, error) {
	if err := s.loadRequests(); err != nil {
		return false, err
	}
	text, found := s.requests.answers[request]
	if !found {
		return false, nil
	}
	return true, parse([]byte(text), answer)
}

// updateOnce is update for a write to the job or node whose record has that
// key. Either build fills in the answer, or an earlier try of the request has.
func (s *Store) updateOnce(ctx context.Context, key string, request RequestID, answer proto.Message, build func(*State, *txn) error) error {
	held := s.locks.enqueue(nil, slices.Sorted(slices.Values([]string{clusterEvents, key}))...)
	if err := s.awaitTurn(ctx, held); err != nil {
		return err
	}
	defer held.release()
	if found, err := s.recall(request, answer); found || err != nil {
		return err
	}
	for {
		var t txn
		var err error
		s.View(func(state *State) { err = build(state, &t) })
		if err != nil {
			return err
		}
		var remembered []requestEntry
		if request != "" {
			text, err := encode(answer)
			t.err = errors.Join(t.err, err)
			remembered = []requestEntry{{sequence: s.requests.nextSequence(), id: request, answer: text}}
		}
		s.requests.write(&t, remembered)
		if err = s.send(&t); err == nil {
			s.requests.committed(remembered)
		}
		if !errors.Is(err, ErrConflict) {
			return err
		}
	}
}
