package docker

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"sync"
	"sync/atomic"
	"time"

	"github.com/moby/moby/api/types/container"
	"github.com/moby/moby/client"
	"google.golang.org/protobuf/types/known/durationpb"

	"muster/internal/base/recordfile"
	"muster/nodeagent/internal/driver"
	"muster/nodeagent/internal/filewatch"
	"muster/pb"
)

// Plugin describes the driver. It is supported on every host, and available while an engine answers.
var Plugin = driver.Plugin{
	Kinds: []driver.Kind{{
		Name: "docker",
		// An engine may take any time over a start. While the driver has records it counts
		// as available, so those of ended tasks must not linger.
		Capabilities: driver.Capabilities{Filesystem: driver.ImageFilesystem, ForgetEarly: true, Parent: "the Docker engine"},
	}},
	Open:         open,
	MayHaveTasks: wasOpened,
	Sweep:        sweep,
}

// Driver runs the containers of one node.
type Driver struct {
	config      driver.Config
	connection  atomic.Pointer[connection]
	records     *recordfile.File
	images      *pulledImages
	fileWatcher filewatch.Watcher
	kernelLog   kernelLog
	calls       sharedCalls
	layerDir    atomic.Pointer[string] // nil until the engine has said
	lastFull    atomic.Int64           // when the engine's disk was last seen full, in Unix nanoseconds

	ctx     context.Context // ends with Close
	cancel  context.CancelFunc
	workers sync.WaitGroup

	mu       sync.Mutex // guards the fields below
	attempts map[driver.Key]*attempt
	engineUp bool // it answered the last ping
}

var (
	_ driver.NetworkManager = (*Driver)(nil)
	_ driver.ImageStore     = (*Driver)(nil)
	_ driver.LayerKeeper    = (*Driver)(nil)
	_ driver.Monitor        = (*Driver)(nil)
)

func stateDir(dataDir string) string { return filepath.Join(dataDir, "docker") }

// wasOpened reports whether a node has ever had the driver, and so may have containers.
func wasOpened(dataDir string) bool {
	_, err := os.Stat(stateDir(dataDir))
	return err == nil
}

// open adopts the containers of the agent before this one. It finds the engine by DOCKER_HOST and the related variables.
func open(config driver.Config) (driver.Driver, error) {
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
	saved, err := recordfile.Load[pb.Container](records, "")
	if err != nil {
		return nil, errors.Join(err, records.Close())
	}
	images, err := openPulledImages(config.DataDir)
	if err != nil {
		return nil, errors.Join(err, records.Close())
	}

	d := &Driver{config: config, records: records, images: images, attempts: map[driver.Key]*attempt{}}
	d.connection.Store(&connection{client: engine})
	d.ctx, d.cancel = context.WithCancel(context.Background())
	d.engineUp = d.ping(d.ctx, time.Second) == nil

	d.mu.Lock()
	defer d.mu.Unlock()
	for _, record := range saved {
		d.addAttempt(record, nil)
	}
	return d, nil
}

// Close leaves the containers running, unless the node is ephemeral.
func (d *Driver) Close() {
	d.cancel()
	d.workers.Wait()
	d.fileWatcher.Close()
	d.kernelLog.close()
	if d.config.Ephemeral && d.Available() {
		if err := removeAll(d.engine(), d.config.DataDir); err != nil {
			d.config.Log.Warn("cannot remove the containers", "error", err)
		}
	}
	d.engine().Close()
	d.records.Close()
	d.images.close()
}

// latest returns a task's latest attempt, or nil.
func (d *Driver) latest(key driver.Key) *attempt {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.attempts[key]
}

// running returns a task's attempt if its container runs. It waits for a start that is under way.
func (d *Driver) running(ctx context.Context, ref *pb.TaskRef) (*attempt, error) {
	a := d.latest(driver.KeyOf(ref))
	if a == nil {
		return nil, driver.ErrNotRunning
	}
	process, err := a.await(ctx, a.started)
	if err != nil {
		return nil, err
	}
	if process.Exit != nil {
		return nil, driver.ErrNotRunning
	}
	return a, nil
}

