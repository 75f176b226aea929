package docker

import (
	"context"
	"sync"
)

// sharedCalls lets callers that want the same thing done share one call. Unlike
// singleflight it shares only success, since a failure may be due to one caller's context.
type sharedCalls struct {
	mu     sync.Mutex // guards active
	active map[string]*sharedCall
}

type sharedCall struct {
	done chan struct{}
	err  error // is set before done is closed
}

// do calls work, unless a call with the same key is under way and succeeds.
func (s *sharedCalls) do(ctx context.Context, key string, work func() error) error {
	for {
		call, isNew := s.join(key)
		if isNew {
			call.err = work()
			s.finish(key, call)
			return call.err
		}

		select {
		case <-call.done:
			if call.err == nil {
				return nil
			}
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}

// join returns the call that is under way for a key, or else a new one that the caller must make.
func (s *sharedCalls) join(key string) (call *sharedCall, isNew bool) {
	s.mu.Lock()
	defer s.mu.Unlock()

	if call := s.active[key]; call != nil {
		return call, false
	}
	if s.active == nil {
		s.active = map[string]*sharedCall{}
	}
	call = &sharedCall{done: make(chan struct{})}
	s.active[key] = call
	return call, true
}

func (s *sharedCalls) finish(key string, call *sharedCall) {
	s.mu.Lock()
	delete(s.active, key)
	s.mu.Unlock()
	close(call.done)
}
