package bench

import (
	"cmp"
	"fmt"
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

// A benchmark's floor is what its work costs with no orchestrator at all.

// bareStartTime returns how long n tasks take to start as plain processes.
func bareStartTime(b *testing.B, n int, script func(startLog) string) time.Duration {
	b.Helper()
	took, _ := spawnBare(b, n, script)
	return took
}

// spawnBare starts n plain processes. It returns how long that took, and the bytes of memory that each has
// once all have started.
func spawnBare(b *testing.B, n int, script func(startLog) string) (took time.Duration, each float64) {
	b.Helper()
	var pids []int
	started := newStartLog(b)
	began := time.Now()
	for range n {
		cmd := &exec.Cmd{Path: "/bin/sh", Args: []string{"sh", "-c", script(started)}, Env: []string{"PATH=" + os.Getenv("PATH")}}
		expect.NoError(b, cmd.Start())
		defer func() {
			_ = cmd.Process.Kill()
			_ = cmd.Wait()
		}()
		pids = append(pids, cmd.Process.Pid)
	}
	return started.awaitNth(n).Sub(began), pssBytes(pids...) / float64(n)
}

// withBareEtcd runs an etcd cluster on disk, in this process and without TLS, for as long as use runs.
func withBareEtcd(b *testing.B, members int, use func(*clientv3.Client)) {
	b.Helper()
	var configs []*embed.Config
	var peers []string
	for range members {
		c := embed.NewConfig()
		host := rig.NewHost()
		c.Name = host
		c.Dir = rig.TempDir(b)
		c.ZapLoggerBuilder = embed.NewZapLoggerBuilder(zap.NewNop())
		c.ListenPeerUrls = []url.URL{{Scheme: "http", Host: host + ":7461"}}
		c.ListenClientUrls = nil
		c.AdvertiseClientUrls = nil
		c.AdvertisePeerUrls = c.ListenPeerUrls
		c.MaxTxnOps = keysPerTxn
		if members == 1 { // A lone member need not wait for others.
			c.TickMs = 2
			c.ElectionMs = 10
		}
		configs = append(configs, c)
		peers = append(peers, c.InitialClusterFromName(host))
	}

	var first *embed.Etcd
	for _, c := range configs {
		c.InitialCluster = strings.Join(peers, ",")
		e, err := embed.StartEtcd(c)
		expect.NoError(b, err)
		defer e.Close()
		defer e.Server.HardStop() // Without this, Close waits for a quorum.
		first = cmp.Or(first, e)
	}
	select {
	case <-first.Server.ReadyNotify():
	case <-time.After(expect.Timeout):
		b.Fatal("etcd elected no leader")
	}
	client := v3client.New(first.Server)
	defer client.Close()
	use(client)
}

const keysPerTxn = 1000

// bareKeyRate returns how many keys of a placement's size etcd alone commits in a second.
func bareKeyRate(b *testing.B, members, keys int) (perSecond float64) {
	b.Helper()
	withBareEtcd(b, members, func(client *clientv3.Client) {
		random := newRandom()
		value := strings.Repeat("x", 180)
		began := time.Now()
		for range keys / keysPerTxn {
			puts := make([]clientv3.Op, keysPerTxn)
			for i := range puts {
				puts[i] = clientv3.OpPut(fmt.Sprintf("/muster/allocs/default/huge/%016x/placed", random.Uint64()), value)
			}
			_, err := client.Txn(b.Context()).Then(puts...).Commit()
			expect.NoError(b, err)
		}
		perSecond = float64(keys) / time.Since(began).Seconds()
	})
	return perSecond
}
