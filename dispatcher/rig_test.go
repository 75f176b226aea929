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
	"muster/internal/job/jobspec"
	"muster/internal/testing/expect"
	"muster/pb"
	"muster/reconciler"
	"muster/store"
)

// leader is a dispatcher and a reconciler over embedded etcd, served on loopback.
type leader struct {
	*store.Store
	t      *testing.T
	client pb.DispatcherClient

	dispatcher *Dispatcher
}

var secretKey = make(keyring.Key, 32)

func startLeader(t *testing.T) *leader {
	t.Parallel()
	address, err := freeport.Pair()
	expect.NoError(t, err)
	c := embed.NewConfig()
	c.Dir, c.ZapLoggerBuilder, c.UnsafeNoFsync = t.TempDir(), embed.NewZapLoggerBuilder(zap.NewNop()), true
	c.ListenPeerUrls = []url.URL{{Scheme: "http", Host: address}}
	c.AdvertisePeerUrls, c.ListenClientUrls, c.AdvertiseClientUrls = c.ListenPeerUrls, nil, nil
	c.InitialCluster, c.MaxTxnOps, c.MaxRequestBytes = c.InitialClusterFromName(c.Name), store.MaxTxnOps, store.MaxTxnBytes
	e, err := embed.StartEtcd(c)
	expect.NoError(t, err)
	t.Cleanup(e.Close)
	<-e.Server.ReadyNotify()
	etcd := v3client.New(e.Server)
	t.Cleanup(func() { etcd.Close() })

	var parts sync.WaitGroup
	t.Cleanup(parts.Wait)
	mirror, err := store.Load(t.Context(), etcd)
	expect.NoError(t, err)
	parts.Go(func() { _ = mirror.Run(t.Context()) })
	st, err := store.Claim(t.Context(), mirror, &pb.LeaderRecord{Node: "leader"}, "cluster", expect.Patience)
	expect.NoError(t, err)
	log := slog.New(slog.DiscardHandler)
	d := New(st, "leader", secretKey, nil, log)
	parts.Go(func() { _ = d.Run("") })
	parts.Go(func() { _ = reconciler.Run(st, nil, log) })

	listener, err := net.Listen("tcp", "127.0.0.1:0")
	expect.NoError(t, err)
	server := grpc.NewServer(grpc.WaitForHandlers(true), grpc.StreamInterceptor(
		func(server any, stream grpc.ServerStream, _ *grpc.StreamServerInfo, serve grpc.StreamHandler) error {
			return serve(server, identified{stream})
		}))
	pb.RegisterDispatcherServer(server, d)
	parts.Go(func() { _ = server.Serve(listener) })
	t.Cleanup(server.Stop)
	conn, err := grpc.NewClient(listener.Addr().String(), grpc.WithTransportCredentials(insecure.NewCredentials()), grpc.WithNoProxy())
	expect.NoError(t, err)
	t.Cleanup(func() { conn.Close() })
	return &leader{st, t, pb.NewDispatcherClient(conn), d}
}

// identified takes from metadata what a node takes from the caller's certificate.
type identified struct{ grpc.ServerStream }

func (s identified) Context() context.Context {
	ctx := s.ServerStream.Context()
	who := metadata.ValueFromIncomingContext(ctx, "node")
	return caller.With(ctx, caller.Caller{Node: who[0], NodeID: who[1]})
}

func (l *leader) await(what string, holds func(*store.State) bool) {
	l.t.Helper()
	expect.Eventually(l.t, what, func() (ok bool) {
		l.View(func(s *store.State) { ok = holds(s) })
		return ok
	})
}

func (l *leader) record(node string) (record *pb.NodeRecord) {
	l.View(func(s *store.State) { record = s.Node(node).Record })
	return record
}

func (l *leader) status(alloc string) (status *pb.Status) {
	l.View(func(s *store.State) { status = s.Alloc(alloc).Status })
	return status
}

func (l *leader) change(job string, act func(*store.Change) (pb.Receipt_Effect, error)) {
	expect.NoError(l.t, l.ChangeJob(func(s *store.State) (*store.Change, error) {
		c := s.Change(keyOf(job), time.Now(), "tester")
		_, err := act(c)
		return c, err
	}))
}

func (l *leader) submit(name, kind string, count int) {
	text := fmt.Sprintf("job %q {\ntype = %q\ngroup \"g\" {\ncount = %d\nservice {}\ntask \"t\" {\ndriver = \"raw_exec\"\nconfig { command = \"x\" }\n}\n}\n}\n", name, kind, count)
	file, err := jobspec.Read("job.hcl", []byte(text), jobspec.Inputs{})
	expect.NoError(l.t, err)
	l.change(name, func(c *store.Change) (pb.Receipt_Effect, error) {
		if effect, err := c.Submit(name+"-id", file.Spec, nil); err != nil || !file.Spec.OneOff() {
			return effect, err
		}
		return trigger(c)
	})
}

