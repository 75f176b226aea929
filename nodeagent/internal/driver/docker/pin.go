package docker

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"muster/internal/base/unixsock"
	"muster/nodeagent/internal/driver"
	"muster/pb"
)

// This file keeps a running task from leading another's mount to the host's files.
//
// The engine looks a mount's source up by its path, some time after the agent has checked
// it. What is under alloc/ may have become a link by then, since the group's other tasks write there.

// SeesMount implements driver.MountViewer. It looks through the root of the process that listens on the engine's socket.
func (d *Driver) SeesMount(path string) bool {
	socket, isLocal := strings.CutPrefix(d.engine().DaemonHost(), "unix://")
	realPath, err := filepath.EvalSymlinks(path)
	if !isLocal || err != nil {
		return false
	}
	own, ownErr := os.Stat(realPath)
	engines, enginesErr := os.Stat(filepath.Join("/proc", strconv.Itoa(unixsock.ListenerPID(socket)), "root", realPath))
	return ownErr == nil && enginesErr == nil && os.SameFile(own, engines)
}

// steadySource returns a path for the engine that leads where source does now. source has no link in it.
func (d *Driver) steadySource(t *driver.Task, source string, index int) (string, error) {
	shared, err := filepath.EvalSymlinks(t.Dir.Shared)
	if err != nil {
		return "", err
	}
	name, isShared := strings.CutPrefix(source, shared+"/")
	runsBeside := func(other *pb.Task) bool { return other.Name != t.Spec.Name && mayOverlap(t.Spec, other) }
	if !isShared || !slices.ContainsFunc(t.GroupTasks, runsBeside) {
		return source, nil
	}

	pin, err := t.Dir.Pin(name, index)
	if err == nil && d.SeesMount(pin) {
		return pin, nil
	}
	if err != nil && !errors.Is(err, os.ErrPermission) {
		return "", fmt.Errorf("alloc/%s cannot be used: %w", name, err)
	}
	return "", fmt.Errorf("another task of the group could swap alloc/%s for a link as this one starts; "+
		"use it at /alloc/%[1]s, or run the agent as root on the engine's host", name)
}

// mayOverlap reports whether two tasks of a group can run at the same time.
func mayOverlap(a, b *pb.Task) bool {
	return stageOf(a) == stageOf(b) || overlapsInit(a, b) || overlapsInit(b, a)
}

// stage is a part of an alloc's life.
type stage int

const (
	beforeMain stage = iota
	besideMain
	afterMain
)

func stageOf(t *pb.Task) stage {
	switch hook := t.Lifecycle.GetHook(); {
	case hook == pb.Lifecycle_prestart && !t.Lifecycle.Sidecar:
		return beforeMain
	case hook == pb.Lifecycle_poststop:
		return afterMain
	default:
		return besideMain
	}
}

// overlapsInit reports whether a task starts with the prestart tasks and goes on, and the other is one of those.
func overlapsInit(sidecar, other *pb.Task) bool {
	return sidecar.Lifecycle.GetHook() == pb.Lifecycle_prestart && stageOf(other) == beforeMain
}
