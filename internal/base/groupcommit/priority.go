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
	turn   chan struct{} // closed when the callers of Yield may go on; nil if there are none
	limit  *time.Timer   // closes turn if the urgent work goes on for too long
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
	if g.urgent == 0 {
		g.releaseLocked()
	}
}

func (g *PriorityGate) release() {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.releaseLocked()
}

func (g *PriorityGate) releaseLocked() {
	if g.turn != nil {
		g.limit.Stop()
		close(g.turn)
		g.turn = nil
	}
}

// Yield waits until no urgent work is running, for a second at most. All that
// wait go on together, so that what they write can share a commit.
func (g *PriorityGate) Yield() { <-g.Turn() }

// Turn returns a channel that is closed when Yield would return.
func (g *PriorityGate) Turn() <-chan struct{} {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.urgent == 0 {
		return now
	}
	if g.turn == nil {
		g.turn = make(chan struct{})
		g.limit = time.AfterFunc(maxYield, g.release)
	}
	return g.turn
}

// now is a turn that has come.
var now = func() chan struct{} {
	turn := make(chan struct{})
	close(turn)
	return turn
}()
