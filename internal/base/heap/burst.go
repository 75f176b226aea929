// Package heap fits the garbage collector to a process that is mostly idle and works in bursts.
package heap

import (
	"runtime/debug"
	"runtime/metrics"
	"sync"
	"time"
)

const (
	// burstRoom is how many bytes of garbage a burst may make between collections, on top of the usual.
	burstRoom = 16 << 20
	// smallestHeap is the least by which the collector sets its pace.
	smallestHeap = 4 << 20
	// burstPause is how long after the last call of ExpectBurst a burst is over.
	burstPause = 2 * time.Second
)

var burst struct {
	mu           sync.Mutex  // guards the fields below
	end          *time.Timer // nil outside a burst
	usualPercent int
}

// ExpectBurst has the collector run less often for a while, and then returns the memory that this took.
// A small heap is otherwise collected every few megabytes, which slows hundreds of starts by some percent.
func ExpectBurst() {
	burst.mu.Lock()
	defer burst.mu.Unlock()
	if burst.end != nil {
		if extended := burst.end.Stop(); extended {
			burst.end.Reset(burstPause)
		}
		return
	}

	samples := []metrics.Sample{{Name: "/gc/gogc:percent"}, {Name: "/gc/heap/live:bytes"}}
	metrics.Read(samples)
	burst.usualPercent = int(samples[0].Value.Uint64())
	if burst.usualPercent < 0 { // GOGC is off.
		return
	}
	live := max(samples[1].Value.Uint64(), smallestHeap)
	debug.SetGCPercent(burst.usualPercent + int(100*burstRoom/live))
	burst.end = time.AfterFunc(burstPause, endBurst)
}

func endBurst() {
	burst.mu.Lock()
	debug.SetGCPercent(burst.usualPercent)
	burst.end = nil
	burst.mu.Unlock()
	debug.FreeOSMemory()
}
