package nodeagent

import (
	"context"
	"sync"
	"time"

	"muster/nodeagent/internal/allocrunner"
)

const (
	// shutdownSlack is what a shutdown allows beyond the jobs' own delays and timeouts.
	shutdownSlack = 30 * time.Second
	// flushTimeout is how long a shutdown waits for the last statuses to be sent.
	flushTimeout      = 2 * time.Second
	flushPollInterval = 10 * time.Millisecond
)

// stopTasksAtShutdown waits for Config.Shutdown, stops every task, and tells the leader if there is one.
func (a *agent) stopTasksAtShutdown(ctx context.Context) {
	select {
	case <-a.Shutdown:
	case <-ctx.Done():
		return
	}

	// An alloc that comes after this starts nothing.
	stopped := map[*allocrunner.Runner]<-chan struct{}{}
	var longest time.Duration
	a.allocs.eachLive(func(entry *allocEntry) {
		done, limit := entry.runner.Shutdown()
		stopped[entry.runner] = done
		longest = max(longest, limit)
	})
	a.Log.Info("stopping the tasks for a shutdown of the host", "allocs", len(stopped))

	overdue := a.Clock.NewTimer(longest + shutdownSlack)
	defer overdue.Stop()
	for runner, done := range stopped {
		select {
		case <-done:
		case <-overdue.Chan():
			a.Log.Warn("an alloc has not stopped in time, and is left to the host", "alloc", runner.Alloc().ID())
			overdue.Reset(0)
		case <-ctx.Done():
			return
		}
	}

	var releases sync.WaitGroup
	for runner := range stopped {
		releases.Go(func() { runner.DestroyNetwork(ctx) })
	}
	releases.Wait()

	deadline := a.Clock.Now().Add(flushTimeout)
	for a.allocs.isSending() && a.Clock.Now().Before(deadline) && ctx.Err() == nil {
		sleep(ctx, a.Clock, flushPollInterval)
	}
}

// isSending reports whether a session has yet to take some statuses.
func (s *allocSet) isSending() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return len(s.unsent) > 0
}
