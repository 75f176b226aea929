package nodeagent

import (
	"context"
	"slices"
	"strings"
	"time"

	"google.golang.org/grpc"

	"muster/internal/base/diskroom"
	"muster/internal/base/loop"
	"muster/nodeagent/internal/allocdir"
	"muster/nodeagent/internal/logarchive"
	"muster/nodeagent/internal/tasklog"
	"muster/pb"
)

// This file keeps logs after the rest of their allocs' files have gone, and removes them in their turn.

const (
	// The archive takes at most one part in archiveShare of its disk's bytes and inodes, and holds at most maxArchivedAllocs.
	archiveShare      = 10
	maxArchivedAllocs = 10_000

	// policyRetry is the wait after a leader has not answered for the archive.
	policyRetry = 5 * time.Second
)

// linkLogs files the logs of new allocs under their jobs. The caller holds c.removing.
func (c *collector) linkLogs() {
	for _, log := range c.allocs.takeUnlinked() {
		dir := allocdir.For(c.dataDir, log.Alloc).Logs()
		if silent := !c.allocs.isLive(log.Alloc) && len(tasklog.List(dir)) == 0; silent {
			continue
		}
		if err := c.archive.Link(log, dir); err != nil && !diskroom.IsNoRoom(err) {
			c.log.Warn("cannot file an alloc's logs under its job", "alloc", log.Alloc, "error", err)
		}
	}
}

// archiveLogs moves an ended alloc's logs out of its directory. The caller holds c.removing.
func (c *collector) archiveLogs(id string) {
	log := c.allocs.logOf(id)
	if log == nil {
		return
	}
	if err := c.archive.Keep(log, allocdir.For(c.dataDir, id).Logs()); err != nil {
		c.log.Warn("cannot keep an ended alloc's logs", "alloc", id, "error", err)
	}
}

// boundArchive keeps the archive within its share of the disk. The caller holds c.removing.
func (c *collector) boundArchive() {
	space, err := diskroom.SpaceAt(c.dataDir)
	if err != nil {
		return
	}
	c.archive.ShedWhile(logarchive.Allocs, func(total int64) bool { return total > maxArchivedAllocs })
	c.archive.ShedWhile(logarchive.Bytes, func(total int64) bool { return total > space.Bytes/archiveShare })
	c.archive.ShedWhile(logarchive.Inodes, func(total int64) bool { return space.Inodes > 0 && total > space.Inodes/archiveShare })
	loop.Notify(c.archived)
}

// shedLogsWhile removes archived logs for as long as the disk is short.
func (c *collector) shedLogsWhile(short func() bool) {
	if c.archive.IsEmpty() {
		return
	}
	c.removing.Lock()
	defer c.removing.Unlock()
	c.archive.ShedWhile(logarchive.Bytes, func(int64) bool { return short() })
}

// expireLogs removes the archived logs that are too old, or whose jobs have been purged. Only
// the leader knows either, so nothing expires without one. An empty archive costs nothing.
func (c *collector) expireLogs(ctx context.Context, leader func(context.Context) (*grpc.ClientConn, error)) {
	for {
		if logs := c.archive.List(); len(logs) > 0 {
			if !loop.Sleep(ctx, c.applyLogPolicy(ctx, leader, logs)) {
				return
			}
			continue
		}
		select {
		case <-c.archived:
		case <-ctx.Done():
			return
		}
	}
}

// applyLogPolicy returns how long to wait before the next call.
func (c *collector) applyLogPolicy(
	ctx context.Context, leader func(context.Context) (*grpc.ClientConn, error), logs []*pb.AllocLog,
) time.Duration {
	jobs := map[string]*pb.JobRef{}
	for _, log := range logs {
		jobs[log.Placed.GetJobId()] = &pb.JobRef{Namespace: log.Namespace, Name: log.Job}
	}
	conn, err := leader(ctx)
	if err != nil {
		return policyRetry
	}
	policy, err := pb.NewDispatcherClient(conn).GetLogPolicy(ctx, &pb.LogPolicyRequest{Jobs: jobs})
	if err != nil {
		return policyRetry
	}

	c.removing.Lock()
	defer c.removing.Unlock()
	c.archive.RemoveFunc(func(log *pb.AllocLog) bool {
		tooOld := c.clock.Since(log.Ended.AsTime()) > policy.Retention.AsDuration()
		return tooOld || slices.Contains(policy.PurgedJobs, log.Placed.GetJobId())
	})
	return policy.AskAgainIn.AsDuration()
}

