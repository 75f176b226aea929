package cgroup

import (
	"errors"
	"io/fs"
	"runtime"
	"strconv"

	"golang.org/x/sys/unix"

	"muster/pb"
)

// The kernel's bounds on version 2's cpu.weight. Version 1's cpu.shares, which are MHz, get the same range.
const (
	minWeight    = 1
	maxWeight    = 10_000
	mhzPerWeight = 10
)

// sharesPerCore is the weight in version 1 of all tasks together, for each core: that of four busy threads.
const sharesPerCore = 4 * 1024

// setting is a value for a control file.
type setting struct {
	file  string
	value uint64
	// optional is set if a kernel may have been built without the file.
	optional bool
}

// apply writes the limits of the task with that name.
func (r *Root) apply(name string, limits *pb.Limits) error {
	for c, dir := range r.dirs {
		if err := dir.child(name).set(r.settings(c, limits)...); err != nil {
			return err
		}
	}
	return nil
}

// settings returns what one controller is to be told of a task's limits.
func (r *Root) settings(c controller, limits *pb.Limits) []setting {
	v2 := r.isV2(c)
	weight := uint64(min(max((limits.Cpu+mhzPerWeight/2)/mhzPerWeight, minWeight), maxWeight))
	switch {
	case c == memory:
		return memorySettings(limits, v2)
	case c == pids:
		return []setting{{file: "pids.max", value: r.processesPerTask}}
	case v2:
		return []setting{{file: "cpu.weight", value: weight}}
	default:
		shares := min(max(limits.Cpu, minWeight*mhzPerWeight), maxWeight*mhzPerWeight)
		return []setting{{file: "cpu.shares", value: uint64(shares)}}
	}
}

func (r *Root) isV2(c controller) bool { return r.subtree != "" && r.dirs[c] == r.primary }

// memorySettings allows no swap beyond the limit. Version 1 limits memory and swap together, and version 2 swap by itself.
func memorySettings(limits *pb.Limits, v2 bool) []setting {
	limit := uint64(limits.Memory) << 20
	settings := []setting{
		{file: "memory.limit_in_bytes", value: limit},
		{file: "memory.memsw.limit_in_bytes", value: limit, optional: true},
	}
	reservation := setting{file: "memory.soft_limit_in_bytes", value: uint64(limits.ReservedMemory) << 20, optional: true}
	if v2 {
		settings = []setting{
			{file: "memory.max", value: limit},
			{file: "memory.swap.max", value: 0, optional: true},
			{file: "memory.oom.group", value: 1},
		}
		reservation.file = "memory.low"
	}
	if reservation.value > 0 {
		settings = append(settings, reservation)
	}
	return settings
}

// limitAllTasks bounds the processes of all tasks together.
func (r *Root) limitAllTasks() error {
	if r.dirs[pids] == "" {
		return nil
	}
	return r.dirs[pids].set(setting{file: "pids.max", value: r.processesPerTask * fullTasksPerNode})
}

// weighAllTasks sets what all tasks together count for beside the host's other processes. In version 1 a group
// competes with single threads, and by default counts as one of them however many cores it could use.
func (r *Root) weighAllTasks() error {
	if r.dirs[cpu] == "" || r.isV2(cpu) {
		return nil
	}
	return r.dirs[cpu].set(setting{file: "cpu.shares", value: uint64(runtime.NumCPU()) * sharesPerCore})
}

// protectLocked gives the tasks' reservations to the groups above them, since version 2 protects no more of a
// group's memory than of its parent's. Any more than that sum would go to tasks that have no claim. The caller holds r.mu.
func (r *Root) protectLocked() error {
	if !r.isV2(memory) {
		return nil
	}
	err := r.primary.set(setting{file: "memory.low", value: r.reserved << 20})
	if r.scope != nil {
		r.scope.protect(r.reserved << 20)
	}
	return err
}

func (g Group) set(settings ...setting) error {
	for _, s := range settings {
		err := writeFile(g.file(s.file), strconv.FormatUint(s.value, 10))
		unsupported := errors.Is(err, fs.ErrNotExist) || errors.Is(err, unix.EOPNOTSUPP)
		if s.optional && unsupported {
			continue
		}
		if err != nil {
			return err
		}
	}
	return nil
}
