package bench

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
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

// settleTime is long enough for a node to free the memory that a burst of work has used.
const settleTime = 5 * time.Second

func quantile(times []time.Duration, q float64) time.Duration {
	return slices.Sorted(slices.Values(times))[int(q*float64(len(times)-1)+0.5)]
}

func milliseconds(d time.Duration) float64 { return d.Seconds() * 1000 }

func timeOf(do func()) time.Duration {
	began := time.Now()
	do()
	return time.Since(began)
}

// pssBytes returns the processes' proportional share of RAM, mapped files included.
func pssBytes(pids ...int) (bytes float64) {
	for _, pid := range pids {
		rollup, _ := os.ReadFile(fmt.Sprintf("/proc/%d/smaps_rollup", pid))
		if _, rest, ok := strings.Cut(string(rollup), "\nPss:"); ok {
			kB, _ := strconv.ParseFloat(strings.Fields(rest)[0], 64)
			bytes += kB * 1024
		}
	}
	return bytes
}

// cpuPercent returns the share of one core that the processes use over the coming span.
func cpuPercent(span time.Duration, pids ...int) float64 {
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
	time.Sleep(span)
	return 100 * float64(used()-before) / float64(span)
}

// watchWrites returns a function that lists the keys written since the call, as etcdctl would see them.
func watchWrites(b *testing.B, node *rig.Node) func() []*mvccpb.KeyValue {
	b.Helper()
	conn, err := unixsock.NewClient(datadir.SocketPath(node.Dir))
	expect.NoError(b, err)
	b.Cleanup(func() { conn.Close() })
	read := func(req *etcdserverpb.RangeRequest) *etcdserverpb.RangeResponse {
		req.Key = []byte(store.Prefix)
		req.RangeEnd = []byte(clientv3.GetPrefixRangeEnd(store.Prefix))
		response, err := etcdserverpb.NewKVClient(conn).Range(b.Context(), req)
		expect.NoError(b, err)
		return response
	}
	from := read(&etcdserverpb.RangeRequest{CountOnly: true}).Header.Revision
	return func() []*mvccpb.KeyValue { return read(&etcdserverpb.RangeRequest{MinModRevision: from + 1}).Kvs }
}
