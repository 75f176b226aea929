package dispatcher

import (
	"testing"
	"time"

	"muster/pb"
)

func TestAWrongClockIsToldFromASlowHeartbeat(t *testing.T) {
	l := startLeader(t)
	a := l.join("a", noTimeout)
	skewAfter := func(offsets ...time.Duration) time.Duration {
		for _, offset := range offsets {
			a.sendHeartbeat(&pb.Heartbeat{Time: pb.Time(time.Now().Add(offset))})
		}
		a.report(nil) // Its answer comes after the heartbeats have been handled.
		return l.dispatcher.ClockSkews()["a"].Round(time.Hour)
	}

	got := skewAfter(-5*time.Hour, -5*time.Hour)
	if got != 0 {
		t.Errorf("after two late heartbeats the clock is said to be %s ahead", got)
	}
	got = skewAfter(3*time.Hour, 3*time.Hour, 3*time.Hour)
	if got != 3*time.Hour {
		t.Errorf("the clock is said to be %s ahead, want 3h", got)
	}
}
