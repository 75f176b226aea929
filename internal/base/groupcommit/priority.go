package groupcommit

import (
	"sync"
	"time"
)

// maxYield bounds how long work that can wait is held back.
const maxYield = time.Second

// PriorityGate lets work that can wait give way to urgent work, such as the start of a
// task that is due. The zero value is ready to use.
type PriorityGate struct {
	mu     sync.Mutex    // guards the fields below
	urgent int           // how many urgent calls are running
	idle   chan struct{} // closed when urgent falls to zero; nil unless someone waits for that
}

// RunUrgent runs urgent work. Calls of Yield wait while it does.
func (g *PriorityGate) RunUrgent(work func()) {
	g.addUrgent(1)
	defer g.addUrgent(-1)
	work()
}

func (g *PriorityGate) addUrgent(n int) {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.urgent += n
	if g.urgent == 0 && g.idle != nil {
		close(g.idle)
		g.idle = nil
	}
}

// Yield waits until no urgent work is running, for a second at most.
func (g *PriorityGate) Yield() {
	g.mu.Lock()
	if g.urgent > 0 && g.idle == nil {
		g.idle = make(chan struct{})
	}
	idle := g.idle
	g.mu.Unlock()
	if idle == nil {
		return
	}

	select {
	case <-idle:
	case <-time.After(maxYield):
	}
}
