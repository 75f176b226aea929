package cgroup

import (
	"math"
	"sync"
)

// This file tells what there is for tasks to share.

const (
	// sharesOfProcessTable is how many tasks at their limit of processes would fill the host's table.
	sharesOfProcessTable = 8
	// fullTasksPerNode is how many such shares a node's process tasks may take together.
	fullTasksPerNode = 4
	// defaultPidMax is the kernel's own default, for a host that hides its setting.
	defaultPidMax = 32768
)

// ProcessesPerTask returns how many processes and threads one task may have.
var ProcessesPerTask = sync.OnceValue(func() uint64 {
	const kernel Group = "/proc/sys/kernel" // Its files read like those of a group.
	table, ok := kernel.number("pid_max")
	if !ok {
		table = defaultPidMax
	}
	if threads, ok := kernel.number("threads-max"); ok {
		table = min(table, threads)
	}
	return max(1, min(table, enclosingLimit(pids, "pids.max"))/sharesOfProcessTable)
})

// MemoryLimit returns the bytes to which the groups around this node limit its tasks, as
// a container's does. If they do not, it returns more than any host has.
func MemoryLimit() uint64 {
	return min(enclosingLimit(memory, "memory.max"), enclosingLimit(memory, "memory.limit_in_bytes"))
}

// enclosingLimit returns the least value of a file in the groups that a Root would be below.
func enclosingLimit(c controller, file string) uint64 {
	hierarchies := findHierarchies()
	h, isV1 := hierarchies[c]
	parent := h.own
	if !isV1 {
		h = hierarchies[unified]
		parent = h.delegated()
	}

	least := uint64(math.MaxUint64)
	for _, g := range h.pathTo(parent) {
		if limit, ok := g.number(file); ok {
			least = min(least, limit)
		}
	}
	return least
}
