package allocrunner

import (
	"context"
	"fmt"
	"log/slog"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/jonboulle/clockwork"
	"google.golang.org/protobuf/proto"

	"muster/internal/base/groupcommit"
	"muster/internal/job/constraint"
	"muster/internal/job/hcl"
	"muster/internal/testing/expect"
	"muster/nodeagent/internal/allocdir"
	"muster/nodeagent/internal/driver"
	"muster/nodeagent/internal/driver/fake"
	"muster/nodeagent/internal/watch"
	"muster/pb"
)

// node is what a runner sees around it: a fake driver, a fake clock and a fake agent. It
// lives in a synctest bubble, so that each step of a test can wait until all goroutines rest.
type node struct {
	t      *testing.T
	clock  *clockwork.FakeClock
	driver *fake.Driver
	agent  *fakeAgent
	config *Config
}

// test runs body on a new node, whose one driver answers to raw_exec and to docker.
func test(t *testing.T, body func(*node)) {
	t.Helper()
	synctest.Test(t, func(t *testing.T) {
		clock := clockwork.NewFakeClockAt(time.Date(2030, 1, 1, 0, 0, 0, 0, time.UTC))
		n := &node{t: t, clock: clock, driver: fake.New(clock), agent: newFakeAgent()}

		info := &pb.NodeInfo{Address: "192.0.2.1:7460", Datacenter: "dc1", Drivers: []string{"docker", "raw_exec"}}
		processes := driver.Capabilities{Filesystem: driver.HostFilesystem, FastStart: true, Parent: "its parent"}
		containers := driver.Capabilities{Filesystem: driver.ImageFilesystem, ForgetEarly: true}
		registry := driver.Registry{
			n.driver.Plugin(driver.Kind{Name: "raw_exec", Capabilities: processes}),
			n.driver.Plugin(driver.Kind{Name: "docker", Capabilities: containers}),
		}
		drivers, err := registry.Open(driver.Config{}, info.Drivers)
		expect.NoError(t, err)

		ready := make(chan struct{})
		close(ready)
		n.config = &Config{
			Node:     constraint.Node{Name: "a", Info: info},
			DataDir:  t.TempDir(),
			CoreMHz:  1000,
			BootTime: clock.Now().Add(-time.Hour),
			Agent:    n.agent,
			Drivers:  drivers,
			Ports:    &fakePorts{},
			Watch:    watch.New(nil), // it is never run, so no query is answered
			Ready:    ready,
			Starts:   &groupcommit.PriorityGate{},
			Clock:    clock,
			Log:      slog.New(slog.NewTextHandler(t.Output(), nil)),
		}
		t.Cleanup(func() { allocdir.UnmountAll(n.config.DataDir) })
		n.config.CheckDataDir = func() error { return nil }
		body(n)
	})
}

// advance moves the clock, and waits for all that follows.
func (n *node) advance(d time.Duration) {
	n.clock.Advance(d)
	synctest.Wait()
}

// task returns the block of a raw_exec task, with more settings.
func task(name string, settings ...string) string {
	return block(fmt.Sprintf("task %q", name), append(settings, `driver = "raw_exec"`, `config { command = "work" }`)...)
}

// container is task for the docker driver.
func container(name string, settings ...string) string {
	return block(fmt.Sprintf("task %q", name), append(settings, `driver = "docker"`, `config { image = "work" }`)...)
}

// block returns a block with one setting on each line.
func block(name string, settings ...string) string {
	return name + " {\n" + strings.Join(settings, "\n") + "\n}"
}

// alloc returns the alloc "aa" of a job of that type, whose one group has the given settings and blocks.
func (n *node) alloc(jobType string, group ...string) *Alloc {
	n.t.Helper()
	text := block(`job "job"`, fmt.Sprintf("type = %q", jobType), block(`group "app"`, group...))
	job, err := hcl.Parse(&pb.Source{Filename: "job.hcl", Text: text})
	expect.NoError(n.t, err)
	return &Alloc{
		Assignment: &pb.Assignment{Alloc: "aa", Placed: &pb.Placed{Group: "app"}},
		Job:        job.Spec,
		Group:      job.Spec.Group("app"),
	}
}

// run is a runner that a test has started.
type run struct {
	*Runner
	node *node
	// shutDown is the end of its agent. It returns when Run has.
	shutDown func()
}

func (n *node) start(alloc *Alloc) *run { return n.run(New(n.config, alloc)) }

// run starts a runner, and waits until it rests.
func (n *node) run(r *Runner, predecessors ...*Runner) *run {
	ctx, cancel := context.WithCancel(n.t.Context())
	var running sync.WaitGroup
	running.Go(func() { r.Run(ctx, predecessors) })
	shutDown := func() {
		cancel()
		running.Wait()
	}
	n.t.Cleanup(shutDown)
	synctest.Wait()
	return &run{Runner: r, node: n, shutDown: shutDown}
}

