package nodeagent

import (
	"context"
	"slices"
	"sync"
	"time"

	"github.com/jonboulle/clockwork"

	"muster/internal/base/loop"
	"muster/pb"
)

// updateQueue applies the leader's updates in order. Each waits for the disk, so this is done
// apart from the sessions, which go on with their heartbeats, end and begin meanwhile.
//
// The queue cannot grow for long. The leader ends a session whose updates go unacknowledged
// for the node's timeout, and the next session's full set replaces all that is queued.
type updateQueue struct {
	allocs *allocSet
	clock  clockwork.Clock
	added  chan struct{} // receives when waiting has grown

	mu        sync.Mutex // guards the fields below, and is never held across I/O
	waiting   []queuedUpdate
	busySince time.Time // when the update that is being applied was taken, or zero
}

// queuedUpdate is a complete update, with the session that is to acknowledge it.
type queuedUpdate struct {
	session *session
	update  *pb.SetUpdate
	number  uint64 // of its last chunk
	full    bool   // it is a whole set, and not a diff
}

func newUpdateQueue(allocs *allocSet, clock clockwork.Clock) *updateQueue {
	return &updateQueue{allocs: allocs, clock: clock, added: make(chan struct{}, 1)}
}

// add does not block.
func (q *updateQueue) add(u queuedUpdate) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if u.full {
		q.waiting = nil
	}
	q.waiting = append(q.waiting, u)
	loop.Notify(q.added)
}

func (q *updateQueue) run(ctx context.Context) {
	var failed *session // the rest of this session's updates build on one that was not applied
	for ctx.Err() == nil {
		u, ok := q.take()
		if !ok {
			select {
			case <-q.added:
			case <-ctx.Done():
			}
			continue
		}
		if u.session == failed {
			continue
		}

		orphansChanged, err := q.allocs.apply(u.update, u.full)
		// While the disk kept this update waiting, the leader may have taken its new allocs back.
		if !q.holdsFullSet() {
			q.allocs.launchAdded()
		}
		if err != nil {
			failed = u.session
			u.session.hangUp(err)
			continue
		}
		u.session.acknowledge(u.number, orphansChanged)
	}
}

// take returns the next update, if there is one.
func (q *updateQueue) take() (u queuedUpdate, ok bool) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if len(q.waiting) == 0 {
		q.busySince = time.Time{}
		return queuedUpdate{}, false
	}
	u = q.waiting[0]
	q.waiting = slices.Delete(q.waiting, 0, 1)
	q.busySince = q.clock.Now()
	return u, true
}

func (q *updateQueue) holdsFullSet() bool {
	q.mu.Lock()
	defer q.mu.Unlock()
	return len(q.waiting) > 0 && q.waiting[0].full
}

// isStalled reports whether one update has been waiting for the disk for at least that long.
func (q *updateQueue) isStalled(limit time.Duration) bool {
	q.mu.Lock()
	defer q.mu.Unlock()
	return !q.busySince.IsZero() && q.clock.Since(q.busySince) >= limit
}
