package bench

import (
	"cmp"
	"fmt"
	"math/rand/v2"
	"net/url"
	"os"
	"os/exec"
	"strings"
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/server/v3/embed"
	"go.etcd.io/etcd/server/v3/etcdserver/api/v3client"
	"go.uber.org/zap"

	"muster/internal/testing/expect"
	"muster/internal/testing/rig"
)

// The floor is what a row's work costs with no orchestrator at all.

// floor returns how long n tasks take to start.
func floor(b *testing.B, n int, script func(probe) string) time.Duration {
	b.Helper()
	took, _ := spawn(b, n, script)
	return took
}

// spawn also returns the bytes of memory that each task has, once all have started.
func spawn(b *testing.B, n int, script func(probe) string) (took time.Duration, each float64) {
	b.Helper()
	var pids []int
	p, began := newProbe(b), time.Now()
	for range n {
		cmd := &exec.Cmd{Path: "/bin/sh", Args: []string{"sh", "-c", script(p)}, Env: []string{"PATH=" + os.Getenv("PATH")}}
		expect.NoError(b, cmd.Start())
		defer func() { _, _ = cmd.Process.Kill(), cmd.Wait() }()
		pids = append(pids, cmd.Process.Pid)
	}
	return p.nth(n).Sub(began), memory(pids...) / float64(n)
}

// bareEtcd runs a cluster on disk, in this process and without TLS, for as long as use does.
func bareEtcd(b *testing.B, members int, use func(*clientv3.Client)) {
	b.Helper()
	var configs []*embed.Config
	var peers []string
	for range members {
		c, host := embed.NewConfig(), rig.NewHost()
		c.Name, c.Dir, c.ZapLoggerBuilder = host, rig.TempDir(b), embed.NewZapLoggerBuilder(zap.NewNop())
		c.ListenPeerUrls, c.ListenClientUrls, c.AdvertiseClientUrls = []url.URL{{Scheme: "http", Host: host + ":7461"}}, nil, nil
		c.AdvertisePeerUrls, c.MaxTxnOps = c.ListenPeerUrls, keysPerTxn
		if members == 1 { // it has no one to wait for
			c.TickMs, c.ElectionMs = 2, 10
		}
		configs, peers = append(configs, c), append(peers, c.InitialClusterFromName(host))
	}
	var first *embed.Etcd
	for _, c := range configs {
		c.InitialCluster = strings.Join(peers, ",")
		e, err := embed.StartEtcd(c)
		expect.NoError(b, err)
		defer e.Close()
		defer e.Server.HardStop() // else Close waits for a quorum
		first = cmp.Or(first, e)
	}
	select {
	case <-first.Server.ReadyNotify():
	case <-time.After(expect.Patience):
		b.Fatal("etcd elected no leader")
	}
	client := v3client.New(first.Server)
	defer client.Close()
	use(client)
}

const keysPerTxn = 1000

// keyRate returns how many keys of a placement's size etcd alone commits in a second.
func keyRate(b *testing.B, members, keys int) (perSecond float64) {
	b.Helper()
	bareEtcd(b, members, func(client *clientv3.Client) {
		value, began := strings.Repeat("x", 180), time.Now()
		for range keys / keysPerTxn {
			puts := make([]clientv3.Op, keysPerTxn)
			for i := range puts {
				puts[i] = clientv3.OpPut(fmt.Sprintf("/muster/allocs/default/huge/%016x/placed", rand.Uint64()), value)
			}
			_, err := client.Txn(b.Context()).Then(puts...).Commit()
			expect.NoError(b, err)
		}
		perSecond = float64(keys) / time.Since(began).Seconds()
	})
	return perSecond
}
