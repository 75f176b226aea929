package bench

import (
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"testing"
	"time"

	"go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	clientv3 "go.etcd.io/etcd/client/v3"

	"muster/internal/base/datadir"
	"muster/internal/base/unixsock"
	"muster/internal/testing/expect"
	"muster/internal/testing/rig"
	"muster/store"
)

// watchWrites returns a function that lists the keys written since the call, as etcdctl would see them.
func watchWrites(b *testing.B, node *rig.Node) func() []*mvccpb.KeyValue {
	b.Helper()
	conn, err := unixsock.NewClient(datadir.Socket(node.Dir))
	expect.NoError(b, err)
	b.Cleanup(func() { conn.Close() })
	read := func(req *etcdserverpb.RangeRequest) *etcdserverpb.RangeResponse {
		req.Key, req.RangeEnd = []byte(store.Prefix), []byte(clientv3.GetPrefixRangeEnd(store.Prefix))
		response, err := etcdserverpb.NewKVClient(conn).Range(b.Context(), req)
		expect.NoError(b, err)
		return response
	}
	from := read(&etcdserverpb.RangeRequest{CountOnly: true}).Header.Revision
	return func() []*mvccpb.KeyValue { return read(&etcdserverpb.RangeRequest{MinModRevision: from + 1}).Kvs }
}

// bytesOf sums the keys and values of what the leader decided: all but the job's version and the statuses.
func bytesOf(kvs []*mvccpb.KeyValue) (n int) {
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
			c := start(b, 1)
			f := newFleet(c, 10)
			j := f.job("web", allocs)
			j.task = padding(size - len(j.String()))

			writes := watchWrites(b, c.Nodes[0])
			c.submit(j)
			f.awaitHeld(allocs)
			placed := bytesOf(writes())
			writes = watchWrites(b, c.Nodes[0])
			c.orderStop("web")
			f.awaitStops(allocs)
			stopped := bytesOf(writes())

			b.ReportMetric(float64(placed)/allocs, "B/placement")
			b.ReportMetric(float64(stopped)/allocs, "B/stop")
			b.ReportMetric(float64(placed)/allocs+float64(f.specBytes.Load()), "B/whole-alloc")
		})
	}
}

// logBytes leaves out the zeros with which etcd fills its files ahead of time.
func (c cluster) logBytes() (n int) {
	files, _ := filepath.Glob(filepath.Join(c.Nodes[0].Dir, "etcd", "member", "wal", "*.wal"))
	for _, file := range files {
		content, _ := os.ReadFile(file)
		n += len(strings.TrimRight(string(content), "\x00"))
	}
	return n
}

func BenchmarkFootprint(b *testing.B) {
	beside(b, wide, nomadWide, func(b *testing.B, o orchestrator, tasks int) {
		time.Sleep(2 * settling)
		b.ReportMetric(cpuPercent(20*time.Second, o.pids()...)/3, "idle-node-%cpu")
		idle, log, p, n := memory(o.pids()...), o.logBytes(), newProbe(b), float64(tasks)
		b.ReportMetric(idle/3/(1<<20), "idle-node-MiB")

		o.submit(job{name: "wide", kind: "service", count: tasks, script: p.lasting()})
		p.nth(tasks)
		o.awaitDeployed("wide")
		b.ReportMetric((memory(o.pids()...)-idle)/n/(1<<20), "MiB/task")
		placed := o.logBytes()
		b.ReportMetric(float64(placed-log)/n, "log-B/placed")
		o.stop("wide")
		b.ReportMetric(float64(o.logBytes()-placed)/n, "log-B/stopped")
		_, bare := spawn(b, tasks, probe.lasting)
		b.ReportMetric(bare/(1<<20), "floor-MiB/task")
	})
}

// memory returns the processes' share of RAM, mapped files included, in bytes.
func memory(pids ...int) (bytes float64) {
	for _, pid := range pids {
		rollup, _ := os.ReadFile(fmt.Sprintf("/proc/%d/smaps_rollup", pid))
		if _, rest, ok := strings.Cut(string(rollup), "\nPss:"); ok {
			kB, _ := strconv.ParseFloat(strings.Fields(rest)[0], 64)
			bytes += kB * 1024
		}
	}
	return bytes
}

// cpuPercent returns the share of one core that the processes use over the next while.
func cpuPercent(while time.Duration, pids ...int) float64 {
	used := func() (sum time.Duration) {
		for _, pid := range pids {
			threads, _ := filepath.Glob(fmt.Sprintf("/proc/%d/task/*/schedstat", pid))
			for _, thread := range threads {
				stat, _ := os.ReadFile(thread)
				first, _, _ := strings.Cut(string(stat), " ")
				nanoseconds, _ := strconv.ParseInt(first, 10, 64)
				sum += time.Duration(nanoseconds)
			}
		}
		return sum
	}
	before := used()
	time.Sleep(while)
	return 100 * float64(used()-before) / float64(while)
}
