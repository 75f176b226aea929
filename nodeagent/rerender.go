package nodeagent

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"slices"
	"time"

	"muster/internal/base/textfmt"
	"muster/nodeagent/internal/driver"
	"muster/pb"
)

// leastQuiet lets changes that come together, or without end, be rendered together.
const leastQuiet = 20 * time.Millisecond

// restartWait is how long a restart stands for the other change modes. One that waits longer for its turn does not hold them up.
const restartWait = time.Second

// rerenderer keeps the templates of one running attempt current, and tells the task of changes.
type rerenderer struct {
	*environment
	runner    *runner
	of        *task // for use on the runner's loop only
	templates *templates
	exec      func(context.Context, driver.Command) (int32, error)
}

// followTemplates goes on until the task has exited. Its first pass finds what
// has changed since the start, which for an adopted task may be long ago.
func (r *runner) followTemplates(t *task) {
	if t.templates == nil || t.templates.final.Load() {
		return
	}
	ctx, cancel := context.WithCancel(r.ctx)
	t.unfollow = cancel
	f := &rerenderer{r.environment(r.spec(t)), r, t, t.templates, r.execIn(t)}
	r.helpers.Go(func() { f.run(ctx) })
}

func (r *runner) closeTemplates() {
	for _, t := range r.tasks {
		if t.templates != nil {
			t.templates.interest.Close()
		}
	}
}

func (f *rerenderer) run(ctx context.Context) {
	var untold []int
	var splay <-chan time.Time
	for {
		changed, err := f.templates.pass(ctx, f.environment, false)
		f.runner.post(ctx, func() {
			if f.of.stale = ""; err != nil {
				f.of.stale = causeOf(err) + "; its last result stays"
			}
		})
		if len(changed) > 0 && f.restarting() == nil {
			f.runner.post(ctx, f.withdrawRestart)
		}
		if len(changed) > 0 && splay == nil {
			splay = time.After(f.splay(changed))
		}
		if untold = append(untold, changed...); len(untold) == 0 && f.templates.interest.Len() == 0 {
			return // nothing that it reads can change
		}
		for again := false; !again; {
			select {
			case <-splay:
				untold, splay = f.tell(ctx, slices.Compact(slices.Sorted(slices.Values(untold)))), nil
				if len(untold) > 0 {
					splay = time.After(restartWait)
				}
			case <-f.templates.interest.Changed():
				f.awaitQuiet(ctx)
				again = true
			case <-ctx.Done():
				return
			}
		}
	}
}

func (f *rerenderer) splay(changed []int) time.Duration {
	var longest time.Duration
	for _, i := range changed {
		if spec := f.task.Templates[i]; spec.ChangeMode != pb.Template_noop {
			longest = max(longest, spec.Splay.AsDuration())
		}
	}
	return rand.N(1 + longest)
}

func (f *rerenderer) awaitQuiet(ctx context.Context) {
	quiet, most := leastQuiet, leastQuiet
	for _, spec := range f.task.Templates {
		quiet, most = max(quiet, spec.WaitMin.AsDuration()), max(most, spec.WaitMax.AsDuration())
	}
	for limit := time.After(most); ; {
		select {
		case <-f.templates.interest.Changed():
			continue
		case <-time.After(quiet):
		case <-limit:
		case <-ctx.Done():
		}
		return
	}
}

// restarting returns a template whose change the task has yet to be restarted for, or nil.
func (f *rerenderer) restarting() *pb.Template {
	for i, spec := range f.task.Templates {
		if spec.ChangeMode == pb.Template_restart && f.templates.untold(i) {
			return spec
		}
	}
	return nil
}

// withdrawRestart is for inputs that have gone back to what the task was started with. It runs on the runner's loop.
func (f *rerenderer) withdrawRestart() {
	if b := f.of.deferred; b != nil && b.planned {
		f.of.deferred = nil
	}
}

// tell does what the templates' change modes ask. A restart stands for them all,
// so with one it returns the others, in case the restart is slow to come.
func (f *rerenderer) tell(ctx context.Context, changed []int) (putOff []int) {
	changed = slices.DeleteFunc(changed, func(i int) bool { return !f.templates.untold(i) })
	restarts := func(i int) bool { return f.task.Templates[i].ChangeMode == pb.Template_restart }
	if i := slices.IndexFunc(changed, restarts); i >= 0 {
		reason := fmt.Sprintf("template %s changed", f.task.Templates[changed[i]].Destination)
		f.restart(ctx, bounce{cause: "restarted because " + reason, reason: reason, planned: true})
		return slices.DeleteFunc(changed, restarts)
	}
	signalled := map[string]bool{}
	for _, i := range changed {
		switch spec := f.task.Templates[i]; {
		case spec.ChangeMode == pb.Template_script:
			f.runScript(ctx, spec)
		case spec.ChangeMode == pb.Template_signal && !signalled[spec.ChangeSignal]:
			signalled[spec.ChangeSignal] = true
			f.runner.post(ctx, func() { f.runner.signal(f.of, spec.ChangeSignal) })
		}
		if ctx.Err() != nil {
			return nil
		}
		if err := f.templates.told(f.environment, i); err != nil {
			f.agent.Log.Warn("cannot note that a task knows of a template's change", "alloc", f.order.Alloc, "error", err)
		}
	}
	return nil
}

func (f *rerenderer) restart(ctx context.Context, b bounce) {
	f.runner.post(ctx, func() { f.runner.askToRestart(f.of, b) })
}

// runScript drops the script's output, which may quote the file.
func (f *rerenderer) runScript(ctx context.Context, spec *pb.Template) {
	script := resolved(f.environment, spec.ChangeScript)
	limit := script.Timeout.AsDuration()
	bounded, cancel := context.WithTimeoutCause(ctx, limit, errors.New("it took longer than "+textfmt.Duration(limit)))
	defer cancel()
	code, err := f.exec(bounded, driver.Command{Argv: append([]string{script.Command}, script.Args...), Stdout: io.Discard, Stderr: io.Discard})
	if err == nil && code == 0 {
		return
	}
	err = cmp.Or(context.Cause(bounded), err, fmt.Errorf("it exited with code %d", code))
	cause := fmt.Sprintf("the change_script of template %s failed: %s", spec.Destination, causeOf(err))
	if script.FailOnError {
		f.restart(ctx, bounce{cause: cause, reason: cause})
	} else {
		f.runner.post(ctx, func() { f.of.stale = cause })
	}
}
