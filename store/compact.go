package store

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
)

const (
	// revisionRetention is how long old revisions stay, for a watch that is catching up.
	revisionRetention = time.Minute
	// maxGrowth is how far the database may grow before old revisions go sooner. So is an eighth of the quota.
	maxGrowth = 64 << 20
)

// compactor holds what a leadership knows of its compactions.
type compactor struct {
	// pausedUntil keeps the revision of an export from being compacted, unless the store is full.
	pausedUntil atomic.Pointer[time.Time]

	mu       sync.Mutex // held during a compaction, and guards the fields below
	revision int64      // of the last compaction
	minInUse int64      // the least that has been in use since
}

func (c *compactor) pauseFor(d time.Duration) { c.pausedUntil.Store(new(time.Now().Add(d))) }

func (c *compactor) paused() bool {
	until := c.pausedUntil.Load()
	return until != nil && until.After(time.Now())
}

// RunCompactor drops old revisions and audit events, by age and by size, until the leadership ends.
func (s *Store) RunCompactor() error {
	tick := time.NewTicker(time.Second)
	defer tick.Stop()

	var secondAgo, minuteAgo int64 // revisions
	minuteBegan := time.Now()
	var due compactionsDue
	for {
		select {
		case <-tick.C:
		case <-s.ctx.Done():
			return context.Cause(s.ctx)
		}
		_ = s.PruneAudit(time.Now()) // The next tick tries again.
		if s.hasGrown() {
			due = dueAfterGrowth
		}

		// A compaction that fails is made up for by the next.
		quiet := s.revision() == secondAgo
		switch {
		case s.compactor.paused():
		case due.ready(quiet):
			due--
			_ = s.compactTo(secondAgo)
		case time.Since(minuteBegan) > revisionRetention:
			_ = s.compactTo(minuteAgo)
			minuteBegan = time.Now()
			minuteAgo = secondAgo
		}
		secondAgo = s.revision()
	}
}

// hasGrown reports whether the database has grown too much since the last compaction.
func (s *Store) hasGrown() bool {
	c := &s.compactor
	c.mu.Lock()
	defer c.mu.Unlock()
	inUse := s.quota.inUse()
	c.minInUse = min(c.minInUse, inUse)
	return inUse-c.minInUse > min(maxGrowth, s.quota.bytes/8)
}

func (s *Store) compactTo(revision int64) error {
	c := &s.compactor
	c.mu.Lock()
	defer c.mu.Unlock()
	if revision <= c.revision {
		return nil
	}
	_, err := s.client.Compact(s.ctx, revision, clientv3.WithCompactPhysical())
	if err != nil && !errors.Is(err, rpctypes.ErrCompacted) {
		return err
	}
	c.revision = revision
	c.minInUse = s.quota.inUse()
	return nil
}

// compactionsDue counts the compactions that are still to be done because the database has grown.
type compactionsDue int

const dueAfterGrowth compactionsDue = 3

// ready reports whether to compact in this second. A compaction leaves that
// second's writes, so the last one waits for a quiet second, when a burst is over.
func (n compactionsDue) ready(quiet bool) bool {
	if n == 1 {
		return quiet
	}
	return n > 0
}
