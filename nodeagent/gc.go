package nodeagent

import (
	"context"
	"log/slog"
	"slices"
	"sync"
	"time"

	"github.com/jonboulle/clockwork"

	"muster/internal/base/groupcommit"
	"muster/nodeagent/internal/allocdir"
	"muster/nodeagent/internal/driver"
	"muster/nodeagent/internal/logarchive"
	"muster/pb"
)

const (
	// maxEndedAllocs bounds the ended allocs whose files a node keeps. An alloc's files
	// also go when the cluster collects its record. Its logs then move to the archive.
	maxEndedAllocs = 1000
	// gcInterval spaces the collector's passes. Each costs as much as there are allocs, and none is urgent.
	gcInterval = 200 * time.Millisecond
	// gcYieldLimit is how long a pass gives way to starting tasks. It must keep up, however many start.
	gcYieldLimit = time.Second
)

// collector removes the files and records of ended allocs. It runs apart from the
// session, so that a large directory holds nothing up.
type collector struct {
	dataDir string
	allocs  *allocSet
	drivers *driver.Set
	archive *logarchive.Archive
	starts  *groupcommit.PriorityGate
	clock   clockwork.Clock
	log     *slog.Logger

	reclaims chan chan<- *pb.Reclaimed // takes the requests of reclaim, each with the channel for its answer
	archived chan struct{}             // receives when the archive may have grown
	// removing is held from the choice of allocs to remove until their records are dropped, and while the archive is changed.
	removing sync.Mutex
}

func (a *agent) newCollector(starts *groupcommit.PriorityGate) *collector {
	return &collector{
		dataDir:  a.DataDir,
		allocs:   a.allocs,
		drivers:  a.drivers,
		archive:  logarchive.New(a.DataDir),
		archived: make(chan struct{}, 1),
		starts:   starts,
		clock:    a.Clock,
		log:      a.Log,
		reclaims: make(chan chan<- *pb.Reclaimed),
	}
}

func (c *collector) run(ctx context.Context) {
	for {
		select {
		case <-c.allocs.collectable:
		case <-ctx.Done():
			return
		}
		c.starts.Yield()
		c.collect(ctx)
		sleep(ctx, c.clock, gcInterval)
	}
}

func (c *collector) collect(ctx context.Context) {
	c.removing.Lock()
	defer c.removing.Unlock()

	c.linkLogs()
	began := c.clock.Now()
	expired := c.allocs.expired()
	for id, status := range expired {
		if c.clock.Since(began) < gcYieldLimit {
			c.starts.Yield()
		}
		c.archiveLogs(id)
		if err := c.remove(ctx, id, status); err != nil {
			c.log.Warn("cannot remove an alloc's files", "alloc", id, "error", err)
		}
	}
	if err := c.allocs.drop(expired); err != nil {
		c.log.Warn("cannot drop the records of ended allocs", "error", err)
	}
	if len(expired) > 0 {
		c.boundArchive()
	}
}

// remove removes the files of an alloc that has ended with that status, and the drivers' records of its tasks.
func (c *collector) remove(ctx context.Context, id string, status *pb.Status) error {
	if log := c.allocs.logOf(id); log != nil {
		c.archive.Unlink(log)
	}
	err := allocdir.For(c.dataDir, id).Remove()
	driverCtx, cancel := context.WithTimeout(ctx, driverTimeout)
	defer cancel()
	for _, task := range status.GetTasks() {
		if err := c.drivers.Forget(driverCtx, &pb.TaskRef{Alloc: id, Task: task.Name}); err != nil && ctx.Err() == nil {
			c.log.Warn("cannot drop the driver's record of a task", "alloc", id, "task", task.Name, "error", err)
		}
	}
	return err
}

// isGarbage reports whether an alloc has ended and left the set. One that is still in
// the set must be remembered, or the next full set would start it again.
func (e *allocEntry) isGarbage() bool {
	outOfSet := e.held.Released || e.held.Orphan
	return e.runner == nil && outOfSet
}

// expired returns the last status of each alloc whose files are to go.
func (s *allocSet) expired() map[string]*pb.Status {
	s.mu.Lock()
	defer s.mu.Unlock()

	var garbage []*allocEntry
	for _, entry := range s.allocs {
		if entry.isGarbage() {
			garbage = append(garbage, entry)
		}
	}
	placedAt := func(e *allocEntry) time.Time { return e.held.Assignment.Placed.Time.AsTime() }
	newestFirst := func(a, b *allocEntry) int { return placedAt(b).Compare(placedAt(a)) }
	slices.SortFunc(garbage, newestFirst)

	expired := map[string]*pb.Status{}
	for i, entry := range garbage {
		if entry.readers == 0 && (i >= maxEndedAllocs || entry.held.Forgotten) {
			entry.expired = true
			expired[entry.held.Assignment.Alloc] = entry.status
		}
	}
	return expired
}

// drop forgets allocs whose files are gone, except any that a restore has brought back into the set meanwhile.
func (s *allocSet) drop(expired map[string]*pb.Status) error {
	s.writeMu.Lock()
	defer s.writeMu.Unlock()

	var dropped []string
	s.mu.Lock()
	for id := range expired {
		if s.allocs[id].isGarbage() {
			delete(s.allocs, id)
			dropped = append(dropped, id)
		}
	}
	s.mu.Unlock()
	return s.records.deleteAllocs(dropped)
}
