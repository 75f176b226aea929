package nodeagent

import (
	"context"
	"slices"
	"sync"
	"time"

	"muster/internal/base/loop"
	"muster/pb"
)

// An agent that was frozen wakes up believing what it last saw. The leader
// chooses between a slot's copies by a returning node's first reports, so a
// task that died meanwhile would win over its healthy replacement.

// catchUpRetry is how often an agent that has woken looks whether its runners have caught up.
const catchUpRetry = 5 * time.Millisecond

// pauses notices when this process has not run for a while.
type pauses struct {
	limit time.Duration

	mu     sync.Mutex // guards the fields below
	awake  time.Time
	paused bool
}

func (p *pauses) watch(ctx context.Context) {
	for awake := true; awake; awake = loop.Sleep(ctx, loop.Beat(min(p.limit/2, time.Second))) {
		p.mu.Lock()
		p.tick()
		p.mu.Unlock()
	}
}

func (p *pauses) tick() {
	p.paused, p.awake = p.paused || time.Since(p.awake) > p.limit, time.Now()
}

// take reports whether there has been a pause since it was last called.
func (p *pauses) take() (paused bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.tick()
	paused, p.paused = p.paused, false
	return paused
}

// catchUp returns once no status shows a process whose end its driver had already seen.
func (a *agent) catchUp(ctx context.Context) {
	shown := map[*pb.TaskRef]uint32{}
	a.mu.Lock()
	for id, al := range a.allocs {
		for _, t := range al.status.GetTasks() {
			if t.Pid != 0 {
				shown[&pb.TaskRef{Alloc: id, Task: t.Name}] = t.Pid
			}
		}
	}
	a.mu.Unlock()
	patience, cancel := context.WithTimeout(ctx, findPatience)
	defer cancel()
	for ref, pid := range shown {
		if p, err := a.drivers.holding(ref).Find(patience, ref); err != nil || p.Pid == pid && p.Exit == nil {
			continue
		}
		for a.shows(ref.Alloc, pid) && ctx.Err() == nil {
			time.Sleep(catchUpRetry)
		}
	}
}

// shows leaves out an alloc that is told to stop, which reports nothing until it has.
func (a *agent) shows(id string, pid uint32) bool {
	a.mu.Lock()
	defer a.mu.Unlock()
	al := a.allocs[id]
	return al != nil && al.runner != nil && !al.runner.order.Load().stop &&
		slices.ContainsFunc(al.status.Tasks, func(t *pb.TaskStatus) bool { return t.Pid == pid })
}
