package dispatcher

import (
	"context"
	"fmt"
	"log/slog"
	"net"
	"net/url"
	"sync"
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/server/v3/embed"
	"go.etcd.io/etcd/server/v3/etcdserver/api/v3client"
	"go.uber.org/zap"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/metadata"
	"google.golang.org/protobuf/types/known/durationpb"

	"muster/internal/auth/caller"
	"muster/internal/auth/keyring"
	"muster/internal/base/freeport"
	"muster/internal/job"
	"muster/internal/job/hcl"
	"muster/internal/testing/expect"
	"muster/pb"
	"muster/reconciler"
	"muster/store"
)

// noTimeout is a node timeout that no test reaches.
const noTimeout = time.Hour

var testSecretKey = make(keyring.Key, 32)

// testLeader is a dispatcher and a reconciler over embedded etcd, served on loopback.
type testLeader struct {
	*store.Store
	t          *testing.T
	dispatcher *Dispatcher
	client     pb.DispatcherClient
}

// startLeader starts a leader for one test, which it makes a parallel one.
func startLeader(t *testing.T) *testLeader {
	t.Parallel()
	etcd := startEtcd(t)
	var running sync.WaitGroup
	t.Cleanup(running.Wait)

	mirror, err := store.Load(t.Context(), etcd)
	expect.NoError(t, err)
	running.Go(func() { _ = mirror.Run(t.Context()) })
	st, err := store.Lead(t.Context(), mirror, &pb.LeaderRecord{Node: "leader"}, "cluster", expect.Timeout)
	expect.NoError(t, err)

	log := slog.New(slog.DiscardHandler)
	d := New(st, "leader", func() keyring.Ring { return keyring.Ring{testSecretKey} }, nil, log)
	running.Go(func() { _ = d.Run("") })
	running.Go(func() { _ = reconciler.Run(st, nil, log) })

	listener, err := net.Listen("tcp", "127.0.0.1:0")
	expect.NoError(t, err)
	server := grpc.NewServer(grpc.WaitForHandlers(true), grpc.StreamInterceptor(identifyByMetadata))
	pb.RegisterDispatcherServer(server, d)
	running.Go(func() { _ = server.Serve(listener) })
	t.Cleanup(server.Stop)

	conn, err := grpc.NewClient(listener.Addr().String(), grpc.WithTransportCredentials(insecure.NewCredentials()), grpc.WithNoProxy())
	expect.NoError(t, err)
	t.Cleanup(func() { conn.Close() })
	return &testLeader{Store: st, t: t, dispatcher: d, client: pb.NewDispatcherClient(conn)}
}

func startEtcd(t *testing.T) *clientv3.Client {
	address, err := freeport.Pair()
	expect.NoError(t, err)
	config := embed.NewConfig()
	config.Dir = t.TempDir()
	config.ZapLoggerBuilder = embed.NewZapLoggerBuilder(zap.NewNop())
	config.UnsafeNoFsync = true
	config.ListenPeerUrls = []url.URL{{Scheme: "http", Host: address}}
	config.AdvertisePeerUrls = config.ListenPeerUrls
	config.ListenClientUrls = nil
	config.AdvertiseClientUrls = nil
	config.InitialCluster = config.InitialClusterFromName(config.Name)
	config.MaxTxnOps = store.MaxTxnOps
	config.MaxRequestBytes = store.MaxTxnBytes

	etcd, err := embed.StartEtcd(config)
	expect.NoError(t, err)
	t.Cleanup(etcd.Close)
	<-etcd.Server.ReadyNotify()
	client := v3client.New(etcd.Server)
	t.Cleanup(func() { client.Close() })
	return client
}

// contextAs returns a context for calls as the node with a name and an id.
func (l *testLeader) contextAs(name, id string) (context.Context, context.CancelFunc) {
	ctx := metadata.AppendToOutgoingContext(l.t.Context(), "node", name, "node-id", id)
	ctx, cancel := context.WithTimeout(ctx, expect.Timeout)
	l.t.Cleanup(cancel)
	return ctx, cancel
}

