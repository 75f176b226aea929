package heap

import (
	"context"
	"runtime/debug"
	"runtime/metrics"
	"time"

	"muster/internal/base/loop"
)

const (
	// idleAllocation is in bytes per second. Once a node allocates less, a burst of work is over.
	idleAllocation = 2 << 20
	// minBurst is the least allocation, in bytes, after which the heap is worth trimming.
	minBurst = 4 * idleAllocation
)

// Trim returns free memory to the system after each burst of work, until ctx ends.
// A burst leaves a heap of twice what is live, and Go gives that back only slowly.
func Trim(ctx context.Context) {
	samples := []metrics.Sample{{Name: "/gc/heap/allocs:bytes"}, {Name: "/gc/heap/live:bytes"}}
	var atLastSample, atLastTrim uint64 // the total allocation at those times
	for loop.Sleep(ctx, loop.UntilNextTick(time.Second)) {
		metrics.Read(samples)
		total := samples[0].Value.Uint64()
		live := samples[1].Value.Uint64()

		isIdle := total-atLastSample < idleAllocation
		hadBurst := total-atLastTrim > max(live, minBurst)
		if isIdle && hadBurst {
			debug.FreeOSMemory()
			atLastTrim = total
		}
		atLastSample = total
	}
}