// listLogs answers a query with the ended allocs that have logs here, archived or not.
func (c *collector) listLogs(query *pb.LogQuery) (found []*pb.AllocLog) {
	// An alloc is in the archive before it leaves the set, so in this order none is missed.
	logs := c.allocs.endedLogs()
	for _, log := range c.archive.List() {
		logs[log.Alloc] = log
	}
	for _, log := range logs {
		hasID := strings.HasPrefix(log.Alloc, query.IdPrefix) || strings.HasPrefix(log.Placed.GetRun(), query.IdPrefix)
		if hasID && (query.JobId == "" || query.JobId == log.Placed.GetJobId()) {
			found = append(found, log)
		}
	}
	return found
}

// pinLogs keeps an alloc's logs where they are until unpin is called, unless the disk is short.
func (c *collector) pinLogs(id string) (unpin func()) {
	unpin, mayBeMoving := c.allocs.pin(id)
	if mayBeMoving {
		c.removing.Lock()
		defer c.removing.Unlock()
	}
	return unpin
}

// pin keeps an alloc out of what expired returns, and reports whether that has returned it already.
func (s *allocSet) pin(id string) (unpin func(), expired bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	entry := s.allocs[id]
	if entry == nil {
		return func() {}, false
	}
	entry.readers++
	return func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		entry.readers--
		if entry.isGarbage() {
			loop.Notify(s.collectable)
		}
	}, entry.expired
}

// jobNames returns the namespace and the name of an alloc's job. They are
// empty if it left the set under an earlier release. The caller holds s.mu.
func (s *allocSet) jobNames(held *pb.HeldAlloc) (namespace, name string) {
	if spec := s.specs[versionOf(held.Assignment)]; spec != nil {
		return spec.Namespace, spec.Name
	}
	return held.Namespace, held.Job
}

// describeLog returns nil if the alloc's job is not known. The caller holds s.mu.
func (s *allocSet) describeLog(entry *allocEntry) *pb.AllocLog {
	assignment := entry.held.Assignment
	namespace, job := s.jobNames(entry.held)
	if job == "" {
		return nil
	}
	return &pb.AllocLog{
		Alloc:     assignment.Alloc,
		Namespace: namespace,
		Job:       job,
		Placed:    assignment.Placed,
		Tasks:     uint32(len(entry.status.GetTasks())),
		Ended:     pb.Time(entry.status.LastChange()),
	}
}

func (s *allocSet) logOf(id string) *pb.AllocLog {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.describeLog(s.allocs[id])
}

// endedLogs returns the logs of the allocs that have ended, by their ids.
func (s *allocSet) endedLogs() map[string]*pb.AllocLog {
	s.mu.Lock()
	defer s.mu.Unlock()
	logs := map[string]*pb.AllocLog{}
	for id, entry := range s.allocs {
		if entry.runner != nil {
			continue
		}
		if log := s.describeLog(entry); log != nil {
			logs[id] = log
		}
	}
	return logs
}

// needsLink reports whether the alloc may have written something, and its logs have yet to be filed.
func (e *allocEntry) needsLink() bool {
	hasProcess := func(task *pb.TaskStatus) bool { return task.Pid != 0 || task.State == pb.TaskStatus_restarting }
	return !e.linked && (e.runner == nil || slices.ContainsFunc(e.status.GetTasks(), hasProcess))
}

// takeUnlinked returns the logs that need a link, and marks them as linked.
func (s *allocSet) takeUnlinked() (logs []*pb.AllocLog) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, entry := range s.allocs {
		if !entry.needsLink() {
			continue
		}
		entry.linked = true
		if log := s.describeLog(entry); log != nil {
			logs = append(logs, log)
		}
	}
	return logs
}
