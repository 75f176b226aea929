package store

import (
	"context"
	"errors"
	"slices"
	"time"
)

// This file holds the writes that are built from the state when their turn comes.

// ChangeJobContext is ChangeJob for a caller that may go away. If ctx ends
// before the change's turn has come, nothing is written.
func (s *Store) ChangeJobContext(ctx context.Context, build func(*State) (*Change, error)) error {
	return s.updateContext(ctx, func(state *State, t *txn) error {
		c, err := build(state)
		if err == nil {
			c.addTo(t)
		}
		return err
	})
}

// EditNode is EditNodes for one node, and for a caller that may go away.
func (s *Store) EditNode(ctx context.Context, now time.Time, name string, edit NodeEdit) error {
	return s.updateContext(ctx, func(state *State, t *txn) error {
		return state.editNodes(t, now, map[string]NodeEdit{name: edit})
	})
}

// update is updateContext for the leader's own writes.
func (s *Store) update(build func(*State, *txn) error) error {
	return s.updateContext(s.term, build)
}

// updateContext builds a transaction from the state and commits it. The first
// build shows which keys to lock, and is done again if the state has changed by
// the time they are held. A conflict can then come only from a write that takes
// no lock, such as a status. Each means that such a write went through, so the
// loop cannot spin.
func (s *Store) updateContext(ctx context.Context, build func(*State, *txn) error) error {
	var held *ticket
	defer func() { held.release() }()
	var roomFor float64
	for {
		var t txn
		var builtAt int64
		var err error
		s.View(func(state *State) {
			builtAt = state.Revision
			err = build(state, &t)
		})
		if err != nil {
			return err
		}
		if t.err != nil || len(t.writes) == 0 {
			return t.err
		}

		// A full store is slow to say so, and the keys are not held meanwhile.
		if t.share != roomFor {
			if err := s.makeRoom(t.share); err != nil {
				return err
			}
			roomFor = t.share
		}
		if keys := t.lockKeys(); !held.covers(keys) {
			if held != nil {
				// Asking for the old keys too ends the loop even if each build wants others.
				keys = slices.Compact(slices.Sorted(slices.Values(slices.Concat(keys, held.keys))))
				held.release()
			}
			held = s.locks.enqueue(nil, keys...)
			if err := s.awaitTurn(ctx, held); err != nil {
				return err
			}
			if s.revision() != builtAt {
				continue
			}
		}
		if err := s.send(&t); !errors.Is(err, ErrConflict) {
			return err
		}
	}
}
