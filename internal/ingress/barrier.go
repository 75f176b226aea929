package ingress

import (
	"context"
	"slices"
	"time"

	"google.golang.org/protobuf/types/known/durationpb"

	"muster/internal/base/loop"
	"muster/pb"
)

// recheckInterval is how often a barrier asks again who is expected to pass it.
const recheckInterval = 500 * time.Millisecond

type barrier struct {
	*pb.Barrier
	passedBy map[string]bool
}

// Await returns once each follower that expected names has passed a barrier for some backends, which may be none.
// One that does not follow yet is waited for. It reports false if the time has passed first, or ctx has ended.
func (h *Hub) Await(ctx context.Context, backends []string, timeout time.Duration, expected func() []string) bool {
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	h.mu.Lock()
	h.lastBarrier++
	b := &barrier{Barrier: &pb.Barrier{Id: h.lastBarrier, Backends: backends, Timeout: durationpb.New(timeout)}, passedBy: map[string]bool{}}
	h.barriers[b.Id] = b
	for f := range h.followers {
		loop.Notify(f.ready)
	}
	h.mu.Unlock()
	defer func() {
		h.mu.Lock()
		defer h.mu.Unlock()
		delete(h.barriers, b.Id)
	}()

	for {
		h.mu.Lock()
		progress := h.progress
		h.mu.Unlock()
		names := expected()
		h.mu.Lock()
		isPassed := !slices.ContainsFunc(names, func(name string) bool { return !b.passedBy[name] })
		h.mu.Unlock()
		if isPassed {
			return true
		}
		select {
		case <-progress:
		case <-time.After(recheckInterval):
		case <-ctx.Done():
			return false
		}
	}
}

// Pass records that a follower has passed some barriers.
func (h *Hub) Pass(name string, ids []uint64) {
	h.mu.Lock()
	defer h.mu.Unlock()
	for _, id := range ids {
		if b := h.barriers[id]; b != nil {
			b.passedBy[name] = true
			h.noteProgressLocked()
		}
	}
}

func (h *Hub) noteProgressLocked() {
	close(h.progress)
	h.progress = make(chan struct{})
}

func (h *Hub) takeBarriersLocked(f *follower) []*pb.Barrier {
	var barriers []*pb.Barrier
	for id, b := range h.barriers {
		if id > f.sentBarrier {
			barriers = append(barriers, b.Barrier)
		}
	}
	f.sentBarrier = h.lastBarrier
	return barriers
}
