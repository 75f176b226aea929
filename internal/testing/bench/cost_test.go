package bench

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"go.etcd.io/etcd/api/v3/mvccpb"

	"muster/store"
)

// planBytes sums the keys and values of what the leader decided, which is all but the job's version and the statuses.
func planBytes(kvs []*mvccpb.KeyValue) (n int) {
	for _, kv := range kvs {
		if key := string(kv.Key); !strings.HasPrefix(key, store.Prefix+"versions/") && !strings.HasSuffix(key, "/status") {
			n += len(kv.Key) + len(kv.Value)
		}
	}
	return n
}

// A store that wrote whole allocs would write the job's spec again with each placement and each stop.
func BenchmarkPlanBytes(b *testing.B) {
	const allocs = 1000
	for _, size := range []int{1000, 100_000} {
		b.Run(fmt.Sprintf("job=%dkB", size/1000), func(b *testing.B) {
			c := startCluster(b, 1)
			f := newFleet(c, 10)
			j := f.job("web", allocs)
			j.task = padding(size - len(j.String()))

			writes := watchWrites(b, c.Nodes[0])
			c.submit(j)
			f.awaitHeld(allocs)
			placed := planBytes(writes())
			writes = watchWrites(b, c.Nodes[0])
			c.requestStop("web")
			f.awaitStops(allocs)
			stopped := planBytes(writes())

			b.ReportMetric(float64(placed)/allocs, "B/placement")
			b.ReportMetric(float64(stopped)/allocs, "B/stop")
			b.ReportMetric(float64(placed)/allocs+float64(f.specBytes.Load()), "B/whole-alloc")
		})
	}
}

func BenchmarkFootprint(b *testing.B) {
	runOnEachOrchestrator(b, manyTasks, nomadManyTasks, func(b *testing.B, o orchestrator, tasks int) {
		time.Sleep(2 * settleTime)
		b.ReportMetric(cpuPercent(20*time.Second, o.pids()...)/3, "idle-node-%cpu")
		idle := pssBytes(o.pids()...)
		log := o.logBytes()
		started := newStartLog(b)
		n := float64(tasks)
		b.ReportMetric(idle/3/(1<<20), "idle-node-MiB")

		o.submit(job{name: "wide", kind: "service", count: tasks, script: started.serviceScript()})
		started.awaitNth(tasks)
		o.awaitDeployed("wide")
		b.ReportMetric((pssBytes(o.pids()...)-idle)/n/(1<<20), "MiB/task")
		placed := o.logBytes()
		b.ReportMetric(float64(placed-log)/n, "log-B/placed")
		o.stop("wide")
		b.ReportMetric(float64(o.logBytes()-placed)/n, "log-B/stopped")
		_, bare := spawnBare(b, tasks, startLog.serviceScript)
		b.ReportMetric(bare/(1<<20), "floor-MiB/task")
	})
}
