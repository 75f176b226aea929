package store

import (
	"context"
	"errors"
	"slices"

	"google.golang.org/protobuf/proto"
)

// This file holds the requests that delete a job or a node, and with it the record
// by which their retries would be known. They are remembered in the request log.

// LookupRequest reports whether a request has taken effect, and if so fills in its answer.
func (s *Store) LookupRequest(ctx context.Context, request RequestID, answer proto.Message) (bool, error) {
	if request == "" {
		return false, nil
	}
	held := s.locks.enqueue(nil, clusterHistoryLock)
	if err := s.awaitLocks(ctx, held); err != nil {
		return false, err
	}
	defer held.release()

	if err := s.loadRequests(); err != nil {
		return false, err
	}
	return s.requests.lookup(request, answer)
}

// updateOnce is update for a write to the job or node whose record has that
// key. Either build fills in the answer, or an earlier try of the request has.
func (s *Store) updateOnce(ctx context.Context, key string, request RequestID, answer proto.Message, build buildFunc) error {
	keys := []string{clusterHistoryLock, key}
	slices.Sort(keys)
	held := s.locks.enqueue(nil, keys...)
	if err := s.awaitLocks(ctx, held); err != nil {
		return err
	}
	defer held.release()

	if err := s.loadRequests(); err != nil {
		return err
	}
	if found, err := s.requests.lookup(request, answer); found {
		return err
	}

	for {
		var t txn
		var err error
		s.View(func(state *State) { err = build(state, &t) })
		if err != nil {
			return err
		}
		added := s.requests.appendEntry(&t, nil, request, answer)
		s.requests.write(&t, added)

		err = s.send(&t)
		if err == nil {
			s.requests.committed(added)
		}
		if !errors.Is(err, ErrConflict) {
			return err
		}
	}
}
