package allocrunner

import (
	"context"
	"io"
	"path/filepath"

	"muster/nodeagent/internal/driver"
	"muster/nodeagent/internal/template"
	"muster/pb"
)

// templateHook renders a task's templates before each attempt, and keeps them current while it runs.
type templateHook struct {
	noHook
	managers map[string]*template.Manager // by task, for those that have templates; the map never changes
	restarts *restartRequests
}

func newTemplateHook(config *Config, alloc *Alloc, restarts *restartRequests) *templateHook {
	h := &templateHook{managers: map[string]*template.Manager{}, restarts: restarts}
	for _, t := range alloc.Group.Tasks {
		if len(t.Templates) == 0 {
			continue
		}
		h.managers[t.Name] = template.NewManager(template.Config{
			Notes:   config.dir(alloc.ID()).Notes(t.Name),
			Watch:   config.Watch,
			Limiter: config.memory.templateLimiter(),
			Clock:   config.Clock,
			Log:     config.Log,
		})
	}
	return h
}

func (h *templateHook) restore(alloc *Alloc) {
	for name, manager := range h.managers {
		manager.Restore(len(alloc.Group.Task(name).Templates))
	}
}

func (h *templateHook) prepareTask(ctx context.Context, a *attempt) error {
	manager := h.managers[a.spec.Name]
	if manager == nil {
		return nil
	}

	a.setWaiting("waiting for the leader to send what its templates read")
	if err := manager.Prepare(ctx, templateTask(a.taskSnapshot)); err != nil {
		return err
	}
	env, err := template.LoadEnv(a.spec.Templates, a.env, a.dir)
	if err != nil {
		return err
	}
	a.rendered = true
	a.secretEnv = env
	return nil
}

func (h *templateHook) taskStarted(t *taskRunner) {
	manager := h.managers[t.name]
	if manager == nil || manager.Static() {
		return
	}
	snapshot, loop := t.snapshot(), t.group.loop
	t.whileRunning(func(ctx context.Context) {
		post := func(event func()) { loop.post(ctx, event) }
		manager.Watch(ctx, templateTask(snapshot), &templateTarget{task: t, snapshot: snapshot, restarts: h.restarts, post: post})
	})
}

func (h *templateHook) destroy(context.Context, endedAlloc) {
	for _, manager := range h.managers {
		manager.Close()
	}
}

func templateTask(s *taskSnapshot) *template.Task {
	return &template.Task{
		Namespace:    s.alloc.Job.Namespace,
		Job:          s.alloc.Job.Name,
		AllocID:      s.alloc.ID(),
		Templates:    s.spec.Templates,
		Env:          s.env,
		Dir:          s.dir,
		Owner:        s.owner,
		IsMountPoint: s.isMountPoint,
		AllowSetID:   s.config.allows(pb.AllowPrivileged),
	}
}

// isMountPoint reports whether a path in the task's directories is mounted by itself into any task of the group.
func (s *taskSnapshot) isMountPoint(path string) bool {
	if s.driver.Filesystem == driver.OverlayFilesystem && filepath.Dir(path) == "." {
		return true
	}

	root, name := s.dir.Split(path)
	for _, t := range s.alloc.Group.Tasks {
		dir := s.config.dir(s.alloc.ID()).Task(t.Name)
		for _, mounted := range s.config.driverOf(t).MountedPaths(t) {
			mountedRoot, mountedName := dir.Split(s.env.Expand(mounted))
			if mountedRoot == root && mountedName == name {
				return true
			}
		}
	}
	return false
}

// templateTarget is the template.Target of one running attempt. It is used in a helper,
// so it touches the task and the restart requests only in events that it posts to the loop.
type templateTarget struct {
	task     *taskRunner
	snapshot *taskSnapshot
	restarts *restartRequests
	post     func(event func())
}

func (t *templateTarget) Restart(reason string) {
	r := restart{cause: "restarted because " + reason, reason: reason, planned: true}
	t.post(func() { t.restarts.request(t.task, r) })
}

func (t *templateTarget) CancelRestart() {
	t.post(func() { t.restarts.cancelPlanned(t.task) })
}

func (t *templateTarget) Fail(cause string) {
	t.post(func() { t.restarts.request(t.task, restart{cause: cause, reason: cause}) })
}

func (t *templateTarget) Signal(name string) {
	t.post(func() { t.task.signal(name) })
}

func (t *templateTarget) SetWarning(text string) {
	t.post(func() { t.task.warning = text })
}

func (t *templateTarget) Exec(ctx context.Context, argv []string) (int32, error) {
	return t.snapshot.runScript(ctx, argv, io.Discard)
}
