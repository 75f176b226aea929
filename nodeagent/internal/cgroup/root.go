package cgroup

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"slices"
	"sync"

	"muster/pb"
)

// Root is the parent of the groups of one node's tasks. The zero Root makes no groups.
type Root struct {
	// NoLimits says why the groups cannot limit memory. It is empty if they can.
	NoLimits string

	primary Group                // the directory whose children tell which processes are a task's
	dirs    map[controller]Group // the directory that has each controller, if any has
	subtree Group                // in version 2, the parent of primary
	scope   *scope               // nil unless the subtree is a scope of the node's own

	processesPerTask uint64
	keepsControllers bool // at the last Reclaim, the service could start with no Release
	spares           spares
	forker           forker

	mu       sync.Mutex            // guards the fields below
	tasks    map[string]*pb.Limits // by the names of their groups
	reserved uint64                // the sum of the tasks' ReservedMemory
	alarms   map[Group]*alarm      // by the parents of the groups that are watched
}

// Open makes a root of that name wherever this user may make groups, and may move
// this process to another group for that. If there is no such place, the root makes no groups.
// inUse are the primary groups of the tasks that an earlier keeper has left.
func Open(name string, inUse ...Group) *Root {
	r := &Root{dirs: map[controller]Group{}, processesPerTask: processesPerTask()}
	hierarchies := findHierarchies()
	removeStrayRoots(hierarchies, name, inUse)

	var cause error
	for _, c := range controllers {
		h, mounted := hierarchies[c]
		if !mounted {
			continue
		}
		dir := h.own.child(name)
		err := r.forker.addHome(h.own)
		if err == nil {
			err = mkdir(string(dir))
		}
		if err == nil {
			r.dirs[c] = dir
		} else if c == memory {
			cause = fmt.Errorf("%w; with cgroups of version 1, run the agent as root", err)
		}
	}
	r.primary = r.dirs[memory]

	// A group that cannot limit memory can still tell which processes are a task's.
	if h, mounted := hierarchies[unified]; mounted && r.primary == "" {
		cause = cmp.Or(cause, r.openUnified(h, name))
	}
	if r.dirs[memory] == "" {
		r.NoLimits = cmp.Or(cause, errors.New("this host has no memory cgroup controller")).Error()
	}
	// If the root's files cannot be written, each start says so.
	_ = r.limitAllTasks()
	_ = r.weighAllTasks()
	return r
}

// openUnified makes the root in version 2's hierarchy, and returns why it cannot limit memory there, if it cannot.
func (r *Root) openUnified(h hierarchy, name string) error {
	r.subtree = h.delegated()
	if m, ok := h.findManager(); ok {
		// If systemd does not answer, limits that it has not agreed to are better than none.
		s := &scope{manager: m, unit: name + ".scope"}
		if err := s.enter(h); err == nil {
			r.scope = s
			r.subtree = s.group()
		}
	}
	if r.subtree == "" {
		return fmt.Errorf("user %d may not make cgroups under %s; run the agent as root, or in a systemd unit with Delegate=yes",
			os.Geteuid(), h.top)
	}
	if err := mkdir(string(r.subtree.child(name))); err != nil {
		r.subtree = ""
		return fmt.Errorf("%w; in a container, give the agent a cgroup namespace that it may write to", err)
	}
	r.primary = r.subtree.child(name)

	if err := r.enableControllers(); err != nil {
		return err
	}
	for _, c := range controllers {
		if fileHasWord(r.primary.file("cgroup.subtree_control"), string(c)) {
			r.dirs[c] = r.primary
		}
	}
	if r.dirs[memory] == "" && fileHasWord(h.top.file("cgroup.controllers"), string(memory)) {
		return fmt.Errorf("the cgroup %s has not been given the memory controller; set Delegate=yes in its unit", r.subtree)
	}
	return nil
}

// Find returns the root that Open would most likely have made, for a process that only cleans up. It makes nothing.
func Find(name string, inUse ...Group) *Root {
	r := &Root{dirs: map[controller]Group{}}
	hierarchies := findHierarchies()
	removeStrayRoots(hierarchies, name, inUse)
	for c, h := range hierarchies {
		if c != unified {
			r.dirs[c] = h.own.child(name)
		} else if top := h.delegated(); top != "" {
			r.primary = top.child(name)
		}
	}
	return r
}

