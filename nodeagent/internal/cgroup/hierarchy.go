package cgroup

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sys/unix"
)

var errNoController = errors.New("this host has no memory cgroup controller")

// hierarchy is a mounted tree of groups.
type hierarchy struct {
	mount string // where it is mounted; empty if the host has none
	own   string // the directory of this process's group
	v2    bool
}

// findHierarchies returns version 1's memory hierarchy and version 2's unified one.
func findHierarchies() (v1, v2 hierarchy) {
	v2.v2 = true
	mountinfo, _ := os.ReadFile("/proc/self/mountinfo")
	memberships, _ := os.ReadFile("/proc/self/cgroup")

	// A line is "ID PARENT DEVICE ROOT MOUNTPOINT ... - TYPE SOURCE OPTIONS".
	for line := range strings.Lines(string(mountinfo)) {
		before, after, _ := strings.Cut(line, " - ")
		mount := strings.Fields(before)
		filesystem := strings.Fields(after)
		if len(mount) < 5 || len(filesystem) < 3 {
			continue
		}
		root, mountpoint := mount[3], mount[4]
		fsType, options := filesystem[0], filesystem[2]

		switch {
		case fsType == "cgroup2":
			v2.locate(root, mountpoint, string(memberships), "")
		case fsType == "cgroup" && slices.Contains(strings.Split(options, ","), "memory"):
			v1.locate(root, mountpoint, string(memberships), "memory")
		}
	}
	return v1, v2
}

// locate finds this process's group in a hierarchy whose directory root is mounted at mountpoint.
// Each line of memberships is "ID:CONTROLLERS:PATH", and version 2's lists no controller.
func (h *hierarchy) locate(root, mountpoint, memberships, controller string) {
	for line := range strings.Lines(memberships) {
		fields := strings.SplitN(strings.TrimSpace(line), ":", 3)
		if len(fields) == 3 && slices.Contains(strings.Split(fields[1], ","), controller) {
			h.mount = mountpoint
			h.own = filepath.Join(mountpoint, filepath.Clean("/"+strings.TrimPrefix(fields[2], root)))
		}
	}
}

// makeMemoryRoot is like makeRoot, but for a group whose children can limit memory.
func (h hierarchy) makeMemoryRoot(name string) (string, error) {
	if h.mount == "" {
		return "", errNoController
	}
	if !h.v2 {
		return h.makeRoot(name, nil)
	}

	if !fileHasWord(filepath.Join(h.mount, "cgroup.controllers"), "memory") {
		return "", errNoController
	}
	dir, err := h.makeRoot(name, enableMemory)
	if err != nil {
		return "", err
	}
	if err := enableMemory(dir); err != nil {
		_ = os.Remove(dir)
		return "", err
	}
	return dir, nil
}

// makeRoot makes the group name, and returns its directory. Its parent is the highest
// group, on the path down to this process's own, that the user may write to and for which
// prepare, if not nil, succeeds. High up, the tasks outlive the agent's own systemd unit.
func (h hierarchy) makeRoot(name string, prepare func(parent string) error) (string, error) {
	parent := h.mount
	for step := range strings.SplitSeq(strings.TrimPrefix(h.own, h.mount), "/") {
		parent = filepath.Join(parent, step)
		if !writable(parent) || !writable(filepath.Join(parent, "cgroup.procs")) {
			continue
		}
		if prepare != nil {
			if err := prepare(parent); err != nil {
				continue
			}
		}
		dir := filepath.Join(parent, name)
		if err := mkdir(dir); err == nil {
			return dir, nil
		}
	}
	return "", fmt.Errorf(
		"user %d may not make memory cgroups under %s; run the agent as root, or in a systemd unit with Delegate=yes",
		os.Geteuid(), h.mount)
}

func writable(path string) bool { return unix.Access(path, unix.W_OK) == nil }

// enableMemory turns on the memory controller for the children of a version 2 group.
func enableMemory(dir string) error {
	control := filepath.Join(dir, "cgroup.subtree_control")
	if fileHasWord(control, "memory") {
		return nil
	}
	return writeFile(control, "+memory")
}
