package nodeagent

import (
	"cmp"
	"fmt"
	"slices"

	"muster/nodeagent/internal/allocrunner"
	"muster/nodeagent/internal/diskuse"
	"muster/pb"
)

// bytesPerInode is how much of a reservation entitles an alloc to one inode. It is the room of the smallest file that is not empty.
const bytesPerInode = 4 << 10

// diskUser is an alloc that has files on the node, with what it has reserved and what it uses.
type diskUser struct {
	id       string
	runner   *allocrunner.Runner // nil if the alloc has ended
	running  []*pb.TaskStatus
	sticky   bool  // a later alloc may take over its files
	reserved int64 // bytes
	usage    diskuse.Usage
}

// diskUsers returns the node's allocs, not yet measured. It leaves out one whose files are on their way to a successor.
func (s *allocSet) diskUsers() []*diskUser {
	s.mu.Lock()
	defer s.mu.Unlock()

	var users []*diskUser
	bequeathing := map[string]bool{}
	for id, entry := range s.allocs {
		placed := entry.held.Assignment.Placed
		u := &diskUser{id: id, runner: entry.runner, sticky: !s.isDisposable(entry.held), reserved: int64(placed.Disk) << 20}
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

// excess returns by how much the alloc is over its reservation, in the unit of short.amount.
func (u *diskUser) excess(short shortage) int64 {
	if short.bytes > 0 {
		return u.usage.Bytes - u.reserved
	}
	return u.usage.Inodes - u.reserved/bytesPerInode
}

func (u *diskUser) evictionCause(short shortage) string {
	const cure = "write less, or reserve more with ephemeral_disk { size }"
	if short.bytes > 0 && u.excess(short) >= minExcessBytes {
		return fmt.Sprintf("its node's disk was nearly full, and it used %d MiB of disk with %d MiB reserved; %s",
			u.usage.Bytes>>20, u.reserved>>20, cure)
	}
	return fmt.Sprintf("its node's disk was nearly out of inodes, and it had %d files with %d MiB of disk reserved; %s",
		u.usage.Inodes, u.reserved>>20, cure)
}
