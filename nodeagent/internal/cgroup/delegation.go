package cgroup

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"
)

// This file finds the part of version 2's tree that a node may manage, and turns its controllers on and off.

const (
	// supervisorLeaf takes the processes that were at the top of a delegated subtree.
	supervisorLeaf = "supervisor"
	// maxEvacuations is how often the top of a subtree is emptied, in case its processes fork meanwhile.
	maxEvacuations = 20
)

// delegated returns the top of the subtree that this process has been given, or none.
func (h hierarchy) delegated() Group {
	if os.Geteuid() == 0 {
		// Root may write anywhere, so only the place of process 1 tells where a container's share begins.
		first := h.groupOf("1")
		if filepath.Base(string(first)) == supervisorLeaf {
			first = first.parent()
		}
		if first != "" && first.contains(h.own) {
			return first
		}
		return h.top
	}
	for _, g := range h.pathTo(h.own) {
		if writable(string(g)) && writable(g.file("cgroup.procs")) {
			return g
		}
	}
	return ""
}

func writable(path string) bool { return unix.Access(path, unix.W_OK) == nil }

// enableControllers gives the root's groups each of the controllers that the subtree has.
func (r *Root) enableControllers() error {
	var available []controller
	for _, c := range controllers {
		if fileHasWord(r.subtree.file("cgroup.controllers"), string(c)) {
			available = append(available, c)
		}
	}
	if len(available) == 0 {
		return nil
	}

	var err error
	for range maxEvacuations {
		err = r.subtree.evacuate()
		if err == nil {
			err = r.subtree.control("+", available)
		}
		if !errors.Is(err, unix.EBUSY) {
			break
		}
	}
	if err != nil {
		return fmt.Errorf("cannot take over the cgroup %s: %w", r.subtree, err)
	}
	return r.primary.control("+", available)
}

// control turns controllers on or off for a group's children, by the sign + or -.
func (g Group) control(sign string, which []controller) error {
	var changes []string
	for _, c := range which {
		changes = append(changes, sign+string(c))
	}
	return writeFile(g.file("cgroup.subtree_control"), strings.Join(changes, " "))
}

// evacuate moves all processes of a group to its supervisorLeaf.
func (g Group) evacuate() error {
	// The top of the whole tree has no type, and may hold processes.
	if unix.Access(g.file("cgroup.type"), unix.F_OK) != nil {
		return nil
	}
	leaf := g.child(supervisorLeaf)
	for _, pid := range g.allPids() {
		if err := mkdir(string(leaf)); err != nil {
			return err
		}
		if err := leaf.addProcess(pid); err != nil && !errors.Is(err, unix.ESRCH) {
			return err
		}
	}
	return nil
}

// InService reports whether the root is inside the group of a systemd service, so that it may need Release.
func (r *Root) InService() bool { return strings.HasSuffix(string(r.subtree), ".service") }

// Release turns the controllers off if systemd could otherwise not start the agent's
// service again. The tasks stay in their groups, but have no limits until Reclaim.
func (r *Root) Release() error {
	if !r.InService() {
		return nil
	}
	// After a crash there is no time to ask systemd, so only an answer that its unit may have outdated is checked.
	if r.keepsControllers && r.startsInSubgroup() {
		return nil
	}
	_ = r.primary.control("-", controllers) // If this matters, the next step fails too.
	return r.subtree.control("-", controllers)
}

func (r *Root) startsInSubgroup() bool { return startsInSubgroup(filepath.Base(string(r.subtree))) }

// remake makes the root's directories again, since systemd removes a unit's empty groups when that stops.
func (r *Root) remake() error {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, dir := range r.Groups("").all() {
		err := os.Mkdir(string(dir), 0o755)
		if errors.Is(err, fs.ErrExist) {
			continue
		}
		if err != nil {
			return err
		}
		if stale := r.alarms[dir]; stale != nil {
			stale.close()
			delete(r.alarms, dir)
		}
	}
	return nil
}

// Reclaim undoes what the end of an agent may have done to the root, whether by Release
// or through systemd. It is called when an agent has started, and never at the same time as Release.
func (r *Root) Reclaim() error {
	if err := r.remake(); err != nil {
		return err
	}
	if !r.InService() {
		return r.limitAllTasks()
	}
	r.keepsControllers = r.startsInSubgroup()
	errs := []error{r.enableControllers(), r.limitAllTasks()}

	r.mu.Lock()
	defer r.mu.Unlock()
	for name, limits := range r.tasks {
		// A task that is starting may have no group yet.
		if err := r.apply(name, limits); !errors.Is(err, fs.ErrNotExist) {
			errs = append(errs, err)
		}
	}
	return errors.Join(append(errs, r.protectLocked())...)
}
