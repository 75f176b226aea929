// Package cgroup gives each task a control group, version 1 or 2, which limits
// its memory and holds every process that it starts.
//
// It writes the few files that it needs itself. The libraries for this add a
// process to a group only after it has started, when it may have forked already.
package cgroup

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"sync"

	"golang.org/x/sys/unix"
)

// Root is the parent of the groups of one node's tasks.
type Root struct {
	dir string // empty if this user may make no groups
	// NoLimits says why the groups cannot limit memory. It is empty if they can.
	NoLimits string

	mu     sync.Mutex       // guards alarms
	alarms map[Group]*alarm // by the parents of the groups that are watched
}

// Open makes a root of that name wherever this user may make groups, preferring
// version 2. If there is no such place, all of the root's groups are the zero Group.
func Open(name string) *Root {
	v1, v2 := findHierarchies()
	var causes []string
	for _, h := range []hierarchy{v2, v1} {
		dir, err := h.makeMemoryRoot(name)
		if err == nil {
			return &Root{dir: dir}
		}
		if !errors.Is(err, errNoController) {
			causes = append(causes, err.Error())
		}
	}

	root := &Root{NoLimits: strings.Join(causes, "; ")}
	if root.NoLimits == "" {
		root.NoLimits = errNoController.Error()
	}
	// A group that cannot limit memory can still tell which processes are a task's.
	if v2.mount != "" {
		root.dir, _ = v2.makeRoot(name, nil)
	}
	return root
}

// Close removes the root if no task's group is left in it.
func (r *Root) Close() {
	for _, a := range r.alarms {
		a.close()
	}
	if r.dir != "" {
		_ = os.Remove(r.dir)
	}
}

// Group returns the group of that name, which need not exist yet.
func (r *Root) Group(name string) Group {
	if r.dir == "" {
		return ""
	}
	return Group(filepath.Join(r.dir, name))
}

// Create makes a group. If the root can, it limits the group's memory, and allows no swap beyond that.
func (r *Root) Create(g Group, memoryMiB uint32) error {
	if g == "" {
		return nil
	}
	if err := mkdir(string(g)); err != nil {
		return err
	}
	if r.NoLimits != "" {
		return nil
	}

	// Version 1 limits memory and swap together, and version 2 limits swap by itself.
	limit := formatBytes(memoryMiB)
	limitFile := "memory.limit_in_bytes"
	swapFile, swapLimit := "memory.memsw.limit_in_bytes", limit
	if g.isV2() {
		limitFile = "memory.max"
		swapFile, swapLimit = "memory.swap.max", "0"
	}
	if err := writeFile(g.file(limitFile), limit); err != nil {
		return err
	}
	err := writeFile(g.file(swapFile), swapLimit)
	if errors.Is(err, fs.ErrNotExist) {
		return nil // This kernel does not account for swap.
	}
	return err
}

// Reserve has the kernel take memory from other groups first, as long as this one uses no more than memoryMiB.
func (r *Root) Reserve(g Group, memoryMiB uint32) error {
	if g == "" || r.NoLimits != "" || memoryMiB == 0 {
		return nil
	}
	name := "memory.soft_limit_in_bytes"
	if g.isV2() {
		name = "memory.low"
	}
	err := writeFile(g.file(name), formatBytes(memoryMiB))
	if errors.Is(err, fs.ErrNotExist) || errors.Is(err, unix.EOPNOTSUPP) {
		return nil // Version 1's soft limit is deprecated, and some kernels lack it.
	}
	return err
}

func formatBytes(mib uint32) string { return strconv.FormatUint(uint64(mib)<<20, 10) }
