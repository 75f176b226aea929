package throttle

import (
	"runtime"
	"sync"
	"sync/atomic"
	"testing"
)

func TestAnotherGoroutineWaitsForAFewCallersAndNotForAll(t *testing.T) {
	// With one thread the test can count turns, and need not time them.
	procs := runtime.GOMAXPROCS(1)
	defer runtime.GOMAXPROCS(procs)

	// The semaphore is held while the callers start, so that they go all at once.
	const count = 10_000
	var served atomic.Int64
	var callers sync.WaitGroup
	for range cap(yielding) {
		yielding <- struct{}{}
	}
	for range count {
		callers.Go(func() {
			Yield()
			served.Add(1)
		})
	}
	for range cap(yielding) {
		<-yielding
	}

	var seen, most int64
	for seen < count {
		runtime.Gosched()
		now := served.Load()
		most = max(most, now-seen)
		seen = now
	}
	callers.Wait()
	if most > count/4 {
		t.Errorf("%d of %d callers were served between two turns of another goroutine", most, count)
	}
}
