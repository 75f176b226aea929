package nodeagent

import (
	"context"
	"log/slog"
	"slices"
	"time"

	"github.com/dustin/go-humanize"
	"github.com/jonboulle/clockwork"

	"muster/internal/base/diskroom"
	"muster/nodeagent/internal/allocdir"
	"muster/nodeagent/internal/allocrunner"
	"muster/nodeagent/internal/diskuse"
	"muster/nodeagent/internal/driver"
	"muster/pb"
)

const (
	// A task may fill the disk and free it again in turns. So allocs are measured up to
	// this many times within sampleTimeout, and each is judged by the most that it has had.
	usageSamples  = 3
	sampleTimeout = time.Second
	samplePause   = 50 * time.Millisecond

	// driverTimeout bounds the wait for a driver, which may be slow on a full disk.
	driverTimeout = 10 * time.Second
	// evictionTimeout bounds the wait for an evicted alloc to end, and settleTimeout that for its disk to come free afterwards.
	evictionTimeout = 30 * time.Second
	settleTimeout   = 5 * time.Second

	// After a round that has not helped, the reliever rests for restFactor times as long as that took, up to maxRest.
	restFactor = 10
	maxRest    = 30 * time.Second
)

// reliever frees a disk while that is under pressure, and does nothing otherwise.
type reliever struct {
	dataDir string
	disk    *diskMonitor
	allocs  *allocSet
	drivers *driver.Set
	gc      *collector
	clock   clockwork.Clock
	log     *slog.Logger

	last     *pastEviction // nil before the first
	helpless bool          // the last round has found no alloc to blame, and has said so
}

func (r *reliever) run(ctx context.Context) {
	for {
		select {
		case <-r.disk.pressured:
		case <-ctx.Done():
			return
		}
		began := r.clock.Now()
		if evicted := r.relieve(ctx); !evicted && r.disk.shortage().any() {
			sleep(ctx, r.clock, min(max(diskInterval, restFactor*r.clock.Since(began)), maxRest))
		}
	}
}

// relieve takes one step after another, the least harmful first, for as long as the disk is
// under pressure. The last is to evict one alloc, and it reports whether it has come to that.
func (r *reliever) relieve(ctx context.Context) (evicted bool) {
	if !r.disk.look(ctx).any() || (r.disk.holdsDataDir() && r.clearEnded(ctx)) {
		return false
	}

	driverCtx, cancel := context.WithTimeout(ctx, driverTimeout)
	defer cancel()
	layers := r.disk.keepers(driverCtx, r.drivers)
	if len(layers) > 0 {
		if err := r.gc.reclaimImages(driverCtx, &pb.Reclaimed{}); err != nil && ctx.Err() == nil {
			r.log.Warn("cannot remove unused images to free the disk", "error", err)
		}
	}

	sample := r.sample(ctx, layers)
	worst, short := sample.culprit(r.last)
	if ctx.Err() != nil {
		return false
	}
	helpless := worst == nil && sample.short.any()
	if helpless && !r.helpless {
		r.log.Warn("the disk is nearly full, and stopping an alloc would not help; "+
			"look at volumes, sticky disks and the host's own files", "dir", r.disk.dir(ctx))
	}
	r.helpless = helpless
	if worst == nil {
		return false
	}
	r.last = &pastEviction{victim: worst, before: sample}
	r.evict(ctx, worst, short)
	return true
}

// clearEnded removes what ended allocs have left besides their sticky disks, and reports whether that has ended the pressure.
func (r *reliever) clearEnded(ctx context.Context) (relieved bool) {
	r.gc.shedLogsWhile(func() bool { return r.disk.look(ctx).any() })

	ended := slices.DeleteFunc(r.allocs.diskUsers(r.clock.Now()), (*diskUser).mayBeEvicted)
	for _, u := range ended {
		u.usage = allocdir.For(r.dataDir, u.id).Usage(ctx, u.removable)
		u.reserved = 0 // it has given that up
	}

	for short := r.disk.look(ctx); short.any(); short = r.disk.look(ctx) {
		largest := mostInExcess(ended, short)
		if largest == nil {
			// What is left is small, and its logs are worth more than its room unless that is enough.
			if totalExcess(ended, short) >= short.amount() {
				_ = r.gc.reclaimFiles(ctx, &pb.Reclaimed{}) // the routine collection logs what cannot be removed
			}
			return !r.disk.look(ctx).any()
		}
		r.clear(ctx, largest)
		largest.usage = diskuse.Usage{}
	}
	return true
}