// removeStrayRoots removes the empty roots of that name that earlier keepers have left in this process's groups or above them.
// An empty group is spare or has had no task, unless it is in use: then it may still say how its task ended.
func removeStrayRoots(hierarchies map[controller]hierarchy, name string, inUse []Group) {
	for _, h := range hierarchies {
		for _, g := range h.pathTo(h.own) {
			removeEmptyChildren(g.child(name), inUse)
			_ = g.child(name).remove() // One that has tasks goes with the last of them.
		}
	}
}

// Close removes the root if no task is left in it. No start may be under way.
func (r *Root) Close() {
	for _, a := range r.alarms {
		a.close()
	}
	r.forker.close()
	if r.scope != nil {
		r.scope.updating.Wait()
	}
	for _, dir := range r.Groups("").all() {
		removeEmptyChildren(dir, nil)
		_ = dir.remove()
	}
}

// Groups returns the groups of the task with that name, which need not exist yet.
func (r *Root) Groups(name string) Groups {
	var groups Groups
	if r.primary != "" {
		groups.Primary = r.primary.child(name)
	}
	for _, c := range controllers {
		// Controllers may share a hierarchy.
		if dir := r.dirs[c]; dir != "" && !slices.Contains(groups.all(), dir.child(name)) {
			groups.Others = append(groups.Others, dir.child(name))
		}
	}
	return groups
}

// Create makes a task's groups, and gives them those of the limits that the root can enforce.
func (r *Root) Create(groups Groups, limits *pb.Limits) error {
	if reused := r.reuseSpare(groups, limits); !reused {
		if err := r.makeNew(groups, limits); err != nil {
			return err
		}
	}
	if limits.ReservedMemory == 0 {
		return nil
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.protectLocked()
}

func (r *Root) makeNew(groups Groups, limits *pb.Limits) error {
	for _, g := range groups.all() {
		if err := mkdir(string(g)); err != nil {
			return err
		}
	}
	return r.apply(groups.name(), limits)
}

// Add takes note of a task until Remove, whether its groups are yet to be made or have
// been adopted. It writes nothing, and ignores groups that are in another root.
func (r *Root) Add(groups Groups, limits *pb.Limits) {
	if limits == nil || groups.Primary.parent() != r.primary {
		return
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.tasks == nil {
		r.tasks = map[string]*pb.Limits{}
	}
	r.tasks[groups.name()] = limits
	r.reserved += uint64(limits.ReservedMemory)
}

// Recycle is Remove for when other tasks are about to start, which may get the groups. Those must have no process.
func (r *Root) Recycle(groups Groups) error {
	limits := r.forget(groups.name())
	if limits != nil && r.canReuse(groups) && r.spares.add(groups, limits) {
		return nil
	}
	return r.Remove(groups)
}

// Remove deletes a task's groups. It fails if they still have a process.
func (r *Root) Remove(groups Groups) error {
	r.forget(groups.name())
	if err := groups.remove(); err != nil {
		return err
	}

	// An earlier keeper may have had its root in another place, which goes with its last task.
	ownRoots := r.Groups("").all()
	for _, g := range groups.all() {
		if !slices.Contains(ownRoots, g.parent()) {
			_ = g.parent().remove()
		}
	}
	return nil
}

// forget undoes Add, and returns the limits that the task had.
func (r *Root) forget(name string) *pb.Limits {
	r.mu.Lock()
	defer r.mu.Unlock()
	limits := r.tasks[name]
	delete(r.tasks, name)
	if reserved := limits.GetReservedMemory(); reserved > 0 {
		r.reserved -= uint64(reserved)
		_ = r.protectLocked() // Until the next change, too much is protected.
	}
	return limits
}

func removeEmptyChildren(dir Group, except []Group) {
	entries, _ := os.ReadDir(string(dir))
	for _, entry := range entries {
		if child := dir.child(entry.Name()); entry.IsDir() && !slices.Contains(except, child) {
			_ = child.remove() // This fails for a group that has a task.
		}
	}
}
