package store

import (
	"errors"
	"net/url"
	"slices"
	"strings"
	"sync"
	"time"
)

// This file holds the writes that are built before their turn comes, as the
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
	r.ticket, r.deadline = t, deadline
	r.expiry = time.AfterFunc(time.Until(deadline), t.release)
}

// take returns the ticket that was kept and its deadline, or nil if there is none.
func (r *reservation) take() (*ticket, time.Time) {
	r.mu.Lock()
	defer r.mu.Unlock()
	t := r.ticket
	r.ticket = nil
	if t == nil || !r.expiry.Stop() {
		return nil, time.Time{}
	}
	return t, r.deadline
}

// commit commits a transaction that is already built, or returns ErrConflict.
// An empty one ends a reservation: the stale plan needs no replacement.
func (s *Store) commit(t *txn) error {
	if t.err != nil || len(t.writes) == 0 {
		reserved, _ := s.reservation.take()
		reserved.release()
		return t.err
	}
	if err := s.makeRoom(t.share); err != nil {
		return err
	}
	keys := t.lockKeys()
	if len(keys) == 0 {
		return s.send(t)
	}

	held := s.locks.enqueueFirst(keys...)
	reserved, deadline := s.reservation.take()
	reserved.release()
	if err := s.awaitTurn(s.term, held); err != nil {
		return err
	}
	var stale bool
	s.View(func(state *State) { stale = slices.ContainsFunc(t.guards, state.breaks) })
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

// breaks reports whether a guard is on a job's record or schedule that has
// since been written. That spares etcd a commit that is sure to fail.
func (s *State) breaks(g guard) bool {
	family, path, _ := strings.Cut(strings.TrimPrefix(g.key, Prefix), "/")
	if family != "jobs" && family != "schedules" {
		return false
	}
	// The store escaped these segments itself, so they unescape without error.
	namespace, name, _ := strings.Cut(path, "/")
	namespace, _ = url.PathUnescape(namespace)
	name, _ = url.PathUnescape(name)
	job := s.Job(JobKey{Namespace: namespace, Name: name})
	switch {
	case job == nil:
		return false
	case family == "jobs":
		return job.revision != g.revision
	default:
		return job.scheduleRevision != g.revision
	}
}