func (r *reliever) clear(ctx context.Context, u *diskUser) {
	r.log.Warn("removing an ended alloc's files to free the disk", "alloc", u.id, "size", humanize.IBytes(uint64(u.usage.Bytes)))
	if err := allocdir.For(r.dataDir, u.id).Clear(ctx, u.removable); err != nil {
		r.log.Warn("cannot remove an alloc's files", "alloc", u.id, "error", err)
	}
}

// sample measures the allocs that may be evicted. It finds no shortage if there was a moment without one.
func (r *reliever) sample(ctx context.Context, layers []driver.LayerKeeper) diskSample {
	s := diskSample{time: r.clock.Now(), short: r.disk.look(ctx)}
	s.users = slices.DeleteFunc(r.allocs.diskUsers(s.time), func(u *diskUser) bool { return !u.mayBeEvicted() })
	for _, u := range s.users {
		if u.sticky && !r.disk.holdsDataDir() {
			u.removable = allocdir.AllButData // Its data has no part in this shortage.
		}
	}
	for i := 0; i < usageSamples && s.short.any() && r.clock.Since(s.time) < sampleTimeout; i++ {
		s.space, _ = diskroom.SpaceAt(r.disk.dir(ctx)) // If this fails, so does the look that follows.
		r.measure(ctx, s, layers)
		sleep(ctx, r.clock, samplePause)
		s.short = r.disk.look(ctx)
	}
	return s
}

// measure raises each alloc's usage to what it has now.
func (r *reliever) measure(ctx context.Context, s diskSample, layers []driver.LayerKeeper) {
	owners := diskuse.Owners{ByPID: map[int]string{}, Allocs: map[string]bool{}}
	for _, u := range s.users {
		owners.Allocs[u.id] = true
		for _, task := range u.running {
			owners.ByPID[int(task.Pid)] = u.id
		}
	}
	deleted := diskuse.Deleted(r.disk.dir(ctx), owners)

	for _, u := range s.users {
		now := deleted[u.id].Plus(r.dirUsage(ctx, u, s.space)).Plus(layerUsage(ctx, u, layers))
		u.usage = diskuse.Usage{Bytes: max(u.usage.Bytes, now.Bytes), Inodes: max(u.usage.Inodes, now.Inodes)}
	}
}

// dirUsage returns what an alloc's directories take of the disk.
func (r *reliever) dirUsage(ctx context.Context, u *diskUser, space diskroom.Space) diskuse.Usage {
	if !r.disk.holdsDataDir() {
		return diskuse.Usage{}
	}
	// Data that an eviction would not free is a reason for one only when nothing more can be written.
	charged := u.removable
	if space.IsFull() {
		charged = allocdir.Everything
	}
	return allocdir.For(r.dataDir, u.id).Usage(ctx, charged)
}

func layerUsage(ctx context.Context, u *diskUser, layers []driver.LayerKeeper) (usage diskuse.Usage) {
	ctx, cancel := context.WithTimeout(ctx, driverTimeout)
	defer cancel()
	for _, keeper := range layers {
		for _, task := range u.running {
			usage = usage.Plus(keeper.LayerUsage(ctx, &pb.TaskRef{Alloc: u.id, Task: task.Name}))
		}
	}
	return usage
}

// evict ends an alloc and frees what it wrote. It waits for the effect, lest another be blamed for the same shortage.
func (r *reliever) evict(ctx context.Context, u *diskUser, short shortage) {
	if u.removable == allocdir.Everything {
		r.allocs.markEmptied(u.id)
	}
	if u.runner == nil {
		r.clear(ctx, u)
		return
	}

	cause := u.evictionCause(short)
	r.log.Warn("stopping an alloc to free the disk", "alloc", u.id, "job", u.runner.Alloc().Job.Name, "cause", cause)
	u.runner.Evict(allocrunner.Eviction{Cause: cause, Remove: u.removable})
	select {
	case <-u.runner.Ended():
	case <-r.clock.After(evictionTimeout):
	case <-ctx.Done():
	}

	ended := r.clock.Now()
	for r.disk.look(ctx).any() && r.clock.Since(ended) < settleTimeout {
		if !sleep(ctx, r.clock, samplePause) {
			return
		}
	}
}