// identifyByMetadata takes the caller from what contextAs has sent. A real node takes it from a certificate.
func identifyByMetadata(server any, stream grpc.ServerStream, _ *grpc.StreamServerInfo, handle grpc.StreamHandler) error {
	ctx := stream.Context()
	who := caller.Caller{
		Node:   metadata.ValueFromIncomingContext(ctx, "node")[0],
		NodeID: metadata.ValueFromIncomingContext(ctx, "node-id")[0],
	}
	return handle(server, streamWithContext{ServerStream: stream, ctx: caller.With(ctx, who)})
}

type streamWithContext struct {
	grpc.ServerStream
	ctx context.Context
}

func (s streamWithContext) Context() context.Context { return s.ctx }

// await waits until holds is true of the state.
func (l *testLeader) await(what string, holds func(*store.State) bool) {
	l.t.Helper()
	expect.Eventually(l.t, what, func() (ok bool) {
		l.View(func(s *store.State) { ok = holds(s) })
		return ok
	})
}

func (l *testLeader) nodeRecord(node string) (record *pb.NodeRecord) {
	l.View(func(s *store.State) { record = s.Node(node).Record })
	return record
}

func (l *testLeader) allocStatus(alloc string) (status *pb.Status) {
	l.View(func(s *store.State) { status = s.Alloc(alloc).Status })
	return status
}

func jobKey(name string) store.JobKey {
	return store.JobKey{Namespace: job.DefaultNamespace, Name: name}
}

// jobRequest is something that a user asks of a job.
type jobRequest func(*store.Change) (pb.Receipt_Effect, error)

func triggerRun(c *store.Change) (pb.Receipt_Effect, error) {
	return c.Trigger(&pb.Run{Trigger: pb.Run_manual})
}

func (l *testLeader) changeJob(name string, request jobRequest) {
	expect.NoError(l.t, l.ChangeJob(func(s *store.State) (*store.Change, error) {
		c := s.Change(jobKey(name), time.Now(), "tester")
		_, err := request(c)
		return c, err
	}))
}

// testJobFile is a job whose one group offers a service that is named after the job, with "-g".
const testJobFile = `job %q {
  type = %q
  group "g" {
    count = %d
    service {}
    task "t" {
      driver = "raw_exec"
      config { command = "x" }
    }
  }
}
`

// submit adds a job whose id is its name with "-id", and launches it if it is a batch job.
func (l *testLeader) submit(name, kind string, count int) {
	file, err := hcl.Read("job.hcl", fmt.Appendf(nil, testJobFile, name, kind, count), hcl.Inputs{})
	expect.NoError(l.t, err)
	l.changeJob(name, func(c *store.Change) (pb.Receipt_Effect, error) {
		effect, err := c.Submit(name+"-id", file.Spec, nil)
		if err != nil || !file.Spec.OneOff() {
			return effect, err
		}
		return triggerRun(c)
	})
}

// enroll adds the record of a node, whose id is its name with "-id".
func (l *testLeader) enroll(name string) {
	expect.NoError(l.t, l.EditNodes(time.Now(), map[string]store.NodeEdit{name: func(r *pb.NodeRecord) (string, error) {
		r.Id = name + "-id"
		r.State = pb.NodeRecord_disconnected
		return "", nil
	}}))
}

// join returns the agent of a new node that is ready for work.
func (l *testLeader) join(name string, timeout time.Duration) *testAgent {
	l.enroll(name)
	a := l.dial(name, name+"-id", timeout)
	a.report(nil)
	a.applyUpdate()
	l.await(name+" to be online", func(s *store.State) bool { return s.Node(name).Online })
	return a
}

