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

// fleet is a set of simulated nodes. Each has joined with a token, and holds a session of its own over
// mutual TLS. They speak the whole protocol, and start no process.
type fleet struct {
	cluster
	agents   []*fakeAgent
	sessions sync.WaitGroup
	failed   atomic.Pointer[error] // why the last session that ended did

	reportsUsage atomic.Bool

	connected atomic.Int64 // agents that have their first set
	held      atomic.Int64 // assignments to run that have been received
	stops     atomic.Int64 // assignments to stop that have been received
	committed atomic.Int64 // reports of running allocs that the leader has committed
	specBytes atomic.Int64 // the size of the last spec received, as JSON
}

// fleetTimeout is long, as thousands of agents share two cores with their leader.
const fleetTimeout = 30 * time.Second

func newFleet(c cluster, nodes int) *fleet {
	c.b.Helper()
	t, err := token.Parse(c.Token())
	expect.NoError(c.b, err)
	f := &fleet{cluster: c, agents: make([]*fakeAgent, nodes)}
	leader := c.Leader().Address()
	conn, err := dial(leader, pki.PinnedTLS(t.CaHash))
	expect.NoError(c.b, err)
	defer conn.Close()

	var joining errgroup.Group
	joining.SetLimit(32)
	c.b.Cleanup(f.sessions.Wait)
	for i := range nodes {
		joining.Go(func() error {
			config, err := join(c.b.Context(), conn, t, fmt.Sprintf("sim-%05d", i))
			if err != nil {
				return err
			}
			f.agents[i] = &fakeAgent{fleet: f, number: i, tls: config}
			f.agents[i].connect(leader)
			return nil
		})
	}
	expect.NoError(c.b, joining.Wait())
	f.await("sessions", &f.connected, nodes)
	return f
}

// reconnect has every agent open a session with a new leader, and returns when each has its whole set again.
func (f *fleet) reconnect(leader string) {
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
	return grpc.NewClient("passthrough:///"+address,
		grpc.WithTransportCredentials(credentials.NewTLS(config)),
		grpc.WithNoProxy(),
		grpc.WithReadBufferSize(0),
		grpc.WithStaticStreamWindowSize(512<<10),
		grpc.WithStaticConnWindowSize(2<<20),
	)
}

// join joins the cluster as a new node, and returns that node's TLS configuration.
func join(ctx context.Context, conn *grpc.ClientConn, t *pb.Token, name string) (*tls.Config, error) {
	key, err := pki.NewKey()
	if err != nil {
		return nil, err
	}
	public, err := pki.PublicKey(key)
	if err != nil {
		return nil, err
	}
	joined, err := pb.NewMembershipClient(conn).Join(ctx, &pb.JoinRequest{
		TokenId:   t.Id,
		Secret:    t.Secret,
		Name:      name,
		PublicKey: public,
	})
	if err != nil {
		return nil, err
	}
	return pki.NodeTLS(key, joined.GetCredentials)
}

// job returns a service that only the simulated nodes suit.
func (*fleet) job(name string, count int) job {
	return job{name: name, kind: "service", count: count, script: "exec sleep 900", job: `datacenters = ["simulated"]`}
}

