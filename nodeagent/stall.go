package nodeagent

import (
	"context"
	"slices"
	"sync"
	"time"

	"github.com/jonboulle/clockwork"

	"muster/internal/base/loop"
	"muster/nodeagent/internal/allocrunner"
	"muster/pb"
)

// An agent that was frozen wakes up believing what it last saw. The leader chooses between
// a slot's copies by the first reports of a node that returns, so a task that died meanwhile
// would win over its healthy replacement. After a stall, the agent therefore lets its runners
// catch up before it opens a session.

// catchUpInterval is how often an agent that has woken looks whether its runners have caught up.
const catchUpInterval = 5 * time.Millisecond

// stallDetector notices when this process has not run for a while.
type stallDetector struct {
	clock clockwork.Clock
	limit time.Duration // a longer gap between two ticks is a stall

	mu       sync.Mutex // guards the fields below
	lastTick time.Time
	stalled  bool
}

func newStallDetector(clock clockwork.Clock, limit time.Duration) *stallDetector {
	return &stallDetector{clock: clock, limit: limit, lastTick: clock.Now()}
}

func (d *stallDetector) run(ctx context.Context) {
	for {
		d.mu.Lock()
		d.tick()
		d.mu.Unlock()
		if !sleep(ctx, d.clock, loop.UntilNextTick(min(d.limit/2, time.Second))) {
			return
		}
	}
}

// tick records that the process runs. The caller holds d.mu.
func (d *stallDetector) tick() {
	now := d.clock.Now()
	if now.Sub(d.lastTick) > d.limit {
		d.stalled = true
	}
	d.lastTick = now
}

// takeStall reports whether there has been a stall since it was last called.
func (d *stallDetector) takeStall() bool {
	d.mu.Lock()
	defer d.mu.Unlock()

	d.tick()
	stalled := d.stalled
	d.stalled = false
	return stalled
}

// catchUp returns once no status shows a process whose end its driver has already seen. A
// runner that waits for the disk cannot catch up, so it is waited for only until the node's timeout.
func (a *agent) catchUp(ctx context.Context) {
	type process struct {
		runner *allocrunner.Runner
		task   string
		pid    uint32
	}
	var shown []process
	a.allocs.eachLive(func(entry *allocEntry) {
		for _, t := range entry.status.GetTasks() {
			if t.Pid != 0 {
				shown = append(shown, process{runner: entry.runner, task: t.Name, pid: t.Pid})
			}
		}
	})

	ctx, cancel := context.WithTimeout(ctx, a.Info.Timeout.AsDuration())
	defer cancel()
	findCtx, cancelFind := context.WithTimeout(ctx, allocrunner.FindTimeout)
	defer cancelFind()
	for _, p := range shown {
		if !p.runner.HasExited(findCtx, p.task, p.pid) {
			continue
		}
		for a.allocs.showsProcess(p.runner.Alloc().ID(), p.pid) {
			if !sleep(ctx, a.Clock, catchUpInterval) {
				return
			}
		}
	}
}

// showsProcess reports whether an alloc's status has that pid, and will be corrected.
// An alloc that is stopping reports nothing until it has ended.
func (s *allocSet) showsProcess(id string, pid uint32) bool {
	s.mu.Lock()
	defer s.mu.Unlock()

	entry := s.allocs[id]
	if entry == nil || entry.runner == nil || entry.runner.Alloc().Stopping {
		return false
	}
	return slices.ContainsFunc(entry.status.Tasks, func(t *pb.TaskStatus) bool { return t.Pid == pid })
}
