package allocrunner

import "muster/pb"

// This file holds the order among an alloc's tasks. They start as prestart, main,
// poststart. They stop as leader, the others, sidecars. Poststop tasks run last.

// stage returns the hook of the task's lifecycle block. It is zero for a main task.
func (t *taskRunner) stage() pb.Lifecycle_Hook { return t.spec().Lifecycle.GetHook() }

func (t *taskRunner) isMain() bool { return t.spec().Lifecycle == nil }

func (t *taskRunner) isSidecar() bool { return t.spec().Lifecycle.GetSidecar() }

func (g *taskGroup) mainEnded() bool {
	return !g.any(func(t *taskRunner) bool { return t.isMain() && t.unfinished() })
}

// needsSidecars reports whether a task that the sidecars are there for has yet to end.
func (g *taskGroup) needsSidecars() bool {
	return g.any(func(t *taskRunner) bool {
		return t.unfinished() && !t.isSidecar() && t.stage() != pb.Lifecycle_poststop
	})
}

// wants reports whether a task should run, now or later. If not, it is stopped or never started.
func (g *taskGroup) wants(t *taskRunner) bool {
	if g.urgent() {
		return false
	}
	if t.stage() == pb.Lifecycle_poststop {
		// There is nothing to clean up after an alloc that never got as far as an attempt.
		attempted := g.any(func(t *taskRunner) bool { return t.phase != phaseIdle || t.progress.Attempt > 1 })
		return attempted || !g.ending()
	}
	if t.isSidecar() && !g.needsSidecars() {
		return false
	}
	leaderEnded := g.any(func(t *taskRunner) bool { return t.spec().Leader && !t.unfinished() })
	return !leaderEnded && !g.ending()
}

// mayStart reports whether the tasks that come before t have got far enough.
func (g *taskGroup) mayStart(t *taskRunner) bool {
	return !g.any(func(other *taskRunner) bool { return other.blocksStartOf(t) })
}

func (t *taskRunner) blocksStartOf(next *taskRunner) bool {
	running := t.phase == phaseRunning
	switch next.stage() {
	case pb.Lifecycle_prestart:
		return false
	case pb.Lifecycle_poststart:
		return t.isMain() && !running && !t.complete()
	case pb.Lifecycle_poststop:
		return t.stage() != pb.Lifecycle_poststop && t.unfinished()
	default:
		runningSidecar := running && t.isSidecar()
		return t.stage() == pb.Lifecycle_prestart && !t.complete() && !runningSidecar
	}
}

// mayStop reports whether the tasks that stop before t have ended. No order is kept
// once the lease has expired, because a replacement is then due, nor while the disk is full.
func (g *taskGroup) mayStop(t *taskRunner) bool {
	if g.urgent() {
		return true
	}
	if t.isSidecar() && g.needsSidecars() {
		return false
	}
	return !g.any(func(other *taskRunner) bool { return other != t && other.spec().Leader && other.unfinished() })
}

// succeeded reports whether an alloc whose tasks have all ended has done its work.
func (g *taskGroup) succeeded() bool {
	if g.any((*taskRunner).failed) {
		return false
	}
	leaderComplete := g.any(func(t *taskRunner) bool { return t.spec().Leader && t.complete() })
	mainIncomplete := g.any(func(t *taskRunner) bool { return t.isMain() && !t.complete() })
	return leaderComplete || !mainIncomplete
}
