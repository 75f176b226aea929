package dispatcher

import (
	"testing"
	"time"
)

func TestSessionsAreDelayedOnlyDuringAFloodOfUpdates(t *testing.T) {
	var limiter updateLimiter
	var delay time.Duration
	now := simEpoch
	for i := range 100 {
		delay = limiter.record(now)
		if delay != 0 {
			t.Fatalf("update %d of a small burst is delayed for %s", i, delay)
		}
	}

	for range 10_000 {
		delay = limiter.record(now)
	}
	if delay != maxUpdateDelay {
		t.Errorf("in a flood a session is delayed for %s, want %s", delay, maxUpdateDelay)
	}

	delay = limiter.record(now.Add(2 * time.Second))
	if delay != 0 {
		t.Errorf("two seconds after the flood a session is still delayed for %s", delay)
	}
}
