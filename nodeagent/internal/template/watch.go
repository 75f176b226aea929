package template

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"time"

	"muster/internal/base/textfmt"
	"muster/nodeagent/internal/driver"
	"muster/pb"
)

// minQuietTime lets changes that come together, or without end, be rendered together.
const minQuietTime = 20 * time.Millisecond

// restartGrace is how long a requested restart stands in for the other change modes.
// A restart that waits longer than this for its turn no longer holds them up.
const restartGrace = time.Second

// Target is the running task, as far as a change to its templates can act on it.
type Target interface {
	// Restart asks for a restart because of a changed file. It does not count against the restart policy.
	Restart(reason string)
	// CancelRestart withdraws such a request, if it is still waiting.
	CancelRestart()
	// Fail asks for a restart that counts as a failure.
	Fail(cause string)
	// Signal sends the signal of that name.
	Signal(name string)
	// Exec resolves each ${name} in a command and runs it inside the task. It drops the output, and returns the exit code.
	Exec(ctx context.Context, argv []string) (int32, error)
	// SetWarning shows why the task runs with files that are not current. An empty text clears that.
	SetWarning(text string)
}

// Watch keeps the files current for one running attempt, and does what each
// template's change_mode asks. It returns when ctx ends or nothing more can change.
// Its first pass finds what has changed since the start, which for an adopted task may be long ago.
func (m *Manager) Watch(ctx context.Context, task *Task, target Target) {
	w := &watcher{manager: m, task: task, target: target}
	for {
		w.update(ctx)
		if len(w.unannounced) == 0 && m.interest.Len() == 0 {
			return
		}
		if !w.awaitChange(ctx) {
			return
		}
	}
}

// watcher is the state of one call of Watch.
type watcher struct {
	manager *Manager
	task    *Task
	target  Target

	unannounced []int            // indexes of changed templates that the task has yet to hear of
	announceAt  <-chan time.Time // fires when it is to hear of them; nil if there are none
}

// update renders the templates, and schedules the announcement of those that have changed.
func (w *watcher) update(ctx context.Context) {
	changed, err := w.manager.renderAll(ctx, w.task, false)
	warning := ""
	if err != nil {
		warning = driver.Cause(err) + "; its last result stays"
	}
	w.target.SetWarning(warning)
	if len(changed) == 0 {
		return
	}

	if !w.needsRestart() {
		// The inputs may have gone back to what the task was started with.
		w.target.CancelRestart()
	}
	if w.announceAt == nil {
		w.announceAt = w.manager.config.Clock.After(w.splay(changed))
	}
	w.unannounced = append(w.unannounced, changed...)
}

// awaitChange makes announcements as they fall due, until an input has changed. It returns false if ctx ends first.
func (w *watcher) awaitChange(ctx context.Context) bool {
	for {
		select {
		case <-w.announceAt:
			w.announceAt = nil
			slices.Sort(w.unannounced)
			w.unannounced = w.announce(ctx, slices.Compact(w.unannounced))
			if len(w.unannounced) > 0 {
				w.announceAt = w.manager.config.Clock.After(restartGrace)
			}
		case <-w.manager.interest.Changed():
			w.awaitQuiet(ctx)
			return true
		case <-ctx.Done():
			return false
		}
	}
}

// splay returns a random delay, so that the copies of a task do not all act on a change at once.
func (w *watcher) splay(changed []int) time.Duration {
	var longest time.Duration
	for _, i := range changed {
		if spec := w.task.Templates[i]; spec.ChangeMode != pb.Template_noop {
			longest = max(longest, spec.Splay.AsDuration())
		}
	}
	return rand.N(1 + longest)
}

// awaitQuiet returns when the inputs have been still for the templates' minimum wait, or after their maximum.
func (w *watcher) awaitQuiet(ctx context.Context) {
	quiet, limit := minQuietTime, minQuietTime
	for _, spec := range w.task.Templates {
		quiet = max(quiet, spec.WaitMin.AsDuration())
		limit = max(limit, spec.WaitMax.AsDuration())
	}

	clock := w.manager.config.Clock
	deadline := clock.After(limit)
	for {
		select {
		case <-w.manager.interest.Changed():
		case <-clock.After(quiet):
			return
		case <-deadline:
			return
		case <-ctx.Done():
			return
		}
	}
}

// needsRestart reports whether some file has a change that the task has yet to be restarted for.
func (w *watcher) needsRestart() bool {
	for i, spec := range w.task.Templates {
		if spec.ChangeMode == pb.Template_restart && w.manager.needsNotice(i) {
			return true
		}
	}
	return false
}

// announce does what the change modes of the changed templates ask. A restart covers
// them all, so with one it only returns the others, in case the restart is slow to come.
func (w *watcher) announce(ctx context.Context, changed []int) (postponed []int) {
	changed = slices.DeleteFunc(changed, func(i int) bool { return !w.manager.needsNotice(i) })
	restarts := func(i int) bool { return w.task.Templates[i].ChangeMode == pb.Template_restart }
	if at := slices.IndexFunc(changed, restarts); at >= 0 {
		w.target.Restart(fmt.Sprintf("template %s changed", w.task.Templates[changed[at]].Destination))
		return slices.DeleteFunc(changed, restarts)
	}

	sent := map[string]bool{}
	for _, i := range changed {
		spec := w.task.Templates[i]
		switch {
		case spec.ChangeMode == pb.Template_script:
			w.runScript(ctx, spec)
		case spec.ChangeMode == pb.Template_signal && !sent[spec.ChangeSignal]:
			sent[spec.ChangeSignal] = true
			w.target.Signal(spec.ChangeSignal)
		}
		if ctx.Err() != nil {
			return nil
		}
		if err := w.manager.markNotified(i); err != nil {
			w.manager.config.Log.Warn("cannot note that a task knows of a template's change", "alloc", w.task.AllocID, "error", err)
		}
	}
	return nil
}

// runScript runs a template's change_script. Its output is never shown, since it may quote the file.
func (w *watcher) runScript(ctx context.Context, spec *pb.Template) {
	script := spec.ChangeScript
	timeout := script.Timeout.AsDuration()
	ctx, cancel := withTimeout(ctx, w.manager.config.Clock, timeout, errors.New("it took longer than "+textfmt.Duration(timeout)))
	defer cancel()

	code, err := w.target.Exec(ctx, append([]string{script.Command}, script.Args...))
	if err == nil && code == 0 {
		return
	}
	err = cmp.Or(context.Cause(ctx), err, fmt.Errorf("it exited with code %d", code))
	cause := fmt.Sprintf("the change_script of template %s failed: %s", spec.Destination, driver.Cause(err))
	if script.FailOnError {
		w.target.Fail(cause)
	} else {
		w.target.SetWarning(cause)
	}
}
