// Package nodeagent runs the allocs that the leader assigns to one node. It
// knows the cluster through the Dispatcher service alone, and goes on without it.
//
//	session.go  the stream to the leader, with pause.go
//	set.go      taking in an assignment set
//	runner.go   one alloc, with task.go, lifecycle.go, health.go and leave.go
//	start.go    what comes before a task's start, with env.go and dirs.go
//	inputs.go   artifacts and templates, with template.go and rerender.go
//	offers.go   an alloc's part in discovery, which dns.go serves
//	drivers.go  the verbs that internal/process and internal/docker supply
//	outside.go  the keeper, which is parent to the tasks, and the sweep after a node
package nodeagent

import (
	"context"
	"fmt"
	"log/slog"
	"path/filepath"
	"sync"
	"time"

	"google.golang.org/grpc"

	"muster/internal/base/groupcommit"
	"muster/internal/base/loop"
	"muster/internal/base/recordfile"
	"muster/nodeagent/internal/keeper"
	"muster/nodeagent/internal/nameserver"
	"muster/nodeagent/internal/watch"
	"muster/pb"
)

// leaderPatience is how long an agent that has just started waits for a set
// before it starts tasks by what it last knew. They may have been replaced.
const leaderPatience = 30 * time.Second

// Config is what an agent needs.
type Config struct {
	DataDir   string
	Name      string
	NodeID    string
	ClusterID string
	Info      *pb.NodeInfo
	// DNS is the HOST:PORT to serve it on, or empty.
	DNS string
	// Ephemeral ends the tasks with the agent.
	Ephemeral bool
	// Leader waits until there is a leader, and returns a connection that is
	// closed when that one is succeeded.
	Leader func(context.Context) (*grpc.ClientConn, error)
	Log    *slog.Logger
}

// agent is the agent of one node.
type agent struct {
	Config
	records *recordfile.File
	keeper  *keeper.Client
	drivers drivers

	watch      *watch.Client
	nameserver *nameserver.Server // nil without DNS

	life     context.Context // of the runners
	workers  sync.WaitGroup
	settled  chan struct{} // closed when tasks may be started
	settle   func()
	news     chan struct{}    // receives when unsent has grown
	beatNow  chan struct{}    // receives when a task waits for a lease
	adopting sync.WaitGroup   // runners that have yet to find out what an earlier agent left
	litter   chan struct{}    // receives when an alloc's files may be due to go
	rush     groupcommit.Rush // of starts
	pauses   pauses

	recording sync.Mutex // held, before mu, while allocs come into the records or go from them

	mu     sync.Mutex // guards the fields below, and each alloc
	stamp  *pb.SetStamp
	allocs map[string]*alloc
	specs  map[specKey]*pb.JobSpec
	unsent map[string]*pb.Status
}

// alloc is what the agent holds of one alloc, from its assignment until its files go.
type alloc struct {
	held   *pb.HeldAlloc
	status *pb.Status // nil until there is something to report
	runner *runner    // nil once the alloc has ended
}

type specKey struct {
	jobID   string
	version uint32
}

func specOf(a *pb.Assignment) specKey { return specKey{a.GetPlaced().GetJobId(), a.Version} }

// The keys of the agent's records.
const (
	stampKey       = "stamp"
	heldPrefix     = "held/"
	progressPrefix = "progress/"
	specPrefix     = "spec/"
)

func (k specKey) record() string { return fmt.Sprintf("%s%s/%d", specPrefix, k.jobID, k.version) }

// Run takes up what the data directory holds, and serves until ctx ends. The
// tasks go on after that.
func Run(ctx context.Context, config Config) error {
	a := &agent{
		Config:  config,
		watch:   watch.New(config.Leader),
		settled: make(chan struct{}),
		news:    make(chan struct{}, 1),
		litter:  make(chan struct{}, 1),
		beatNow: make(chan struct{}, 1),
		pauses:  pauses{limit: config.Info.Timeout.AsDuration() / 2, awake: time.Now()},
		allocs:  map[string]*alloc{},
		specs:   map[specKey]*pb.JobSpec{},
	}
	a.settle = sync.OnceFunc(func() { close(a.settled) })
	defer time.AfterFunc(leaderPatience, a.settle).Stop()

	stopDNS, err := a.serveDNS()
	if err != nil {
		return err
	}
	defer stopDNS()
	if a.records, err = recordfile.Open(filepath.Join(a.DataDir, "agent.db"), time.Second); err != nil {
		return err
	}
	defer a.records.Close()
	if a.keeper, err = keeper.Connect(ctx, a.DataDir, a.Ephemeral, a.Log); err != nil {
		return err
	}
	defer a.keeper.Close()
	if why := a.keeper.NoLimits; why != "" {
		a.Log.Warn("memory limits are not enforced", "cause", why)
		a.Info.Warnings = append(a.Info.Warnings, "memory limits are not enforced: "+why)
	}
	a.Info.Disk = diskSize(a.DataDir)
	closeDrivers, err := a.openDrivers()
	if err != nil {
		return err
	}
	defer closeDrivers()

	var stop context.CancelFunc
	a.life, stop = context.WithCancel(ctx)
	defer a.workers.Wait()
	defer stop()
	a.workers.Go(func() { a.watch.Run(a.life) })
	if err := a.recover(); err != nil {
		return err
	}
	a.adopting.Wait() // so that the first reports say what is, and not what was
	if engine := a.drivers.docker; engine != nil {
		engine.Watch(func() { loop.Poke(a.drivers.changed) })
	}
	a.workers.Go(a.clearLitter)
	a.workers.Go(func() { a.pauses.watch(a.life) })
	a.stayConnected(ctx)
	return nil
}

// recover takes up the allocs of the agent before this one.
func (a *agent) recover() error {
	stamp, err := recordfile.Load[pb.SetStamp](a.records, stampKey)
	if err != nil {
		return err
	}
	versions, err := recordfile.Load[pb.AssignedVersion](a.records, specPrefix)
	if err != nil {
		return err
	}
	held, err := recordfile.Load[pb.HeldAlloc](a.records, heldPrefix)
	if err != nil {
		return err
	}
	progress, err := recordfile.Load[pb.AllocProgress](a.records, progressPrefix)
	if err != nil {
		return err
	}

	a.mu.Lock()
	defer a.mu.Unlock()
	a.stamp = stamp[""]
	for _, v := range versions {
		a.specs[specKey{v.JobId, v.Version}] = v.Spec
	}
	var fresh []*runner
	for id, h := range held {
		al := &alloc{held: h, status: progress[id].GetStatus()}
		a.allocs[id] = al
		if !al.status.Ended() && a.specs[specOf(h.Assignment)] != nil {
			al.runner = newRunner(a, a.orderFor(h), progress[id], true)
			al.status = al.runner.reported
			fresh = append(fresh, al.runner)
		}
	}
	a.launch(fresh)
	loop.Poke(a.litter)
	return nil
}

// report queues an alloc's status for the leader.
func (a *agent) report(id string, status *pb.Status) {
	a.mu.Lock()
	defer a.mu.Unlock()
	al := a.allocs[id]
	al.status = status
	if status.Ended() {
		al.runner = nil
		loop.Poke(a.litter)
	}
	if a.unsent != nil { // else the next session begins with every status anyway
		a.unsent[id] = status
		loop.Poke(a.news)
	}
}