// await waits until a counter reaches n. That may take any time, but it fails if the counter stands still for too long.
func (f *fleet) await(what string, counter *atomic.Int64, n int) {
	f.b.Helper()
	seen := int64(-1)
	lastProgress := time.Now()
	for seen < int64(n) {
		current := counter.Load()
		failure := f.failed.Load()
		switch {
		case current != seen:
			seen = current
			lastProgress = time.Now()
		case failure != nil:
			f.b.Fatalf("a simulated agent lost its session: %v", *failure)
		case time.Since(lastProgress) > expect.Timeout:
			f.b.Fatalf("stuck at %d of %d %s", seen, n, what)
		}
		time.Sleep(2 * time.Millisecond)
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

// fakeAgent is one simulated node.
type fakeAgent struct {
	*fleet
	number int
	tls    *tls.Config

	mu       sync.Mutex // guards the fields below, and is held for sending
	stream   pb.Dispatcher_SessionClient
	allocs   map[string]uint32     // with their versions
	statuses map[string]*pb.Status // as last reported
}

func (a *fakeAgent) send(message *pb.AgentMessage) {
	a.mu.Lock()
	defer a.mu.Unlock()
	_ = a.stream.Send(message) // If this fails, run gets the cause from Recv.
}

// connect returns when the agent has a set, or has failed.
func (a *fakeAgent) connect(leader string) {
	ready := make(chan struct{})
	a.sessions.Go(func() {
		err := a.run(a.b.Context(), leader, sync.OnceFunc(func() { close(ready) }))
		a.failed.Store(&err)
	})
	<-ready
}

// run holds one session until it breaks. It calls ready when the first set has arrived, or when it fails.
func (a *fakeAgent) run(ctx context.Context, leader string, ready func()) error {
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
	a.stream = stream
	a.allocs = map[string]uint32{}
	a.mu.Unlock()
	a.send(&pb.AgentMessage{Message: &pb.AgentMessage_Hello{Hello: &pb.Hello{Info: &pb.NodeInfo{
		Datacenter: "simulated",
		Drivers:    []string{"raw_exec"},
		Capacity:   &pb.Resources{Cpu: 64_000, Memory: 256_000},
		Timeout:    durationpb.New(fleetTimeout),
	}}}})
	a.send(&pb.AgentMessage{Message: &pb.AgentMessage_Report{Report: &pb.Report{Number: 1, Statuses: a.statuses}}})
	go a.sendHeartbeats(stream.Context())

	for {
		message, err := stream.Recv()
		if err != nil {
			return err
		}
		if message.GetCommitted() > 1 { // Report 1 only opens the session.
			a.committed.Add(1)
		}
		if update := message.GetUpdate(); update != nil {
			a.apply(update)
			if update.Number == 1 {
				a.connected.Add(1)
				ready()
			}
		}
	}
}

func (a *fakeAgent) sendHeartbeats(ctx context.Context) {
	tick := time.Tick(fleetTimeout / 5)
	reports, measured := a.number, time.Now()
	for {
		select {
		case now := <-tick:
			heartbeat := &pb.Heartbeat{}
			if now.Sub(measured) >= pb.UsageInterval {
				measured = measured.Add(pb.UsageInterval)
				reports++
				if a.reportsUsage.Load() {
					heartbeat.Usage = simulatedUsage(a.number, reports%6 == 0)
				}
			}
			a.send(&pb.AgentMessage{Message: &pb.AgentMessage_Heartbeat{Heartbeat: heartbeat}})
		case <-ctx.Done():
			return
		}
	}
}

// apply counts the assignments in an update, and acknowledges it.
func (a *fakeAgent) apply(update *pb.SetUpdate) {
	if a == a.agents[0] { // One agent is enough to measure the spec.
		for _, v := range update.Versions {
			text, _ := protojson.Marshal(v.Spec)
			a.specBytes.Store(int64(len(text)))
		}
	}
	a.mu.Lock()
	for _, assignment := range update.Put {
		a.allocs[assignment.Alloc] = assignment.Version
		if assignment.Stop {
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

func (a *fakeAgent) reportRunning() {
	report := &pb.Report{Number: 2, Statuses: map[string]*pb.Status{}}
	task := &pb.TaskStatus{Name: "main", State: pb.TaskStatus_running, Pid: 123456, Since: pb.Time(time.Now())}
	a.mu.Lock()
	a.statuses = report.Statuses
	for id, version := range a.allocs {
		report.Statuses[id] = &pb.Status{
			State:   pb.Status_running,
			Version: version,
			Health:  pb.Status_healthy,
			Tasks:   []*pb.TaskStatus{task},
		}
	}
	a.mu.Unlock()
	a.send(&pb.AgentMessage{Message: &pb.AgentMessage_Report{Report: report}})
}
