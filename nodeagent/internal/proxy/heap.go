package proxy

import (
	"runtime/debug"
	"runtime/metrics"
	"time"
)

// Nearly all that a request allocates is garbage at its end. A small heap would be collected
// very often at the usual pace, so it may grow further between collections than a large one.
const (
	smallHeap        = 12 << 20
	smallHeapPercent = 300
	largeHeapPercent = 100
)

// paceHeap keeps the pace of garbage collection suited to the heap's size, for the life of the process.
func paceHeap() {
	live := []metrics.Sample{{Name: "/gc/heap/live:bytes"}}
	for current := 0; ; time.Sleep(reportInterval) {
		metrics.Read(live)
		percent := largeHeapPercent
		if live[0].Value.Uint64() < smallHeap {
			percent = smallHeapPercent
		}
		if percent != current { // Setting it stops every goroutine.
			current = percent
			debug.SetGCPercent(percent)
		}
	}
}
