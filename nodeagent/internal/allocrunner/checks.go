package allocrunner

import (
	"context"
	"fmt"
	"slices"

	"muster/nodeagent/internal/check"
	"muster/pb"
)

// checkRunner runs one check for as long as a task that it is about runs.
type checkRunner struct {
	group  *taskGroup
	spec   *pb.Check
	status *pb.CheckStatus

	// inherited says that the status is an earlier agent's, and that nothing has happened since.
	inherited bool
	// stale says that a task has started or ended since the check last had a result.
	stale bool

	watched []taskAttempt      // what ran when the helper was started
	dialed  route              // where its probes went then
	cancel  context.CancelFunc // ends the helper; nil while there is none
}

// taskAttempt names one run of a task.
type taskAttempt struct {
	task   string
	number uint32
}

// newCheckRunners returns a runner for each of the alloc's checks. They go on from saved results, if there are any.
func newCheckRunners(group *taskGroup, saved []*pb.CheckStatus) []*checkRunner {
	var runners []*checkRunner
	for _, spec := range group.alloc.Group.Checks() {
		c := &checkRunner{group: group, spec: spec, status: &pb.CheckStatus{Name: spec.Name}}
		if i := slices.IndexFunc(saved, func(s *pb.CheckStatus) bool { return s.Name == spec.Name }); i >= 0 {
			c.status = saved[i]
			c.inherited = true
		}
		runners = append(runners, c)
	}
	return runners
}

// tasks returns the tasks that the check is about.
func (c *checkRunner) tasks() []*taskRunner { return c.group.tasksBehind(c.spec.Task, c.spec.Port) }

// counts reports whether the check has a say in the alloc's health. That of a lifecycle hook has one only while that runs.
func (c *checkRunner) counts() bool {
	t := c.group.task(c.spec.Task)
	return c.cancel != nil || t == nil || !t.spec().Transient()
}

// satisfied reports whether the check lets the alloc be healthy.
func (c *checkRunner) satisfied() bool {
	if c.stale {
		return c.spec.Satisfied(nil)
	}
	return !c.counts() || c.spec.Satisfied(c.status)
}

// follow starts, restarts or stops the helper, as the check's tasks have started and ended.
func (c *checkRunner) follow() {
	var running []taskAttempt
	for _, t := range c.tasks() {
		switch t.phase {
		case phaseUnknown, phaseFinding:
			return
		case phaseRunning, phaseStopping:
			running = append(running, taskAttempt{task: t.name, number: t.progress.Attempt})
		}
	}

	switch {
	case len(running) == 0:
		c.stop()
		c.inherited = false
		if c.status.Passing || c.status.Output != "" {
			c.status = &pb.CheckStatus{Name: c.spec.Name}
		}
	case c.cancel == nil:
		if !c.inherited {
			c.status = &pb.CheckStatus{Name: c.spec.Name, Passing: c.spec.InitiallyPassing}
		}
		c.start(running)
	case !slices.Equal(running, c.watched) || c.route() != c.dialed:
		// Another task may now be the one that answers. The status stands until the next result, which comes at once.
		c.stop()
		c.inherited = false
		c.stale = true
		c.start(running)
	}
}

func (c *checkRunner) stop() {
	if c.cancel != nil {
		c.cancel()
	}
	c.cancel = nil
	c.stale = false
}

func (c *checkRunner) start(running []taskAttempt) {
	loop := c.group.loop
	ctx, cancel := context.WithCancel(loop.ctx)
	c.cancel = cancel
	c.watched = running
	c.dialed = c.route()

	target, last := c.target(ctx), c.status
	watcher := check.Watcher{
		Changed: func(status *pb.CheckStatus) {
			loop.post(ctx, func() {
				c.status = status
				c.inherited = false
				c.stale = false
			})
		},
		RestartLimitReached: func(output string) {
			loop.post(ctx, func() { c.restartTasks(output) })
		},
	}
	if c.stale {
		watcher.Confirmed = func() { loop.post(ctx, func() { c.stale = false }) }
	}
	loop.helpers.Go(func() { check.Watch(ctx, target, last, watcher) })
}

// restartTasks restarts the check's task. For a check of the group, it restarts every task that is meant to keep running.
func (c *checkRunner) restartTasks(output string) {
	// The task that is to answer may be one that is not up yet. The count begins again when it is.
	if len(c.watched) < len(c.tasks()) {
		return
	}
	for _, t := range c.group.tasks {
		coveredByGroup := c.spec.Task == "" && !t.spec().Transient()
		if coveredByGroup || c.spec.Task == t.name {
			t.restartNow(restart{cause: fmt.Sprintf("restarted because check %q failed: %s", c.spec.Name, output)})
		}
	}
}
