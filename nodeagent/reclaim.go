package nodeagent

import (
	"context"
	"errors"
	"io/fs"
	"maps"
	"path/filepath"
	"syscall"
	"time"

	"muster/nodeagent/internal/allocdir"
	"muster/nodeagent/internal/allocrunner"
	"muster/nodeagent/internal/driver"
	"muster/pb"
)

// This file frees at once what the node would otherwise keep for a while.

// maxImagesNamed bounds the removed images that a node lists. It counts them all.
const maxImagesNamed = 100

// releaseTimeout is how long a request from the leader waits for allocs that have ended to leave the set.
const releaseTimeout = 2 * time.Second

// awaitReleases waits until the allocs that have ended by now have left the set, or releaseTimeout
// has passed. A person who has seen an alloc end may be quicker than the update that takes it out.
func (c *collector) awaitReleases(ctx context.Context) {
	began := c.clock.Now()
	ended := c.allocs.endedInSet()
	for len(ended) > 0 && c.clock.Since(began) < releaseTimeout && sleep(ctx, c.clock, releaseTimeout/100) {
		still := c.allocs.endedInSet()
		maps.DeleteFunc(ended, func(id string, _ bool) bool { return !still[id] })
	}
}

// reclaim removes the files of ended allocs and the unused images that the node has pulled, and
// says what that has freed. It never removes data. If ctx ends first it returns nil, and the work goes on.
func (c *collector) reclaim(ctx context.Context) *pb.Reclaimed {
	answer := make(chan *pb.Reclaimed, 1)
	select {
	case c.reclaims <- answer:
	case <-ctx.Done():
		return nil
	}

	select {
	case freed := <-answer:
		return freed
	case <-ctx.Done():
		return nil
	}
}

// serveReclaims does the work of reclaim, for one caller at a time. It has a goroutine of its
// own, so that neither a session nor the routine collection waits for a slow disk or engine.
func (c *collector) serveReclaims(ctx context.Context) {
	for {
		select {
		case answer := <-c.reclaims:
			freed := &pb.Reclaimed{}
			if err := errors.Join(c.reclaimFiles(ctx, freed), c.reclaimImages(ctx, freed)); err != nil {
				freed.Error = driver.Cause(err)
			}
			answer <- freed
		case <-ctx.Done():
			return
		}
	}
}

func (c *collector) reclaimFiles(ctx context.Context, freed *pb.Reclaimed) error {
	c.removing.Lock()
	defer c.removing.Unlock()

	allocs, usage := c.archive.RemoveFunc(func(*pb.AllocLog) bool { return true })
	freed.Allocs += uint32(allocs)
	freed.AllocBytes += uint64(usage.Bytes)

	var errs []error
	removed := map[string]*pb.Status{}
	for id, ended := range c.allocs.garbage() {
		dir := allocdir.For(c.dataDir, id)
		holdsData := ended.mayBeInherited && dir.MayHoldData()
		if holdsData || ctx.Err() != nil {
			continue
		}
		size := spaceUnder(string(dir))
		if err := c.remove(ctx, id, ended.status); err != nil {
			errs = append(errs, err)
			continue
		}
		removed[id] = ended.status
		freed.Allocs++
		freed.AllocBytes += size
	}
	return errors.Join(append(errs, c.allocs.drop(removed))...)
}

func (c *collector) reclaimImages(ctx context.Context, freed *pb.Reclaimed) error {
	var errs []error
	for _, store := range c.drivers.ImageStores() {
		removed, err := store.RemoveUnusedImages(ctx)
		errs = append(errs, err)
		for _, image := range removed {
			freed.Images++
			freed.ImageBytes += image.Bytes
			if len(freed.RemovedImages) < maxImagesNamed {
				freed.RemovedImages = append(freed.RemovedImages, image)
			}
		}
	}
	return errors.Join(errs...)
}

// spaceUnder returns the bytes of disk that a directory takes, leaving out what it cannot read.
func spaceUnder(dir string) uint64 {
	const blockSize = 512 // the unit of Stat_t.Blocks, on every file system
	var blocks int64
	_ = filepath.WalkDir(dir, func(_ string, entry fs.DirEntry, err error) error {
		if err != nil {
			return nil
		}
		if info, err := entry.Info(); err == nil {
			blocks += info.Sys().(*syscall.Stat_t).Blocks
		}
		return nil
	})
	return uint64(blocks) * blockSize
}

// endedAlloc is an alloc that has ended and left the set.
type endedAlloc struct {
	status *pb.Status
	// mayBeInherited says that a later alloc of its slot may take over its sticky disk.
	mayBeInherited bool
}

// garbage returns the allocs that have ended and left the set, by id.
func (s *allocSet) garbage() map[string]endedAlloc {
	s.mu.Lock()
	defer s.mu.Unlock()

	garbage := map[string]endedAlloc{}
	for id, entry := range s.allocs {
		if entry.isGarbage() {
			garbage[id] = endedAlloc{status: entry.status, mayBeInherited: !entry.held.Disposable}
		}
	}

	// A group that has only now become sticky takes over the files of an alloc that was not.
	for _, entry := range s.allocs {
		previous := entry.held.Assignment.Placed.Previous
		if ended, ok := garbage[previous]; ok && entry.runner != nil {
			ended.mayBeInherited = true
			garbage[previous] = ended
		}
	}
	return garbage
}

// endedInSet returns the ids of the allocs that have ended, and that the leader has yet to take out of the set.
func (s *allocSet) endedInSet() map[string]bool {
	s.mu.Lock()
	defer s.mu.Unlock()

	ids := map[string]bool{}
	for id, entry := range s.allocs {
		if entry.runner == nil && !entry.isGarbage() {
			ids[id] = true
		}
	}
	return ids
}

// isDisposable reports whether an alloc is known to have no sticky disk. The caller holds s.mu.
func (s *allocSet) isDisposable(held *pb.HeldAlloc) bool {
	group := s.specs[versionOf(held.Assignment)].Group(held.Assignment.Placed.Group)
	if group == nil {
		return held.Disposable
	}
	return !group.EphemeralDisk.GetSticky()
}

// imageTasks returns the tasks of the live allocs that run from images, with every ${name} expanded that can be.
func (s *allocSet) imageTasks() []*pb.Task {
	var allocs []*allocrunner.Alloc
	s.eachLive(func(entry *allocEntry) { allocs = append(allocs, entry.runner.Alloc()) })

	var tasks []*pb.Task
	for _, alloc := range allocs {
		tasks = append(tasks, allocrunner.ImageTasks(s.runnerConfig, alloc)...)
	}
	return tasks
}
