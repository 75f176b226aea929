package cgroup

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

// Group is the directory of a group. The zero Group stands for none.
type Group string

func (g Group) file(name string) string { return filepath.Join(string(g), name) }

func (g Group) child(name string) Group { return Group(g.file(name)) }

// contains reports whether other is g, or below it.
func (g Group) contains(other Group) bool { return strings.HasPrefix(string(other)+"/", string(g)+"/") }

func (g Group) parent() Group { return Group(filepath.Dir(string(g))) }

// isV2 is for a task's group. It looks at the parent, whose files the kernel has cached.
func (g Group) isV2() bool {
	return unix.Access(g.parent().file("cgroup.controllers"), unix.F_OK) == nil
}

func (g Group) addProcess(pid int) error { return writeFile(g.file("cgroup.procs"), strconv.Itoa(pid)) }

// Memory returns the bytes in use, less the cache that the kernel would give up
// first. It returns false if the group does not account for memory.
func (g Group) Memory() (uint64, bool) {
	if g == "" {
		return 0, false
	}
	for _, name := range []string{"memory.current", "memory.usage_in_bytes"} {
		if used, ok := g.number(name); ok {
			return used - min(used, g.counter("memory.stat", "inactive_file")), true
		}
	}
	return 0, false
}

// number returns the value of a file that holds one number. It returns false if there is none, as for "max".
func (g Group) number(file string) (uint64, bool) {
	n, err := strconv.ParseUint(strings.TrimSpace(readFile(g.file(file))), 10, 64)
	return n, err == nil
}

// counter returns one value from a file of "name value" lines, or zero if it is not there.
func (g Group) counter(file, name string) (n uint64) {
	for line := range strings.Lines(readFile(g.file(file))) {
		if value, ok := strings.CutPrefix(line, name+" "); ok {
			n, _ = strconv.ParseUint(strings.TrimSpace(value), 10, 64)
		}
	}
	return n
}

// Pids returns the processes in the group. It leaves out the calling process,
// which is listed while one of its threads is in the group for Spawn.
func (g Group) Pids() []int {
	self := os.Getpid()
	return slices.DeleteFunc(g.allPids(), func(pid int) bool { return pid == self })
}

func (g Group) allPids() []int {
	var pids []int
	for field := range strings.FieldsSeq(readFile(g.file("cgroup.procs"))) {
		// A process of another PID namespace is listed as 0, which kill(2) would take for the caller's process group.
		if pid, _ := strconv.Atoi(field); pid > 0 {
			pids = append(pids, pid)
		}
	}
	return pids
}

// Kill kills the whole group at once. On a kernel that cannot, it does nothing.
func (g Group) Kill() { _ = writeFile(g.file("cgroup.kill"), "1") }

// remove deletes the group. It fails if the group still has a process.
func (g Group) remove() error {
	err := unix.Rmdir(string(g))
	if err == nil || errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	return &fs.PathError{Op: "remove", Path: string(g), Err: err}
}
