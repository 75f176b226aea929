package nodeagent

import (
	"time"

	"muster/nodeagent/internal/keeper"
)

// lease is the last time at which the node is known to have been in touch with the leader. An
// alloc with a stop_on_client_after ends when that is too long ago. The keeper shares the
// lease, and its times are the machine's uptime, so it does not go by the agent's clock.
type lease struct {
	keeper *keeper.Client
	allocs *allocSet
}

func (l *lease) age() time.Duration { return l.keeper.LeaseAge() }

// shortestLimit returns the least stop_on_client_after of the live allocs, or zero if none has one.
func (l *lease) shortestLimit() time.Duration {
	var shortest time.Duration
	l.allocs.eachLive(func(entry *allocEntry) {
		limit := entry.runner.Alloc().LeaseLimit()
		if limit == 0 {
			return
		}
		if shortest == 0 || limit < shortest {
			shortest = limit
		}
	})
	return shortest
}

// request returns what a heartbeat carries to ask for the lease. That is zero if no
// alloc needs one, since an answer costs the leader a round with its quorum.
func (l *lease) request() int64 {
	if l.shortestLimit() == 0 {
		return 0
	}
	return int64(keeper.Uptime())
}

// renew takes the leader's answer to a request, which is that request again. An alloc
// for which the lease had already expired may have been replaced, so it still ends.
func (l *lease) renew(request int64) {
	age := l.age()
	l.allocs.eachLive(func(entry *allocEntry) { entry.runner.CheckLease(age) })
	l.keeper.Renew(time.Duration(request))
}
