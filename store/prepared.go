package store

import (
	"errors"
	"slices"
	"sync"
	"time"
)

// This file holds the writes that are built before their keys are locked, as the
// reconciler's plans are.
//
// A plan cannot be built again here, so a steady stream of requests to one of
// its jobs would make it stale every time. A plan therefore goes ahead of the
// requests that wait, and a stale one keeps its jobs locked for the plan that
// replaces it. When that has been committed each job passes to its next
// request, so neither side starves the other.

// reservationTimeout bounds how long requests wait for a stale plan to be replaced.
const reservationTimeout = time.Second

// reservation is the locks that a stale plan has left for the next.
type reservation struct {
	timeout time.Duration

	mu       sync.Mutex // guards the fields below
	ticket   *ticket
	deadline time.Time
	expiry   *time.Timer
}

// keep holds a ticket until the next plan takes it, or until the deadline.
func (r *reservation) keep(t *ticket, deadline time.Time) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.ticket.release()
	r.ticket = t
	r.deadline = deadline
	r.expiry = time.AfterFunc(time.Until(deadline), t.release)
}

// take returns the ticket that was kept and its deadline, or nil if there is none.
func (r *reservation) take() (*ticket, time.Time) {
	r.mu.Lock()
	defer r.mu.Unlock()
	t := r.ticket
	r.ticket = nil
	if t == nil {
		return nil, time.Time{}
	}
	if stopped := r.expiry.Stop(); !stopped {
		return nil, time.Time{} // the timer has released it
	}
	return t, r.deadline
}

// Commit applies changes to different jobs in one transaction, or returns ErrConflict if any is stale.
func (s *Store) Commit(changes ...*Change) error { return s.commitPrepared(txnOf(changes)) }

// commitPrepared commits a transaction that is already built, or returns ErrConflict.
// An empty one ends a reservation, because the stale plan needs no replacement.
func (s *Store) commitPrepared(t *txn) error {
	if t.err != nil || len(t.writes) == 0 {
		reserved, _ := s.reservation.take()
		reserved.release()
		return t.err
	}
	if err := s.makeRoom(t.quotaShare); err != nil {
		return err
	}
	keys := t.lockKeys()
	if len(keys) == 0 {
		return s.send(t)
	}

	held := s.locks.enqueueFirst(keys...)
	reserved, deadline := s.reservation.take()
	reserved.release()
	if err := s.awaitLocks(s.ctx, held); err != nil {
		return err
	}

	var stale bool
	s.View(func(state *State) { stale = slices.ContainsFunc(t.guards, state.knownToFail) })
	err := ErrConflict
	if !stale {
		err = s.send(t)
	}
	if !errors.Is(err, ErrConflict) {
		held.release()
		return err
	}

	// Plans that fail in a row share one deadline.
	if reserved == nil {
		deadline = time.Now().Add(s.reservation.timeout)
	}
	s.reservation.keep(held, deadline)
	return err
}

// knownToFail reports whether the state shows that a guard's key has since been
// written. That spares etcd a commit that is sure to fail.
func (s *State) knownToFail(g guard) bool {
	k, parts, _ := parseKey(g.key)
	if k == nil || k.revision == nil {
		return false
	}
	job := s.Job(parts.job)
	return job != nil && k.revision(job) != g.revision
}