// User returns nil, since a container's user is one of its image.
func (d *Driver) User(*pb.Task) (*pb.User, error) { return nil, nil }

// Prepare waits for the engine, and gets the task's image.
func (d *Driver) Prepare(ctx context.Context, t *driver.Task, waiting func(string)) error {
	err := d.awaitEngine(ctx, waiting)
	// An outage that has ended the task is not its fault, however long it lasts.
	for err != nil && ctx.Err() == nil && d.wasInterrupted(t.Ref) {
		err = d.awaitEngine(ctx, waiting)
	}
	if err != nil {
		return err
	}
	if err := d.ensureImage(ctx, t, waiting); err != nil {
		return err
	}
	waiting("starting its container")
	return nil
}

func (d *Driver) Start(ctx context.Context, t *driver.Task) (*pb.Process, error) {
	d.mu.Lock()
	a := d.attempts[driver.KeyOf(t.Ref)]
	// While an attempt is alive there is no second one, whatever its number.
	superseded := a != nil && a.hasEnded() && a.process().Attempt < t.Attempt
	if a == nil || superseded {
		process := &pb.Process{Ref: t.Ref, Attempt: t.Attempt, LogDir: t.Dir.Logs(), Logs: t.Spec.Logs, Tether: t.DisconnectLease}
		a = d.addAttempt(&pb.Container{Process: process}, t)
	}
	d.mu.Unlock()
	return a.await(ctx, a.started)
}

func (d *Driver) Find(ctx context.Context, ref *pb.TaskRef) (*pb.Process, error) {
	a := d.latest(driver.KeyOf(ref))
	if a == nil {
		return &pb.Process{Ref: ref}, nil
	}
	return a.await(ctx, a.started)
}

func (d *Driver) Wait(ctx context.Context, ref *pb.TaskRef) (*pb.Process, error) {
	a := d.latest(driver.KeyOf(ref))
	if a == nil {
		return &pb.Process{Ref: ref, Exit: driver.Unseen()}, nil
	}
	return a.await(ctx, a.ended)
}

func (d *Driver) Stop(ctx context.Context, req *pb.StopRequest) error {
	a, err := d.running(ctx, req.Ref)
	if err != nil {
		return err
	}
	if a.process().Attempt == req.Attempt {
		a.stop(ctx, req.Signal, req.Timeout.AsDuration())
	}
	return nil
}

func (d *Driver) Signal(ctx context.Context, req *pb.SignalRequest) error {
	a, err := d.running(ctx, req.Ref)
	if err != nil {
		return err
	}
	return a.signal(ctx, req.Signal)
}

func (d *Driver) Forget(ctx context.Context, ref *pb.TaskRef) error {
	a := d.latest(driver.KeyOf(ref))
	if a == nil {
		return nil
	}
	// A container that still runs has no alloc any more, and will be removed as a stray.
	if _, err := a.await(ctx, a.ended); err != nil {
		return err
	}
	if a.process().Tether != nil {
		if _, err := d.config.Keeper.Forget(ctx, ref); err != nil {
			return err
		}
	}

	d.mu.Lock()
	delete(d.attempts, a.key)
	d.mu.Unlock()
	return d.records.Write(recordfile.Delete(a.key.String()))
}

func (d *Driver) Measure(ctx context.Context, ref *pb.TaskRef) (*pb.Meter, error) {
	a, err := d.running(ctx, ref)
	if err != nil {
		return nil, err
	}
	result, err := d.engine().ContainerStats(ctx, a.containerID(), client.ContainerStatsOptions{})
	if err != nil {
		return nil, err
	}
	defer result.Body.Close()

	var stats container.StatsResponse
	if err := json.NewDecoder(result.Body).Decode(&stats); err != nil {
		return nil, err
	}
	memory := stats.MemoryStats
	idleCache := min(memory.Usage, memory.Stats["inactive_file"])
	return &pb.Meter{
		Cpu:    durationpb.New(time.Duration(stats.CPUStats.CPUUsage.TotalUsage)),
		Memory: memory.Usage - idleCache,
	}, nil
}
