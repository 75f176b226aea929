package throttle

import (
	"runtime"
	"sync"
	"sync/atomic"
	"testing"
)

func TestABystanderWaitsForAFewOfACrowdAndNotForAll(t *testing.T) {
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(1)) // so that turns are counted, and not timed
	const size = 10_000
	var served atomic.Int64
	var crowd sync.WaitGroup
	for range cap(turnstile) {
		turnstile <- struct{}{}
	}
	for range size {
		crowd.Go(func() {
			Queue()
			served.Add(1)
		})
	}
	for range cap(turnstile) {
		<-turnstile
	}
	var most int64
	for seen := int64(0); seen < size; {
		runtime.Gosched()
		now := served.Load()
		most, seen = max(most, now-seen), now
	}
	if crowd.Wait(); most > size/4 {
		t.Errorf("%d of %d were served between two of the bystander's turns", most, size)
	}
}
