package control

import (
	"context"
	"crypto/rand"
	"log/slog"
	"net/url"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/server/v3/embed"
	"go.etcd.io/etcd/server/v3/etcdserver/api/v3client"
	"go.uber.org/zap"
	"google.golang.org/protobuf/types/known/durationpb"

	"muster/dispatcher"
	"muster/internal/auth/caller"
	"muster/internal/base/freeport"
	"muster/internal/server/ingress"
	"muster/internal/testing/expect"
	"muster/pb"
	"muster/reconciler"
	"muster/store"
)

// testLeader is a Server on a real etcd.
type testLeader struct {
	*Server
	t       testing.TB
	ctx     context.Context // of a caller
	etcd    *clientv3.Client
	commits atomic.Int64 // transactions that were sent to etcd, whether or not they held
}

// oneMember is the Members of a cluster of one.
type oneMember struct{}

func (oneMember) Addresses() []string        { return []string{"127.0.0.1:7460"} }
func (oneMember) Tolerance(int) int          { return 0 }
func (oneMember) Describe(*pb.ClusterStatus) {}

func (oneMember) RemoveMember(_ context.Context, _ string, forget func() error) error {
	return forget()
}

func startLeader(t testing.TB) *testLeader {
	t.Helper()
	address, err := freeport.Pair()
	expect.NoError(t, err)
	c := embed.NewConfig()
	c.Dir = t.TempDir()
	c.ZapLoggerBuilder = embed.NewZapLoggerBuilder(zap.NewNop())
	c.ListenPeerUrls = []url.URL{{Scheme: "http", Host: address}}
	c.AdvertisePeerUrls = c.ListenPeerUrls
	c.ListenClientUrls = nil
	c.AdvertiseClientUrls = nil
	c.InitialCluster = c.InitialClusterFromName(c.Name)
	c.MaxTxnOps = store.MaxTxnOps
	c.MaxRequestBytes = store.MaxTxnBytes
	c.TickMs = 10
	c.ElectionMs = 100

	e, err := embed.StartEtcd(c)
	expect.NoError(t, err)
	t.Cleanup(e.Close)
	<-e.Server.ReadyNotify()
	client := v3client.New(e.Server)
	t.Cleanup(func() { client.Close() })
	return elect(t, client, &pb.Credentials{SecretKey: []byte(rand.Text() + rand.Text())[:32]})
}

// successor begins the next leadership with a mirror of its own, as another member would.
func (l *testLeader) successor() *testLeader { return elect(l.t, l.etcd, l.Credentials()) }

func elect(t testing.TB, client *clientv3.Client, credentials *pb.Credentials) *testLeader {
	t.Helper()
	mirror, err := store.Load(t.Context(), client)
	expect.NoError(t, err)
	var following sync.WaitGroup
	following.Go(func() { _ = mirror.Run(t.Context()) })
	t.Cleanup(following.Wait)
	st, err := store.Lead(t.Context(), mirror, &pb.LeaderRecord{Node: "a"}, "cluster", expect.Timeout)
	expect.NoError(t, err)
	l := &testLeader{
		Server: &Server{
			Ingress:     ingress.New(ingress.Config{Store: st}),
			Store:       st,
			Dispatcher:  dispatcher.New(st, "a", nil, nil, slog.New(slog.DiscardHandler)),
			Members:     oneMember{},
			Credentials: func() *pb.Credentials { return credentials },
		},
		t:    t,
		ctx:  caller.With(t.Context(), caller.Caller{User: "tester"}),
		etcd: client,
	}
	st.OnCommit = func(time.Duration) { l.commits.Add(1) }
	return l
}

// reconcile runs the reconciler until the test ends, with one node for it to place on.
func (l *testLeader) reconcile() {
	expect.NoError(l.t, l.Store.EditNodes(time.Now(), map[string]store.NodeEdit{"a": func(r *pb.NodeRecord) (string, error) {
		r.Id = "id-of-a"
		r.State = pb.NodeRecord_ready
		r.Info = &pb.NodeInfo{
			Datacenter: "dc1", Drivers: []string{"raw_exec"}, Timeout: durationpb.New(expect.Timeout),
			Capacity: &pb.Resources{Cpu: 1 << 20, Memory: 1 << 20}, Disk: 1 << 30,
		}
		return "", nil
	}}))
	l.Store.Note(store.NoteOnline(true, "a"))
	var running sync.WaitGroup
	running.Go(func() { _ = reconciler.Run(l.Store, nil, slog.New(slog.DiscardHandler)) })
	l.t.Cleanup(running.Wait)
}

func (l *testLeader) revision() (revision int64) {
	l.Store.View(func(state *store.State) { revision = state.Revision })
	return revision
}

func (l *testLeader) submit(text string) error {
	_, err := l.SubmitJob(l.ctx, &pb.SubmitJobRequest{Source: &pb.Source{Filename: "job.hcl", Text: text}})
	return err
}

// concurrently calls request with each number below n, from that many clients.
func (l *testLeader) concurrently(n, clients int, request func(i int) error) {
	var next atomic.Int64
	var running sync.WaitGroup
	for range clients {
		running.Go(func() {
			for {
				i := int(next.Add(1)) - 1
				if i >= n {
					return
				}
				if err := request(i); err != nil {
					l.t.Errorf("request %d: %v", i, err)
					return
				}
			}
		})
	}
	running.Wait()
}
