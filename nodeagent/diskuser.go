package nodeagent

import (
	"cmp"
	"fmt"
	"slices"
	"time"

	"muster/nodeagent/internal/allocdir"
	"muster/nodeagent/internal/allocrunner"
	"muster/nodeagent/internal/diskuse"
	"muster/pb"
)

// bytesPerInode is how much of a reservation entitles an alloc to one inode. It is the room of the smallest file that is not empty.
const bytesPerInode = 4 << 10

// runawayAge is the age up to which a sticky disk may be removed. A task that fills a disk from nothing within
// that time has lost little, and would otherwise leave a full disk on each node that it is moved to.
const runawayAge = time.Hour

// diskUser is an alloc that has files on the node, with what it has reserved and what it uses.
type diskUser struct {
	id        string
	runner    *allocrunner.Runner // nil if the alloc has ended
	running   []*pb.TaskStatus
	sticky    bool          // a later alloc may take over its files
	removable allocdir.Part // what may be removed to free the disk
	reserved  int64         // bytes
	usage     diskuse.Usage
}

// mayBeEvicted reports whether the alloc loses anything only if it is to blame. Any other has ended, and is cleared first.
func (u *diskUser) mayBeEvicted() bool {
	return u.runner != nil || (u.sticky && u.removable == allocdir.Everything)
}

// mayBeRunaway reports whether an alloc began with an empty disk a short time ago,
// and has not ended in good order. The caller holds s.mu.
func (s *allocSet) mayBeRunaway(e *allocEntry, now time.Time) bool {
	placed := e.held.Assignment.Placed
	previous := s.allocs[placed.Previous]
	beganEmpty := placed.Previous == "" || (previous != nil && previous.emptied)
	isNew := beganEmpty && now.Sub(placed.Time.AsTime()) < runawayAge
	runsOn := e.runner != nil && !e.runner.Alloc().Stopping
	return isNew && (runsOn || e.status.GetState() == pb.Status_failed)
}

// markEmptied notes that an alloc leaves its successor no data.
func (s *allocSet) markEmptied(id string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if entry := s.allocs[id]; entry != nil {
		entry.emptied = true
	}
}

// diskUsers returns the node's allocs, not yet measured. It leaves out one whose files are on their way to a successor.
func (s *allocSet) diskUsers(now time.Time) []*diskUser {
	s.mu.Lock()
	defer s.mu.Unlock()

	var users []*diskUser
	bequeathing := map[string]bool{}
	for id, entry := range s.allocs {
		placed := entry.held.Assignment.Placed
		u := &diskUser{id: id, runner: entry.runner, sticky: !s.isDisposable(entry.held), reserved: int64(placed.Disk) << 20}
		if u.sticky && !s.mayBeRunaway(entry, now) {
			u.removable = allocdir.AllButData
		}
		for _, task := range entry.status.GetTasks() {
			if task.Pid != 0 {
				u.running = append(u.running, task)
			}
		}
		if entry.runner != nil && len(u.running) == 0 {
			bequeathing[placed.Previous] = true
		}
		users = append(users, u)
	}
	return slices.DeleteFunc(users, func(u *diskUser) bool { return u.runner == nil && bequeathing[u.id] })
}

// amount returns how much is lacking: bytes if the disk is short of those, and else inodes.
func (s shortage) amount() int64 { return cmp.Or(s.bytes, s.inodes) }

// partOf returns the bytes or the inodes of a usage, in the unit of amount.
func (s shortage) partOf(usage diskuse.Usage) int64 {
	if s.bytes > 0 {
		return usage.Bytes
	}
	return usage.Inodes
}

// excess returns by how much the alloc is over its reservation, in the unit of short.amount.
func (u *diskUser) excess(short shortage) int64 {
	return short.partOf(u.usage) - short.partOf(diskuse.Usage{Bytes: u.reserved, Inodes: u.reserved / bytesPerInode})
}

func (u *diskUser) evictionCause(short shortage) string {
	const cure = "write less, or reserve more with ephemeral_disk { size }"
	if short.bytes > 0 {
		return fmt.Sprintf("its node's disk was nearly full, and it used %d MiB of disk with %d MiB reserved; %s",
			u.usage.Bytes>>20, u.reserved>>20, cure)
	}
	return fmt.Sprintf("its node's disk was nearly out of inodes, and it had %d files with %d MiB of disk reserved; %s",
		u.usage.Inodes, u.reserved>>20, cure)
}
