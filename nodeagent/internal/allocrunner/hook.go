package allocrunner

import (
	"context"
	"sync"
)

// hook provides one thing that an alloc's tasks need, and takes it away again. A hook
// embeds noHook, and has only the methods that it uses.
//
// Every method must be idempotent. The agent may die at any point, and the next one
// repeats whatever stage the alloc was in, up to the report of its end. In place of a
// destroy that was cut short there is RemoveSecrets, and later the collector. release
// and destroy are also called for an alloc that was never prepared, or only in part.
type hook interface {
	// restore reads what an earlier agent has left. It is called once, before the running tasks
	// are adopted, which it cannot prevent. It is not called for an alloc that is new to the node.
	restore(*Alloc)
	// prepareAlloc sets up what the tasks share. It is called, in a helper, before each attempt
	// until it has succeeded once under this agent, and never twice at the same time.
	prepareAlloc(context.Context, *Alloc) error
	// prepareTask sets up one attempt, in that attempt's helper. The context ends if the task
	// is no longer wanted. Several tasks may be prepared at the same time.
	prepareTask(context.Context, *attempt) error
	// taskStarted is called on the loop when a process has been started or adopted. It must not block.
	taskStarted(*taskRunner)
	// release frees what another alloc may need. It is called once all tasks have ended. The
	// report of the alloc's end waits for it, so it must bound its own time.
	release(context.Context, *Alloc)
	// destroy removes what need not stay with the alloc's logs. It is called after that report.
	destroy(context.Context, endedAlloc)
}

// noHook does nothing at every stage.
type noHook struct{}

func (noHook) restore(*Alloc)                              {}
func (noHook) prepareAlloc(context.Context, *Alloc) error  { return nil }
func (noHook) prepareTask(context.Context, *attempt) error { return nil }
func (noHook) taskStarted(*taskRunner)                     {}
func (noHook) release(context.Context, *Alloc)             {}
func (noHook) destroy(context.Context, endedAlloc)         {}

// endedAlloc is an alloc whose end has been reported.
type endedAlloc struct {
	*Alloc
	// recorded is false if the end could not be put on disk, so that the next agent will have to find it out again.
	recorded bool
}

// fatalError is an error from a hook which means that this node cannot run the task at
// all, so that its alloc fails at once. Any other error counts against the restart policy.
type fatalError struct{ error }

func (e fatalError) Unwrap() error { return e.error }

// hookList runs the hooks of one alloc: in order to prepare, and in reverse to release and destroy.
type hookList struct{ entries []hookEntry }

type hookEntry struct {
	hook
	// early hooks come first in the list. They use only the local disk, and so may
	// run on the loop while the alloc waits for its due time.
	early bool

	mu       sync.Mutex // is held during prepareAlloc, and guards prepared
	prepared bool
}

// newHookList returns the hooks of an alloc, in order.
func newHookList(config *Config, alloc *Alloc, restarts *restartRequests, ports *portWatch) *hookList {
	return &hookList{entries: []hookEntry{
		{hook: admissionHook{}, early: true},
		{hook: dataDirHook{}, early: true},
		{hook: allocDirHook{config: config}, early: true},
		{hook: stickyDiskHook{config: config}, early: true},
		{hook: taskDirHook{config: config}, early: true},
		{hook: secretsHook{config: config}},
		{hook: payloadHook{}},
		{hook: artifactHook{}},
		{hook: newTemplateHook(config, alloc, restarts)},
		{hook: hostVolumeHook{}},
		{hook: addressHook{group: ports.group}},
		{hook: driverHook{config: config}},
		{hook: portHook{watch: ports}},
		{hook: bridgeHook{group: ports.group}},
		{hook: mountHook{}}, // last, so that nothing slow comes between its check and the start
	}}
}

func (l *hookList) restore(alloc *Alloc) {
	for i := range l.entries {
		l.entries[i].restore(alloc)
	}
}

// prepare runs every hook for an attempt, and stops at the first that fails.
func (l *hookList) prepare(ctx context.Context, a *attempt) error {
	for i := range l.entries {
		if err := l.entries[i].prepare(ctx, a); err != nil {
			return err
		}
	}
	return nil
}

// prime runs the early hooks ahead of an attempt, so that they have little left to do when it is due.
func (l *hookList) prime(ctx context.Context, a *attempt) {
	for i := range l.entries {
		entry := &l.entries[i]
		if !entry.early {
			return
		}
		if err := entry.prepare(ctx, a); err != nil {
			return
		}
	}
}

func (l *hookList) taskStarted(t *taskRunner) {
	for i := range l.entries {
		l.entries[i].taskStarted(t)
	}
}

func (l *hookList) release(ctx context.Context, alloc *Alloc) {
	for i := len(l.entries) - 1; i >= 0; i-- {
		l.entries[i].release(ctx, alloc)
	}
}

func (l *hookList) destroy(ctx context.Context, alloc endedAlloc) {
	for i := len(l.entries) - 1; i >= 0; i-- {
		l.entries[i].destroy(ctx, alloc)
	}
}

func (e *hookEntry) prepare(ctx context.Context, a *attempt) error {
	if err := e.prepareAllocOnce(ctx, a.alloc); err != nil {
		return err
	}
	return e.prepareTask(ctx, a)
}

func (e *hookEntry) prepareAllocOnce(ctx context.Context, alloc *Alloc) error {
	e.mu.Lock()
	defer e.mu.Unlock()

	if e.prepared {
		return nil
	}
	err := e.prepareAlloc(ctx, alloc)
	e.prepared = err == nil
	return err
}
