package bench

import (
	"context"
	"crypto/tls"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials"
	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/types/known/durationpb"

	"muster/internal/auth/pki"
	"muster/internal/auth/token"
	"muster/internal/testing/expect"
	"muster/pb"
)

// fleet is simulated nodes. Each has joined with a token, and holds a session of
// its own over mutual TLS. They speak the whole protocol, and start no process.
type fleet struct {
	cluster
	agents   []*agent
	sessions sync.WaitGroup
	failed   atomic.Pointer[error]

	connected, held, stops, committed atomic.Int64
	specBytes                         atomic.Int64 // of the last spec received, as JSON
}

// fleetTimeout is long, as thousands of agents share two cores with their leader.
const fleetTimeout = 30 * time.Second

func newFleet(c cluster, nodes int) *fleet {
	c.b.Helper()
	t, err := token.Parse(c.Token())
	expect.NoError(c.b, err)
	f, leader := &fleet{cluster: c, agents: make([]*agent, nodes)}, c.Leader().Address()
	door, err := dial(leader, pki.PinnedTLS(t.CaHash))
	expect.NoError(c.b, err)
	defer door.Close()

	var joining errgroup.Group
	joining.SetLimit(32)
	c.b.Cleanup(f.sessions.Wait)
	for i := range nodes {
		joining.Go(func() error {
			config, err := join(c.b.Context(), door, t, fmt.Sprintf("sim-%05d", i))
			if err == nil {
				f.agents[i] = &agent{fleet: f, tls: config}
				f.agents[i].connect(leader)
			}
			return err
		})
	}
	expect.NoError(c.b, joining.Wait())
	f.await("sessions", &f.connected, nodes)
	return f
}

// follow has every agent open a session with a new leader, and returns when each has its whole set again.
func (f *fleet) follow(leader string) {
	f.b.Helper()
	f.sessions.Wait()
	f.failed.Store(nil)
	f.connected.Store(0)
	var connecting errgroup.Group
	connecting.SetLimit(1000)
	for _, a := range f.agents {
		connecting.Go(func() error {
			a.connect(leader)
			return nil
		})
	}
	expect.NoError(f.b, connecting.Wait())
	f.await("sessions", &f.connected, len(f.agents))
}

func dial(address string, config *tls.Config) (*grpc.ClientConn, error) {
	return grpc.NewClient("passthrough:///"+address, grpc.WithTransportCredentials(credentials.NewTLS(config)), grpc.WithNoProxy(),
		grpc.WithReadBufferSize(0), grpc.WithStaticStreamWindowSize(512<<10), grpc.WithStaticConnWindowSize(2<<20))
}

func join(ctx context.Context, door *grpc.ClientConn, t *pb.Token, name string) (*tls.Config, error) {
	key, err := pki.NewKey()
	if err != nil {
		return nil, err
	}
	public, err := pki.PublicKey(key)
	if err != nil {
		return nil, err
	}
	joined, err := pb.NewMembershipClient(door).Join(ctx, &pb.JoinRequest{TokenId: t.Id, Secret: t.Secret, Name: name, PublicKey: public})
	if err != nil {
		return nil, err
	}
	return pki.NodeTLS(key, joined.GetCredentials)
}

// job returns a service that only the simulated nodes suit.
func (*fleet) job(name string, count int) job {
	return job{name: name, kind: "service", count: count, script: "exec sleep 900", job: `datacenters = ["simulated"]`}
}

// await has no patience of its own to run out, but fails once nothing has moved for that long.
func (f *fleet) await(what string, counter *atomic.Int64, n int) {
	f.b.Helper()
	for seen, since := int64(-1), time.Now(); seen < int64(n); time.Sleep(2 * time.Millisecond) {
		if now := counter.Load(); now != seen {
			seen, since = now, time.Now()
		} else if err := f.failed.Load(); err != nil {
			f.b.Fatalf("a simulated agent lost its session: %v", *err)
		} else if time.Since(since) > expect.Patience {
			f.b.Fatalf("stuck at %d of %d %s", seen, n, what)
		}
	}
}

func (f *fleet) awaitHeld(n int)  { f.await("allocs", &f.held, n) }
func (f *fleet) awaitStops(n int) { f.await("stops", &f.stops, n) }

