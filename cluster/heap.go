package cluster

import (
	"context"
	"runtime/debug"
	"runtime/metrics"
	"time"

	"muster/internal/base/loop"
)

// A burst of work leaves a heap of twice what is live, and Go gives that back
// only slowly. Once a node allocates less than this in a second, the burst is over.
const calmRate = 2 << 20

// trimHeap returns what each burst has left to the system.
func trimHeap(ctx context.Context) {
	samples := []metrics.Sample{{Name: "/gc/heap/allocs:bytes"}, {Name: "/gc/heap/live:bytes"}}
	for last, trimmed := uint64(0), uint64(0); loop.Sleep(ctx, loop.Beat(time.Second)); {
		metrics.Read(samples)
		total, live := samples[0].Value.Uint64(), samples[1].Value.Uint64()
		if total-last < calmRate && total-trimmed > max(live, 4*calmRate) {
			debug.FreeOSMemory()
			trimmed = total
		}
		last = total
	}
}
