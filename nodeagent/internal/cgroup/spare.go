package cgroup

import (
	"errors"
	"slices"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"muster/pb"
)

// In version 1, to rename an ended task's groups costs far less than to remove them and make the next task's.

const (
	// spareLifetime is how long spare groups are kept after the last were added.
	spareLifetime = time.Second
	// maxSpares is how many ended tasks' groups are kept.
	maxSpares = 1000
	// maxLeftCharge is how much memory an ended task may leave charged to a group that the next one gets.
	// Each core charges up to 256 KiB ahead, which the kernel takes back when the group needs it.
	maxLeftCharge = 1 << 20
)

// canReuse reports whether an ended task's groups are of version 1, and hold nothing of the task but its settings.
func (r *Root) canReuse(groups Groups) bool {
	if r.subtree != "" || r.primary == "" || !slices.Equal(groups.all(), r.Groups(groups.name()).all()) {
		return false
	}
	charge, ok := groups.Primary.number("memory.usage_in_bytes")
	return ok && charge <= maxLeftCharge && groups.Primary.counter("memory.oom_control", "oom_kill") == 0
}

// reuseSpare makes a task's groups out of spare ones, and reports whether it could.
func (r *Root) reuseSpare(groups Groups, limits *pb.Limits) bool {
	spare, ok := r.spares.take(groups.name(), limits)
	if !ok {
		return false
	}
	var errs []error
	for _, g := range spare.groups.all() {
		errs = append(errs, unix.Rename(string(g), string(g.parent().child(groups.name()))))
	}
	errs = append(errs, r.apply(groups.name(), limits), groups.Primary.set(
		setting{file: "memory.max_usage_in_bytes", value: 0},
		setting{file: "memory.memsw.max_usage_in_bytes", value: 0, optional: true},
	))
	if errors.Join(errs...) != nil {
		_ = errors.Join(spare.groups.remove(), groups.remove()) // What is not there need not be removed.
		return false
	}
	return true
}

// spare is the groups of an ended task.
type spare struct {
	groups Groups
	limits *pb.Limits
}

// spares are groups that wait for a task. The zero value is ready for use.
type spares struct {
	mu     sync.Mutex // guards the fields below
	list   []spare
	expiry *time.Timer
}

// add takes a task's empty groups, or reports that it has enough.
func (s *spares) add(groups Groups, limits *pb.Limits) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	if len(s.list) >= maxSpares {
		return false
	}
	if s.expiry == nil {
		s.expiry = time.AfterFunc(spareLifetime, s.removeAll)
	}
	s.list = append(s.list, spare{groups: groups, limits: limits})
	s.expiry.Reset(spareLifetime)
	return true
}

// take returns the groups of the named task's last attempt, or else some that had the same limits on memory.
func (s *spares) take(name string, limits *pb.Limits) (spare, bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	i := slices.IndexFunc(s.list, func(c spare) bool { return c.groups.name() == name })
	if i < 0 {
		i = slices.IndexFunc(s.list, func(c spare) bool {
			return c.limits.Memory == limits.Memory && c.limits.ReservedMemory == limits.ReservedMemory
		})
	}
	if i < 0 {
		return spare{}, false
	}
	found := s.list[i]
	s.list = slices.Delete(s.list, i, i+1)
	return found, true
}

func (s *spares) removeAll() {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, spare := range s.list {
		_ = spare.groups.remove() // Close tries again.
	}
	s.list = nil
}
