package allocrunner

import (
	"context"
	"sync"

	"golang.org/x/sync/semaphore"

	"muster/nodeagent/internal/taskenv"
	"muster/nodeagent/internal/template"
)

const (
	// smallStart is the size of variables and settings up to which a start never waits for memory.
	// It is about what a runner and its goroutines take anyway.
	smallStart = 32 << 10
	// startBudget is how much of them one driver's larger starts may have under way. On its way
	// to the process, a start holds a few copies of its share.
	startBudget = taskenv.MaxSize
)

// startMemory bounds the memory that a node's starts take. A start holds its share only while its
// driver starts it: not while it waits for a download, an image or the leader. The zero value is ready for use.
type startMemory struct {
	mu sync.Mutex // guards the fields below
	// Each driver has its own budget, so that an engine which hangs holds up no process.
	budgets   map[string]*semaphore.Weighted
	templates template.Limiter
}

func (m *startMemory) templateLimiter() template.Limiter {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.templates == nil {
		m.templates = template.NewLimiter()
	}
	return m.templates
}

func (m *startMemory) budgetOf(driverName string) *semaphore.Weighted {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.budgets == nil {
		m.budgets = map[string]*semaphore.Weighted{}
	}
	if m.budgets[driverName] == nil {
		m.budgets[driverName] = semaphore.NewWeighted(startBudget)
	}
	return m.budgets[driverName]
}

// acquire waits until a start of that size may go on, or returns false if ctx ends first.
// size must not be over taskenv.MaxSize.
func (m *startMemory) acquire(ctx context.Context, driverName string, size int) (release func(), ok bool) {
	if size <= smallStart {
		return func() {}, true
	}

	budget := m.budgetOf(driverName)
	if err := budget.Acquire(ctx, int64(size)); err != nil {
		return nil, false
	}
	return func() { budget.Release(int64(size)) }, true
}
