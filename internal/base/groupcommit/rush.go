package groupcommit

import (
	"sync"
	"time"
)

// longestYield bounds how long work that can wait does.
const longestYield = time.Second

// Rush lets work that can wait give way to work that cannot, such as the start of a task that is due.
type Rush struct {
	mu     sync.Mutex // guards the fields below
	active int
	over   chan struct{} // closed when active falls to zero; nil if no one waits for that
}

// Do runs urgent work.
func (r *Rush) Do(urgent func()) {
	r.add(1)
	defer r.add(-1)
	urgent()
}

func (r *Rush) add(n int) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.active += n; r.active == 0 && r.over != nil {
		close(r.over)
		r.over = nil
	}
}

// Yield returns at once if there is no urgent work, and else when there is none, or after a second.
func (r *Rush) Yield() {
	r.mu.Lock()
	if r.active > 0 && r.over == nil {
		r.over = make(chan struct{})
	}
	over := r.over
	r.mu.Unlock()
	if over != nil {
		select {
		case <-over:
		case <-time.After(longestYield):
		}
	}
}
