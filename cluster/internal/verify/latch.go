package verify

import "sync"

// latch is a flag that stays set once it is set, and that can be waited for.
type latch struct {
	done <-chan struct{}
	set  func()
}

func newLatch() latch {
	done := make(chan struct{})
	return latch{done: done, set: sync.OnceFunc(func() { close(done) })}
}

func (l latch) isSet() bool {
	select {
	case <-l.done:
		return true
	default:
		return false
	}
}
