package cgroup

import (
	"os"
	"path/filepath"
	"slices"
	"strings"
)

// controller is the kernel's name for what governs one resource.
type controller string

const (
	memory controller = "memory"
	cpu    controller = "cpu"
	pids   controller = "pids"
	// unified stands for version 2's hierarchy, whose entry in /proc/PID/cgroup names no controller.
	unified controller = ""
)

// controllers are those that tasks get.
var controllers = []controller{memory, cpu, pids}

// hierarchy is a mounted tree of groups.
type hierarchy struct {
	controller controller
	top        Group  // where it is mounted; empty if the host has none
	topPath    string // the path by which /proc/PID/cgroup calls top
	own        Group  // this process's group
}

// findHierarchies returns version 2's hierarchy, and version 1's for each of the controllers that has one.
func findHierarchies() map[controller]hierarchy {
	found := map[controller]hierarchy{}
	mountinfo, _ := os.ReadFile("/proc/self/mountinfo")

	// A line is "ID PARENT DEVICE ROOT MOUNTPOINT ... - TYPE SOURCE OPTIONS".
	for line := range strings.Lines(string(mountinfo)) {
		before, after, _ := strings.Cut(line, " - ")
		mount := strings.Fields(before)
		filesystem := strings.Fields(after)
		if len(mount) < 5 || len(filesystem) < 3 {
			continue
		}
		add := func(c controller) {
			h := hierarchy{controller: c, top: Group(mount[4]), topPath: mount[3]}
			h.own = h.groupOf("self")
			if h.own != "" {
				found[c] = h
			}
		}

		switch fsType, options := filesystem[0], filesystem[2]; fsType {
		case "cgroup2":
			add(unified)
		case "cgroup":
			for _, c := range controllers {
				if slices.Contains(strings.Split(options, ","), string(c)) {
					add(c)
				}
			}
		}
	}
	return found
}

// groupOf returns the group of a process, or none if that is outside what is mounted.
func (h hierarchy) groupOf(pid string) Group {
	memberships, _ := os.ReadFile(filepath.Join("/proc", pid, "cgroup"))

	// A line is "ID:CONTROLLERS:PATH".
	for line := range strings.Lines(string(memberships)) {
		fields := strings.SplitN(strings.TrimSpace(line), ":", 3)
		if len(fields) < 3 || !slices.Contains(strings.Split(fields[1], ","), string(h.controller)) {
			continue
		}
		path, inside := strings.CutPrefix(fields[2]+"/", strings.TrimSuffix(h.topPath, "/")+"/")
		if inside && !strings.HasPrefix(path, "../") {
			return h.top.child(path)
		}
	}
	return ""
}

// pathTo returns the groups from the hierarchy's top down to g, which is in it.
func (h hierarchy) pathTo(g Group) []Group {
	var path []Group
	for ; g != "" && h.top.contains(g); g = g.parent() {
		path = append(path, g)
	}
	slices.Reverse(path)
	return path
}