// restored returns the runner that the next agent would make. It has yet to be run.
func (r *run) restored() *Runner {
	r.shutDown()
	return Restore(r.node.config, r.Alloc(), r.node.agent.savedProgress(r.Alloc().ID()))
}

// restartAgent ends the runner as an agent's shutdown does, and starts the next agent's.
func (r *run) restartAgent() *run { return r.node.run(r.restored()) }

// update gives the runner a changed copy of its alloc.
func (r *run) update(change func(*Alloc)) {
	next := *r.Alloc()
	next.Assignment = proto.CloneOf(next.Assignment)
	change(&next)
	r.Update(&next)
	synctest.Wait()
}

func (r *run) stop() { r.update(func(a *Alloc) { a.Stopping = true }) }

func (r *run) key(task string) driver.Key { return driver.Key{Alloc: r.Alloc().ID(), Task: task} }

// exit has a task's process exit with a code.
func (r *run) exit(task string, code int32) {
	r.end(task, &pb.Exit{How: &pb.Exit_Code{Code: code}})
}

func (r *run) end(task string, exit *pb.Exit) {
	r.node.driver.Exit(r.key(task), exit)
	synctest.Wait()
}

// status returns the last report, or nil.
func (r *run) status() *pb.Status { return r.node.agent.lastReport(r.Alloc().ID()) }

// wantState checks the state of the last report, and that its cause holds each of the texts.
func (r *run) wantState(state pb.Status_State, cause ...string) {
	r.node.t.Helper()
	if r.status().GetState() != state {
		r.node.t.Fatalf("want the state %s, got %v", state, r.status())
	}
	expect.Contains(r.node.t, r.status().GetCause(), cause...)
}

// wantHealth is wantState for the verdict.
func (r *run) wantHealth(health pb.Status_Health, cause ...string) {
	r.node.t.Helper()
	if r.status().GetHealth() != health {
		r.node.t.Fatalf("want the health %s, got %v", health, r.status())
	}
	expect.Contains(r.node.t, r.status().GetCause(), cause...)
}

// wantCalls checks all the calls of one verb that the driver has had, each without that verb.
func (n *node) wantCalls(verb string, want ...string) {
	n.t.Helper()
	var got []string
	for _, call := range n.driver.Calls(verb) {
		got = append(got, strings.TrimPrefix(call, verb+" "))
	}
	wantList(n.t, verb+" calls", got, want...)
}

func wantList(t *testing.T, what string, got []string, want ...string) {
	t.Helper()
	if !slices.Equal(got, want) {
		t.Fatalf("%s:\n got %q\nwant %q", what, got, want)
	}
}

// fakeAgent implements Agent in memory.
type fakeAgent struct {
	// withdrawn, if set before a runner starts, holds AwaitWithdrawal back until it is closed.
	withdrawn chan struct{}

	mu            sync.Mutex // guards the fields below
	progress      map[string]*pb.AllocProgress
	reports       map[string][]*pb.Status
	withdrawals   []*pb.Withdrawal
	saveErr       error
	leaseAge      time.Duration
	leaseRequests int
}

func newFakeAgent() *fakeAgent {
	return &fakeAgent{progress: map[string]*pb.AllocProgress{}, reports: map[string][]*pb.Status{}}
}

// locked runs f with the agent's lock, for tests that read or set its fields.
func (a *fakeAgent) locked(f func()) {
	a.mu.Lock()
	defer a.mu.Unlock()
	f()
}

func (a *fakeAgent) SaveProgress(id string, progress *pb.AllocProgress) error {
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.saveErr == nil {
		a.progress[id] = proto.CloneOf(progress)
	}
	return a.saveErr
}

func (a *fakeAgent) savedProgress(id string) *pb.AllocProgress {
	a.mu.Lock()
	defer a.mu.Unlock()
	return a.progress[id]
}

func (a *fakeAgent) Report(id string, status *pb.Status) {
	a.locked(func() { a.reports[id] = append(a.reports[id], status) })
}

func (a *fakeAgent) allReports(id string) []*pb.Status {
	a.mu.Lock()
	defer a.mu.Unlock()
	return slices.Clone(a.reports[id])
}

func (a *fakeAgent) lastReport(id string) *pb.Status {
	reports := a.allReports(id)
	if len(reports) == 0 {
		return nil
	}
	return reports[len(reports)-1]
}

func (a *fakeAgent) HasEnded(id string) bool { return a.lastReport(id).Ended() }

func (a *fakeAgent) LeaseAge() time.Duration {
	a.mu.Lock()
	defer a.mu.Unlock()
	return a.leaseAge
}

func (a *fakeAgent) RequestLease() { a.locked(func() { a.leaseRequests++ }) }

func (*fakeAgent) AwaitRequests(context.Context, *pb.Barrier) {}

func (a *fakeAgent) AwaitWithdrawal(ctx context.Context, w *pb.Withdrawal) {
	a.locked(func() { a.withdrawals = append(a.withdrawals, w) })
	if a.withdrawn == nil {
		return
	}
	select {
	case <-a.withdrawn:
	case <-ctx.Done():
	}
}
