package cgroup

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
)

// Foreign is a group that another program has made, and that is only read. The zero Foreign has had no kills.
type Foreign struct{ group Group }

// FindForeign returns the group with name in its own name that accounts for a process's memory, if there is one.
func FindForeign(pid int, name string) Foreign {
	memberships, _ := os.ReadFile(fmt.Sprintf("/proc/%d/cgroup", pid))
	var found Foreign
	for line := range strings.Lines(string(memberships)) {
		_, line, _ = strings.Cut(strings.TrimSpace(line), ":")
		controllers, path, _ := strings.Cut(line, ":")
		above, below, named := strings.Cut(path, name)
		if !named {
			continue
		}

		// The process may be in a group further down.
		suffix, _, _ := strings.Cut(below, "/")
		group := Group(filepath.Join("/sys/fs/cgroup", controllers, above+name+suffix))
		if slices.Contains(strings.Split(controllers, ","), "memory") {
			return Foreign{group: group}
		}
		if controllers == "" {
			found.group = group
		}
	}
	return found
}

// OOMKills returns how many of the group's processes the kernel has killed for lack of memory.
func (f Foreign) OOMKills() uint64 {
	if f.group == "" {
		return 0
	}
	return f.group.oomKills()
}

// OOM returns what has happened in the group's whole life.
func (f Foreign) OOM() OOM { return (&OOMWatch{group: f.group}).OOM() }