// testAgent is an agent's end of a session. It sends heartbeats, and otherwise only what the test says.
type testAgent struct {
	t      *testing.T
	hangUp context.CancelFunc
	sendMu sync.Mutex // serializes the calls of stream.Send
	stream pb.Dispatcher_SessionClient

	lastReport uint64          // its number
	chunks     []*pb.SetUpdate // received, and not yet returned by nextUpdate
	leases     int             // how many have been granted
}

// dial opens a session, and sends the hello. kept lists the allocs whose files the node has.
func (l *testLeader) dial(name, id string, timeout time.Duration, kept ...string) *testAgent {
	ctx, cancel := l.contextAs(name, id)
	stream, err := l.client.Session(ctx)
	expect.NoError(l.t, err)
	a := &testAgent{t: l.t, hangUp: cancel, stream: stream}
	info := &pb.NodeInfo{
		Drivers:  []string{"raw_exec"},
		Capacity: &pb.Resources{Cpu: 1e6, Memory: 1e6},
		Timeout:  durationpb.New(timeout),
	}
	a.send(&pb.AgentMessage{Message: &pb.AgentMessage_Hello{Hello: &pb.Hello{Info: info, Kept: kept}}})

	var heartbeats sync.WaitGroup
	l.t.Cleanup(heartbeats.Wait)
	heartbeats.Go(func() {
		ticks := time.Tick(50 * time.Millisecond)
		for {
			select {
			case <-ticks:
				a.sendHeartbeat(&pb.Heartbeat{})
			case <-ctx.Done():
				return
			}
		}
	})
	return a
}

// send ignores errors, because only the receiving side learns their cause.
func (a *testAgent) send(message *pb.AgentMessage) {
	a.sendMu.Lock()
	defer a.sendMu.Unlock()
	_ = a.stream.Send(message)
}

func (a *testAgent) sendHeartbeat(heartbeat *pb.Heartbeat) {
	a.send(&pb.AgentMessage{Message: &pb.AgentMessage_Heartbeat{Heartbeat: heartbeat}})
}

// receive returns the next message. It also queues chunks, and counts leases.
func (a *testAgent) receive() *pb.LeaderMessage {
	a.t.Helper()
	message, err := a.stream.Recv()
	expect.NoError(a.t, err)
	if chunk := message.GetUpdate(); chunk != nil {
		a.chunks = append(a.chunks, chunk)
	}
	if message.GetHeartbeat().GetLease() != 0 {
		a.leases++
	}
	return message
}

// awaitEnd returns the error with which the leader ends the session.
func (a *testAgent) awaitEnd() error {
	for {
		if _, err := a.stream.Recv(); err != nil {
			return err
		}
	}
}

// report sends statuses, and returns once they are committed. The first call ends the opening reports.
func (a *testAgent) report(statuses map[string]*pb.Status) {
	a.t.Helper()
	a.commit(&pb.Report{Statuses: statuses})
}

// commit numbers and sends a report, and returns once the leader says that it is committed.
func (a *testAgent) commit(report *pb.Report) {
	a.t.Helper()
	a.lastReport++
	report.Number = a.lastReport
	a.send(&pb.AgentMessage{Message: &pb.AgentMessage_Report{Report: report}})
	for {
		message := a.receive()
		if message.GetCommitted() == report.Number {
			return
		}
	}
}

// nextUpdate returns the chunks of the next update, and does not acknowledge it.
func (a *testAgent) nextUpdate() []*pb.SetUpdate {
	a.t.Helper()
	var update []*pb.SetUpdate
	for {
		for len(a.chunks) == 0 {
			a.receive()
		}
		chunk := a.chunks[0]
		a.chunks = a.chunks[1:]
		update = append(update, chunk)
		if !chunk.More {
			return update
		}
	}
}

// applyUpdate is nextUpdate, and acknowledges the update.
func (a *testAgent) applyUpdate() []*pb.SetUpdate {
	a.t.Helper()
	chunks := a.nextUpdate()
	a.send(&pb.AgentMessage{Message: &pb.AgentMessage_Applied{Applied: chunks[len(chunks)-1].Number}})
	return chunks
}