// reportRunning has each agent say that all its allocs run, and waits for the commits.
func (f *fleet) reportRunning() {
	f.b.Helper()
	n := int(f.committed.Load()) + len(f.agents)
	for _, a := range f.agents {
		a.reportRunning()
	}
	f.await("reports", &f.committed, n)
}

type agent struct {
	*fleet
	tls *tls.Config

	mu       sync.Mutex // guards the fields below, and is held for sending
	stream   pb.Dispatcher_SessionClient
	allocs   map[string]uint32     // with their versions
	statuses map[string]*pb.Status // as last reported
}

func (a *agent) send(message *pb.AgentMessage) {
	a.mu.Lock()
	defer a.mu.Unlock()
	_ = a.stream.Send(message) // run learns the cause
}

// connect returns when the agent has a set, or has failed.
func (a *agent) connect(leader string) {
	ready := make(chan struct{})
	a.sessions.Go(func() {
		a.failed.Store(new(a.run(a.b.Context(), leader, sync.OnceFunc(func() { close(ready) }))))
	})
	<-ready
}

func (a *agent) run(ctx context.Context, leader string, ready func()) error {
	defer ready()
	conn, err := dial(leader, a.tls)
	if err != nil {
		return err
	}
	defer conn.Close()
	stream, err := pb.NewDispatcherClient(conn).Session(ctx)
	if err != nil {
		return err
	}
	a.mu.Lock()
	a.stream, a.allocs = stream, map[string]uint32{}
	a.mu.Unlock()
	a.send(&pb.AgentMessage{Message: &pb.AgentMessage_Hello{Hello: &pb.Hello{Info: &pb.NodeInfo{
		Datacenter: "simulated", Drivers: []string{"raw_exec"}, Capacity: &pb.Resources{Cpu: 64_000, Memory: 256_000}, Timeout: durationpb.New(fleetTimeout),
	}}}})
	a.send(&pb.AgentMessage{Message: &pb.AgentMessage_Report{Report: &pb.Report{Number: 1, Statuses: a.statuses}}})
	go a.beat(stream.Context())
	for {
		message, err := stream.Recv()
		if err != nil {
			return err
		}
		if message.GetCommitted() > 1 {
			a.committed.Add(1)
		} else if update := message.GetUpdate(); update != nil {
			if a.apply(update); update.Number == 1 {
				a.connected.Add(1)
				ready()
			}
		}
	}
}

func (a *agent) beat(ctx context.Context) {
	for tick := time.Tick(fleetTimeout / 5); ; {
		select {
		case <-tick:
			a.send(&pb.AgentMessage{Message: &pb.AgentMessage_Heartbeat{Heartbeat: &pb.Heartbeat{}}})
		case <-ctx.Done():
			return
		}
	}
}

func (a *agent) apply(update *pb.SetUpdate) {
	for _, v := range update.Versions {
		if a == a.agents[0] {
			text, _ := protojson.Marshal(v.Spec)
			a.specBytes.Store(int64(len(text)))
		}
	}
	a.mu.Lock()
	for _, assignment := range update.Put {
		if a.allocs[assignment.Alloc] = assignment.Version; assignment.Stop {
			a.stops.Add(1)
		} else {
			a.held.Add(1)
		}
	}
	a.mu.Unlock()
	if !update.More {
		a.send(&pb.AgentMessage{Message: &pb.AgentMessage_Applied{Applied: update.Number}})
	}
}

func (a *agent) reportRunning() {
	report := &pb.Report{Number: 2, Statuses: map[string]*pb.Status{}}
	task := &pb.TaskStatus{Name: "main", State: pb.TaskStatus_running, Pid: 123456, Since: pb.Time(time.Now())}
	a.mu.Lock()
	a.statuses = report.Statuses
	for id, version := range a.allocs {
		report.Statuses[id] = &pb.Status{State: pb.Status_running, Version: version, Health: pb.Status_healthy, Tasks: []*pb.TaskStatus{task}}
	}
	a.mu.Unlock()
	a.send(&pb.AgentMessage{Message: &pb.AgentMessage_Report{Report: report}})
}
