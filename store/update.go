package store

import (
	"context"
	"errors"
	"slices"
)

// This file holds the writes that are built from the state with their keys locked.

// buildFunc adds a write to a transaction. It is called inside a view, and perhaps more than once.
type buildFunc func(*State, *txn) error

// ChangeJob commits the change that build makes, and builds it again if the
// job changed in between.
func (s *Store) ChangeJob(build func(*State) (*Change, error)) error {
	return s.ChangeJobContext(s.ctx, build)
}

// ChangeJobContext is ChangeJob for a caller that may go away. If ctx ends
// while the change waits for its job's lock, nothing is written.
func (s *Store) ChangeJobContext(ctx context.Context, build func(*State) (*Change, error)) error {
	return s.update(ctx, buildChange(build))
}

func buildChange(build func(*State) (*Change, error)) buildFunc {
	return func(state *State, t *txn) error {
		c, err := build(state)
		if err != nil {
			return err
		}
		c.addTo(t)
		return nil
	}
}

// update builds a transaction from the state and commits it. The first build
// shows which keys to lock, and is done again if the state has changed by the
// time they are held. A conflict can then come only from a write that takes no
// lock, such as a status. Each means that such a write went through, so the loop
// cannot spin.
func (s *Store) update(ctx context.Context, build buildFunc) error {
	var held *ticket
	defer func() { held.release() }()
	var checkedShare float64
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

		// A full store is slow to say so, so this comes before the keys are locked.
		if t.quotaShare != checkedShare {
			if err := s.makeRoom(t.quotaShare); err != nil {
				return err
			}
			checkedShare = t.quotaShare
		}

		if keys := t.lockKeys(); !held.covers(keys) {
			if held != nil {
				// Asking for the old keys too ends the loop even if each build wants others.
				keys = append(keys, held.keys...)
				slices.Sort(keys)
				keys = slices.Compact(keys)
				held.release()
			}
			held = s.locks.enqueue(nil, keys...)
			if err := s.awaitLocks(ctx, held); err != nil {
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
