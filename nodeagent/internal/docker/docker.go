// Package docker is the docker driver. The engine is parent to the containers.
// This package keeps a record of each attempt, on disk before the attempt
// starts, so that a new agent adopts it and none starts twice.
//
// The engine may be absent, restart or hang at any time. That holds up the
// containers' allocs, and nothing else.
package docker

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"net/netip"
	"os"
	"path/filepath"
	"sync"
	"time"

	"github.com/moby/moby/api/types/container"
	"github.com/moby/moby/client"
	"google.golang.org/protobuf/types/known/durationpb"

	"muster/internal/base/recordfile"
	"muster/nodeagent/internal/driver"
	"muster/nodeagent/internal/keeper"
	"muster/pb"
)

// Config is what the driver needs.
type Config struct {
	DataDir, Node string
	// CoreMHz is what one whole core counts as.
	CoreMHz uint32
	// Keeper holds containers to their tethers.
	Keeper *keeper.Client
	// Live reports whether an alloc has yet to end on this node.
	Live func(alloc string) bool
	// Nameservers returns those for containers that name none, given an address
	// at which containers reach this host. It may be nil, which leaves them to the engine.
	Nameservers func(gateway netip.Addr) []netip.Addr
	Log         *slog.Logger
}

// Driver runs the containers of one node.
type Driver struct {
	Config
	engine  *client.Client
	records *recordfile.File
	life    context.Context
	end     func()
	workers sync.WaitGroup
	turns   turns

	mu      sync.Mutex // guards the fields below
	tasks   map[driver.Key]*attempt
	answers bool // the engine did at the last look
}

func stateDir(dataDir string) string { return filepath.Join(dataDir, "docker") }

// Used reports whether a node has ever had the driver, and so may have containers.
func Used(dataDir string) bool {
	_, err := os.Stat(stateDir(dataDir))
	return err == nil
}

// Open takes up the containers of the agent before this one. It finds the engine by DOCKER_HOST and its kin.
func Open(config Config) (*Driver, error) {
	engine, err := client.New(client.FromEnv)
	if err != nil {
		return nil, fmt.Errorf("cannot use DOCKER_HOST: %w; correct it, or give --disable-driver docker", err)
	}
	if err := os.MkdirAll(stateDir(config.DataDir), 0o700); err != nil {
		return nil, err
	}
	records, err := recordfile.Open(filepath.Join(stateDir(config.DataDir), "containers.db"), time.Second)
	if err != nil {
		return nil, err
	}
	left, err := recordfile.Load[pb.Container](records, "")
	if err != nil {
		return nil, errors.Join(err, records.Close())
	}
	d := &Driver{Config: config, engine: engine, records: records, tasks: map[driver.Key]*attempt{}}
	d.life, d.end = context.WithCancel(context.Background())
	d.answers = d.ping(d.life, time.Second) == nil
	d.mu.Lock()
	defer d.mu.Unlock()
	for _, record := range left {
		d.supervise(record, nil)
	}
	return d, nil
}

// Close leaves the containers running, unless they are to end with the agent.
func (d *Driver) Close(endTasks bool) {
	d.end()
	d.workers.Wait()
	if endTasks && d.Offered() {
		if err := sweep(d.engine, d.DataDir); err != nil {
			d.Log.Warn("cannot remove the containers", "error", err)
		}
	}
	d.engine.Close()
	d.records.Close()
}

// Holds reports whether the task has had a container.
func (d *Driver) Holds(ref *pb.TaskRef) bool { return d.find(ref) != nil }

func (d *Driver) find(ref *pb.TaskRef) *attempt {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.tasks[driver.KeyOf(ref)]
}

// running returns a task's attempt while its container runs.
func (d *Driver) running(ctx context.Context, ref *pb.TaskRef) (*attempt, error) {
	if a := d.find(ref); a != nil {
		if p, err := a.await(ctx, a.started); err != nil || p.Exit == nil {
			return a, err
		}
	}
	return nil, driver.ErrNotRunning
}

func (d *Driver) Prepare(ctx context.Context, t *driver.Task, waiting func(string)) error {
	if err := d.awaitEngine(ctx, waiting); err != nil {
		return err
	}
	if err := d.getImage(ctx, t, waiting); err != nil {
		return err
	}
	waiting("starting its container")
	if onBridge(t) {
		return d.raiseBridge(ctx, t)
	}
	return nil
}

func (d *Driver) Start(ctx context.Context, t *driver.Task) (*pb.Process, error) {
	d.mu.Lock()
	a := d.tasks[driver.KeyOf(t.Ref)]
	// While an attempt is alive there is no second one, whatever its number.
	if a == nil || a.record.Load().Process.Attempt < t.Attempt && a.hasEnded() {
		process := &pb.Process{Ref: t.Ref, Attempt: t.Attempt, LogDir: t.Dirs.Logs(), Logs: t.Spec.Logs, Tether: t.Tether}
		a = d.supervise(&pb.Container{Process: process}, t)
	}
	d.mu.Unlock()
	return a.await(ctx, a.started)
}

func (d *Driver) Find(ctx context.Context, ref *pb.TaskRef) (*pb.Process, error) {
	a := d.find(ref)
	if a == nil {
		return &pb.Process{Ref: ref}, nil
	}
	return a.await(ctx, a.started)
}

func (d *Driver) Wait(ctx context.Context, ref *pb.TaskRef) (*pb.Process, error) {
	a := d.find(ref)
	if a == nil {
		return &pb.Process{Ref: ref, Exit: driver.Unseen()}, nil
	}
	return a.await(ctx, a.ended)
}

func (d *Driver) Stop(ctx context.Context, req *pb.StopRequest) error {
	a, err := d.running(ctx, req.Ref)
	if err == nil && a.record.Load().Process.Attempt == req.Attempt {
		a.stop(ctx, req.Signal, req.Timeout.AsDuration())
	}
	return err
}

func (d *Driver) Signal(ctx context.Context, req *pb.SignalRequest) error {
	a, err := d.running(ctx, req.Ref)
	if err != nil {
		return err
	}
	return a.signal(ctx, req.Signal)
}

func (d *Driver) Forget(ctx context.Context, ref *pb.TaskRef) error {
	a := d.find(ref)
	if a == nil {
		return nil
	}
	// One that is still there has no alloc any more, and goes as a stray.
	if _, err := a.await(ctx, a.ended); err != nil {
		return err
	}
	if a.record.Load().Process.Tether != nil {
		if _, err := d.Keeper.Forget(ctx, ref); err != nil {
			return err
		}
	}
	d.mu.Lock()
	delete(d.tasks, a.key)
	d.mu.Unlock()
	return d.records.Write(recordfile.Delete(a.key.String()))
}

func (d *Driver) Measure(ctx context.Context, ref *pb.TaskRef) (*pb.Meter, error) {
	a, err := d.running(ctx, ref)
	if err != nil {
		return nil, err
	}
	result, err := d.engine.ContainerStats(ctx, a.id(), client.ContainerStatsOptions{})
	if err != nil {
		return nil, err
	}
	defer result.Body.Close()
	var stats container.StatsResponse
	if err := json.NewDecoder(result.Body).Decode(&stats); err != nil {
		return nil, err
	}
	memory := stats.MemoryStats
	return &pb.Meter{
		Cpu:    durationpb.New(time.Duration(stats.CPUStats.CPUUsage.TotalUsage)),
		Memory: memory.Usage - min(memory.Usage, memory.Stats["inactive_file"]),
	}, nil
}
