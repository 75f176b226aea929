//go:build unix

package store

import (
	"fmt"
	"math/rand/v2"
	"runtime"
	"syscall"
	"testing"
	"time"

	"muster/internal/testing/expect"
	"muster/pb"
	"muster/store/internal/recordjson"
)

// allocsPerCommit is about what one of the reconciler's plans places.
const allocsPerCommit = 1000

// eachCodec runs a benchmark with the store's codec, and again with plain protojson.
func eachCodec(b *testing.B, run func(*testing.B)) {
	b.Run("recordjson", run)

	marshal, unmarshal = recordjson.MarshalSlow, recordjson.UnmarshalSlow
	defer func() { marshal, unmarshal = recordjson.Marshal, recordjson.Unmarshal }()
	b.Run("protojson", run)
}

// cpuTime returns what this process has used, which includes the embedded etcd and the garbage collector.
func cpuTime(b *testing.B) time.Duration {
	var usage syscall.Rusage
	expect.NoError(b, syscall.Getrusage(syscall.RUSAGE_SELF, &usage))
	return time.Duration(usage.Utime.Nano() + usage.Stime.Nano())
}

func liveHeap() int64 {
	var stats runtime.MemStats
	runtime.GC()
	runtime.ReadMemStats(&stats)
	return int64(stats.HeapAlloc)
}

// startAllocs commits the placements of some allocs, and then a status for each, as a leader does when a job starts.
func startAllocs(b *testing.B, st *Store, first int, ids *rand.Rand) {
	now := pb.Time(time.Now())
	running := &pb.Status{
		State:  pb.Status_running,
		Health: pb.Status_healthy,
		Tasks:  []*pb.TaskStatus{{Name: "main", State: pb.TaskStatus_running, Pid: 12345, Since: now}},
	}
	var reports []StatusReport
	plan := draft(st, web, func(_ *State, c *Change) {
		for i := first; i < first+allocsPerCommit; i++ {
			id, node := fmt.Sprintf("%016x", ids.Uint64()), fmt.Sprintf("node-%04d", i%1000)
			placed := &pb.Placed{
				JobId: "0123456789abcdef", Group: "app", Index: uint32(i), Attempt: 1, Node: node,
				Change: 1, Cpu: 100, Memory: 64, Disk: 300, Time: now, Priority: 50, Score: 731,
			}
			c.Place = append(c.Place, Placement{Alloc: id, Placed: placed})
			reports = append(reports, StatusReport{Node: node, Alloc: id, Status: running})
		}
	})
	expect.NoError(b, st.Commit(plan))
	expect.NoError(b, st.PutStatuses(reports))
}

func leadWithJob(b *testing.B) *Store {
	st := lead(b, startEtcd(b), "a")
	_, err := submit(st, web, 1)
	expect.NoError(b, err)
	return st
}

// BenchmarkCommit times whole commits: the encoding, an embedded etcd's transaction, the watch, and the decoding
// into the mirror. One operation starts allocsPerCommit allocs. The state grows as it runs, so compare runs that
// have the same count, as with -benchtime 100x.
func BenchmarkCommit(b *testing.B) {
	eachCodec(b, func(b *testing.B) {
		st := leadWithJob(b)
		ids := rand.New(rand.NewPCG(1, 1))
		allocs := 0
		b.ReportAllocs()

		before := cpuTime(b)
		for b.Loop() {
			startAllocs(b, st, allocs, ids)
			allocs += allocsPerCommit
		}
		b.ReportMetric(float64(cpuTime(b)-before)/float64(b.N), "cpu-ns/op")
	})
}

// BenchmarkLoad times the loading of a mirror with 100,000 running allocs, and reports the memory that it keeps.
func BenchmarkLoad(b *testing.B) {
	const allocs = 100_000
	st := leadWithJob(b)
	ids := rand.New(rand.NewPCG(1, 1))
	for first := 0; first < allocs; first += allocsPerCommit {
		startAllocs(b, st, first, ids)
	}

	eachCodec(b, func(b *testing.B) {
		var mirror *Mirror
		b.ReportAllocs()

		heapBefore, cpuBefore := liveHeap(), cpuTime(b)
		for b.Loop() {
			var err error
			mirror, err = Load(b.Context(), st.client)
			expect.NoError(b, err)
		}
		b.ReportMetric(float64(cpuTime(b)-cpuBefore)/float64(b.N), "cpu-ns/op")
		b.ReportMetric(float64(liveHeap()-heapBefore)/allocs, "kept-B/alloc")
		runtime.KeepAlive(mirror)
	})
}
