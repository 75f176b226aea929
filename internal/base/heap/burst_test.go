package heap

import (
	"runtime/debug"
	"runtime/metrics"
	"testing"
	"testing/synctest"
	"time"
)

func gcPercent() int {
	sample := []metrics.Sample{{Name: "/gc/gogc:percent"}}
	metrics.Read(sample)
	return int(sample[0].Value.Uint64())
}

func TestTheCollectorHasItsUsualPaceAfterABurst(t *testing.T) {
	for _, usual := range []int{100, 50, -1} {
		synctest.Test(t, func(t *testing.T) {
			defer debug.SetGCPercent(debug.SetGCPercent(usual))
			for range 3 {
				ExpectBurst()
				time.Sleep(burstPause - time.Second)
				if slower := gcPercent() > usual; slower != (usual > 0) {
					t.Errorf("GOGC went from %d to %d in a burst", usual, gcPercent())
				}
			}
			time.Sleep(burstPause)
			if gcPercent() != usual {
				t.Errorf("GOGC was %d before the burst, and is %d after it", usual, gcPercent())
			}
		})
	}
}