// peer is an agent's end of a session. It sends heartbeats, and otherwise only what the test says.
type peer struct {
	t      *testing.T
	hangUp context.CancelFunc

	mu     sync.Mutex // guards sending
	stream pb.Dispatcher_SessionClient

	reports uint64
	updates []*pb.SetUpdate // received, and not taken yet
	leases  int
}

// forever is a node timeout that no test reaches.
const forever = time.Hour

func (l *leader) enrol(name string) {
	expect.NoError(l.t, l.EditNodes(time.Now(), map[string]store.NodeEdit{name: func(r *pb.NodeRecord) (string, error) {
		r.Id, r.State = name+"-id", pb.NodeRecord_disconnected
		return "", nil
	}}))
}

func (l *leader) dial(name, id string, timeout time.Duration, kept ...string) *peer {
	ctx, cancel := context.WithTimeout(metadata.AppendToOutgoingContext(l.t.Context(), "node", name, "node", id), expect.Patience)
	l.t.Cleanup(cancel)
	stream, err := l.client.Session(ctx)
	expect.NoError(l.t, err)
	p := &peer{t: l.t, hangUp: cancel, stream: stream}
	info := &pb.NodeInfo{Drivers: []string{"raw_exec"}, Capacity: &pb.Resources{Cpu: 1e6, Memory: 1e6}, Timeout: durationpb.New(timeout)}
	p.send(&pb.AgentMessage{Message: &pb.AgentMessage_Hello{Hello: &pb.Hello{Info: info, Kept: kept}}})

	var beating sync.WaitGroup
	l.t.Cleanup(beating.Wait)
	beating.Go(func() {
		for ticks := time.Tick(50 * time.Millisecond); ; {
			select {
			case <-ticks:
				p.beat(0)
			case <-ctx.Done():
				return
			}
		}
	})
	return p
}

// join returns a new node that is ready for work.
func (l *leader) join(name string, timeout time.Duration) *peer {
	l.enrol(name)
	p := l.dial(name, name+"-id", timeout)
	p.report(nil, false)
	p.apply()
	l.await(name+" to be online", func(s *store.State) bool { return s.Node(name).Online })
	return p
}

// send leaves errors to the receiving side, which learns their cause.
func (p *peer) send(message *pb.AgentMessage) {
	p.mu.Lock()
	defer p.mu.Unlock()
	_ = p.stream.Send(message)
}

func (p *peer) beat(lease int64) {
	p.send(&pb.AgentMessage{Message: &pb.AgentMessage_Heartbeat{Heartbeat: &pb.Heartbeat{Lease: lease}}})
}

func (p *peer) receive() *pb.LeaderMessage {
	p.t.Helper()
	message, err := p.stream.Recv()
	expect.NoError(p.t, err)
	if update := message.GetUpdate(); update != nil {
		p.updates = append(p.updates, update)
	} else if message.GetHeartbeat().GetLease() != 0 {
		p.leases++
	}
	return message
}

// end returns why the leader has ended the session.
func (p *peer) end() error {
	for {
		if _, err := p.stream.Recv(); err != nil {
			return err
		}
	}
}

// report returns once the leader says that it is committed.
func (p *peer) report(statuses map[string]*pb.Status, more bool) {
	p.t.Helper()
	p.reports++
	p.send(&pb.AgentMessage{Message: &pb.AgentMessage_Report{Report: &pb.Report{Number: p.reports, Statuses: statuses, More: more}}})
	for committed := uint64(0); committed != p.reports; {
		committed = p.receive().GetCommitted()
	}
}

// take returns the chunks of the next update.
func (p *peer) take() (chunks []*pb.SetUpdate) {
	p.t.Helper()
	for len(chunks) == 0 || chunks[len(chunks)-1].More {
		for len(p.updates) == 0 {
			p.receive()
		}
		chunks, p.updates = append(chunks, p.updates[0]), p.updates[1:]
	}
	return chunks
}

// apply is take, and acknowledges the update.
func (p *peer) apply() []*pb.SetUpdate {
	p.t.Helper()
	chunks := p.take()
	p.send(&pb.AgentMessage{Message: &pb.AgentMessage_Applied{Applied: chunks[len(chunks)-1].Number}})
	return chunks
}
