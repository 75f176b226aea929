package allocrunner

import (
	"context"
	"fmt"
	"slices"

	"muster/nodeagent/internal/allocdir"
	"muster/nodeagent/internal/driver"
	"muster/pb"
)

// allocDirHook makes the alloc's directory. That outlasts the alloc, for its logs, until the agent collects it.
type allocDirHook struct {
	noHook
	config *Config
}

func (h allocDirHook) prepareAlloc(_ context.Context, alloc *Alloc) error {
	return dirError(h.config.dir(alloc.ID()).Create())
}

func (h allocDirHook) destroy(_ context.Context, alloc endedAlloc) {
	hasNotes := func(t *pb.Task) bool { return len(t.Artifacts) > 0 || len(t.Templates) > 0 }
	if slices.ContainsFunc(alloc.Group.Tasks, hasNotes) {
		_ = h.config.dir(alloc.ID()).RemoveNotes() // if this fails, they go with the directory
	}
}

func dirError(err error) error {
	if err == nil {
		return nil
	}
	return fatalError{fmt.Errorf("cannot make the task's directory: %w", err)}
}

// stickyDiskHook takes over the data of the slot's previous alloc on this node. It must
// come before taskDirHook, which would put empty directories in the data's place.
type stickyDiskHook struct {
	noHook
	config *Config
}

func (h stickyDiskHook) prepareAlloc(_ context.Context, alloc *Alloc) error {
	h.moveData(alloc)
	return nil
}

// release moves the data even if no task has started, because the slot's next alloc will look for it here.
func (h stickyDiskHook) release(_ context.Context, alloc *Alloc) { h.moveData(alloc) }

func (h stickyDiskHook) moveData(alloc *Alloc) {
	previous := alloc.Placed.Previous
	if !allocdir.ValidID(previous) || !h.config.Agent.HasEnded(previous) {
		return
	}

	var tasks []string
	for _, t := range alloc.Group.Tasks {
		tasks = append(tasks, t.Name)
	}
	if err := h.config.dir(alloc.ID()).MoveDataFrom(h.config.dir(previous), tasks); err != nil {
		h.config.Log.Warn("cannot take over the last alloc's data", "alloc", alloc.ID(), "error", err)
	}
}

// taskDirHook makes a task's directories before each attempt, which also repairs what
// the last attempt has done to them. It removes the secrets when the alloc has ended.
type taskDirHook struct {
	noHook
	config *Config
}

func (h taskDirHook) prepareTask(_ context.Context, a *attempt) error {
	return dirError(a.dir.Build(allocdir.Access{
		OpenShared: slices.ContainsFunc(a.alloc.Group.Tasks, h.mayHaveOwnUser),
		OpenOwn:    a.driver.Filesystem == driver.ImageFilesystem,
		Owner:      a.user,
	}))
}

// mayHaveOwnUser reports whether a task may run as someone other than the agent's user.
func (h taskDirHook) mayHaveOwnUser(t *pb.Task) bool {
	return t.User != "" || h.config.driverOf(t).Filesystem != driver.HostFilesystem
}

func (h taskDirHook) destroy(_ context.Context, alloc endedAlloc) {
	for _, t := range alloc.Group.Tasks {
		RemoveSecrets(h.config, alloc.ID(), t.Name)
	}
}

// RemoveSecrets removes the secrets of a task whose alloc has ended. An agent
// calls it as it starts, in case the last one died before it had done so.
func RemoveSecrets(config *Config, allocID, task string) {
	if err := config.dir(allocID).Task(task).RemoveSecrets(); err != nil {
		config.Log.Warn("cannot remove a task's secrets", "alloc", allocID, "error", err)
	}
}
