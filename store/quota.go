package store

import (
	"context"
	"fmt"
	"time"
)

// Muster enforces the quota itself. Past its own quota etcd refuses every put,
// so a full cluster could elect no leader, and could serve no command that makes
// room. Here people are refused first, and then the cluster's own new allocs and
// runs. Nothing is refused that only records what has happened, or stops it.

// quotaShares says how much of the quota may be in use when a record is created, by who asks. Zero is no limit.
type quotaShares struct {
	people  float64
	cluster float64
}

var (
	limitPeople   = quotaShares{people: 1}
	limitEveryone = quotaShares{people: 1, cluster: 1.25}
)

// maxFlushPause is the last and longest of the pauses in which a write waits for
// freed pages to count. They double, so the whole wait is about twice as long.
const maxFlushPause = 128 * time.Millisecond

// quota bounds the database's size. The zero quota is no bound.
type quota struct {
	bytes int64
	inUse func() int64
	flush func()
}

// SetQuota gives the store a quota, in bytes, and must come before any write.
// inUse returns the database's size as of its last flush, and flush forces one.
func (s *Store) SetQuota(bytes int64, inUse func() int64, flush func()) {
	s.quota = quota{bytes: bytes, inUse: inUse, flush: flush}
}

func (q quota) allows(share float64) bool {
	return share == 0 || q.bytes == 0 || float64(q.inUse()) < share*float64(q.bytes)
}

// diskFullError is ErrFull, for a leader whose disk has run out before its quota has.
type diskFullError struct{}

func (diskFullError) Is(target error) bool { return target == ErrFull }

func (diskFullError) Error() string {
	return "the disk of the leader's data directory is full; free some space there, or stop the job that fills it"
}

// makeRoom returns nil if less than that share of the quota is in use. It drops
// all old revisions before it returns ErrFull.
func (s *Store) makeRoom(share float64) error {
	if share != 0 && s.HasDiskRoom != nil && !s.HasDiskRoom() {
		return diskFullError{}
	}
	if s.quota.allows(share) {
		return nil
	}
	if err := s.compactTo(s.revision()); err != nil {
		s.cancel(fmt.Errorf("%w: %w", ErrDeposed, err))
		return context.Cause(s.ctx)
	}

	// Pages count as free only some flushes later, once the readers of their time have finished.
	for pause := time.Millisecond; pause <= maxFlushPause; pause *= 2 {
		s.quota.flush()
		if s.quota.allows(share) {
			return nil
		}
		time.Sleep(pause)
	}
	return ErrFull
}
