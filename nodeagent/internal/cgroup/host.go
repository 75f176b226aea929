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

// ProcessesPerContainer returns how many processes and threads a task may have whose groups its engine makes.
func ProcessesPerContainer() uint64 { return shareOf(processTable()) }

// processesPerTask returns how many a task may have that is in a Root, and so under the limits around this node.
func processesPerTask() uint64 { return shareOf(min(processTable(), enclosingLimit(pids, "pids.max"))) }

func shareOf(table uint64) uint64 { return max(1, table/sharesOfProcessTable) }

// processTable returns how many processes and threads the kernel allows.
var processTable = sync.OnceValue(func() uint64 {
	const kernel Group = "/proc/sys/kernel" // Its files read like those of a group.
	table, ok := kernel.number("pid_max")
	if !ok {
		table = defaultPidMax
	}
	if threads, ok := kernel.number("threads-max"); ok {
		table = min(table, threads)
	}
	return table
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
