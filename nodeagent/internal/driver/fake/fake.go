// Package fake is a driver for tests. Its tasks are entries in a map, which end when
// the test says so. It is also the smallest example of a driver.
package fake

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"sync"
	"syscall"

	"github.com/jonboulle/clockwork"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/durationpb"

	"muster/nodeagent/internal/driver"
	"muster/pb"
)

// Driver implements driver.Driver and the optional interfaces. Like a real driver's, its
// tasks outlive Close, so one Driver can serve several agents in a row.
type Driver struct {
	// These must be set before the driver is used.

	// OnPrepare, if set, is the body of Prepare.
	OnPrepare func(ctx context.Context, t *driver.Task, waiting func(string)) error
	// OnExec, if set, is the body of Exec for a task that runs.
	OnExec func(driver.Command) int32
	// FindGate, if set, holds every Find back until it is closed.
	FindGate chan struct{}
	// IgnoreStopSignal makes tasks run until they are killed at the end of their timeout.
	IgnoreStopSignal bool

	clock clockwork.Clock

	mu          sync.Mutex // guards the fields below, and each task's process
	tasks       map[driver.Key]*task
	calls       []string
	lastPid     uint32
	unavailable bool
	changed     func()
}

type task struct {
	given   *driver.Task
	process *pb.Process
	exited  chan struct{}
}

// New returns a driver with no tasks.
func New(clock clockwork.Clock) *Driver {
	return &Driver{clock: clock, tasks: map[driver.Key]*task{}}
}

// Plugin returns the registry entry that offers the driver as the given kind.
func (d *Driver) Plugin(kind driver.Kind) driver.Plugin {
	return driver.Plugin{
		Kinds: []driver.Kind{kind},
		Open: func(driver.Config) (driver.Driver, error) {
			d.record("open")
			return d, nil
		},
		MayHaveTasks: func(string) bool {
			d.mu.Lock()
			defer d.mu.Unlock()
			return len(d.tasks) > 0
		},
		Sweep: func(string, string) error {
			d.record("sweep")
			return nil
		},
	}
}

// Calls returns the calls so far that begin with any of the verbs, as in "start web#1".
func (d *Driver) Calls(verbs ...string) []string {
	d.mu.Lock()
	defer d.mu.Unlock()
	return slices.DeleteFunc(slices.Clone(d.calls), func(call string) bool {
		verb, _, _ := strings.Cut(call, " ")
		return !slices.Contains(verbs, verb)
	})
}

// Given returns what the latest attempt at a task was started with, or nil.
func (d *Driver) Given(key driver.Key) *driver.Task {
	if t, _ := d.latest(key); t != nil {
		return t.given
	}
	return nil
}

// Exit ends a task's process, unless it has ended.
func (d *Driver) Exit(key driver.Key, exit *pb.Exit) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if t := d.tasks[key]; t.process.Exit == nil {
		t.process.Exit = exit
		close(t.exited)
	}
}

// SetAvailable plays the coming and going of a service that the driver depends on.
func (d *Driver) SetAvailable(available bool) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.unavailable = !available
	if d.changed != nil {
		d.changed()
	}
}

func (d *Driver) record(format string, args ...any) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.calls = append(d.calls, fmt.Sprintf(format, args...))
}

// latest returns a task, which may be nil, and a copy of its process.
func (d *Driver) latest(key driver.Key) (*task, *pb.Process) {
	d.mu.Lock()
	defer d.mu.Unlock()
	t := d.tasks[key]
	if t == nil {
		return nil, &pb.Process{}
	}
	return t, proto.CloneOf(t.process)
}

func (d *Driver) running(ref *pb.TaskRef) (*task, error) {
	t, process := d.latest(driver.KeyOf(ref))
	if t == nil || process.Exit != nil {
		return nil, driver.ErrNotRunning
	}
	return t, nil
}

func (d *Driver) User(*pb.Task) (*pb.User, error) { return nil, nil }

func (d *Driver) MountedPaths(*pb.Task) []string { return nil }

func (d *Driver) Prepare(ctx context.Context, t *driver.Task, waiting func(string)) error {
	d.record("prepare %s", t.Ref.Task)
	if d.OnPrepare == nil {
		return nil
	}
	return d.OnPrepare(ctx, t, waiting)
}

func (d *Driver) Start(_ context.Context, given *driver.Task) (*pb.Process, error) {
	d.mu.Lock()
	defer d.mu.Unlock()

	key := driver.KeyOf(given.Ref)
	if t := d.tasks[key]; t == nil || t.process.Attempt < given.Attempt {
		d.lastPid++
		process := &pb.Process{Ref: given.Ref, Attempt: given.Attempt, Pid: d.lastPid, Started: pb.Time(d.clock.Now())}
		d.tasks[key] = &task{given: given, process: process, exited: make(chan struct{})}
		d.calls = append(d.calls, fmt.Sprintf("start %s#%d", key.Task, given.Attempt))
	}
	return proto.CloneOf(d.tasks[key].process), nil
}

func (d *Driver) Find(ctx context.Context, ref *pb.TaskRef) (*pb.Process, error) {
	if d.FindGate != nil {
		select {
		case <-d.FindGate:
		case <-ctx.Done():
			return nil, ctx.Err()
		}
	}
	_, process := d.latest(driver.KeyOf(ref))
	return process, nil
}

func (d *Driver) Wait(ctx context.Context, ref *pb.TaskRef) (*pb.Process, error) {
	t, _ := d.latest(driver.KeyOf(ref))
	if t == nil {
		return &pb.Process{Ref: ref, Exit: driver.Unseen()}, nil
	}
	select {
	case <-t.exited:
		_, process := d.latest(driver.KeyOf(ref))
		return process, nil
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}

func (d *Driver) Stop(ctx context.Context, req *pb.StopRequest) error {
	t, err := d.running(req.Ref)
	if err != nil {
		return err
	}
	d.record("stop %s signal=%d timeout=%s", req.Ref.Task, req.Signal, req.Timeout.AsDuration())

	signal := req.Signal
	if d.IgnoreStopSignal {
		select {
		case <-d.clock.After(req.Timeout.AsDuration()):
			signal = uint32(syscall.SIGKILL)
		case <-t.exited:
			return nil
		case <-ctx.Done():
			return ctx.Err()
		}
	}
	d.Exit(driver.KeyOf(req.Ref), &pb.Exit{How: &pb.Exit_Signal{Signal: signal}})
	return nil
}

func (d *Driver) Signal(_ context.Context, req *pb.SignalRequest) error {
	d.record("signal %s %d", req.Ref.Task, req.Signal)
	_, err := d.running(req.Ref)
	return err
}

func (d *Driver) Exec(_ context.Context, t *driver.Task, c driver.Command) (int32, error) {
	if _, err := d.running(t.Ref); err != nil || d.OnExec == nil {
		return 0, err
	}
	return d.OnExec(c), nil
}

// Measure says that every task uses half of a core and 10 MiB.
func (d *Driver) Measure(_ context.Context, ref *pb.TaskRef) (*pb.Meter, error) {
	t, err := d.running(ref)
	if err != nil {
		return nil, err
	}
	age := d.clock.Since(t.process.Started.AsTime())
	return &pb.Meter{Cpu: durationpb.New(age / 2), Memory: 10 << 20}, nil
}

func (d *Driver) Forget(_ context.Context, ref *pb.TaskRef) error {
	d.record("forget %s", ref.Task)
	d.mu.Lock()
	defer d.mu.Unlock()
	delete(d.tasks, driver.KeyOf(ref))
	return nil
}

func (d *Driver) Close() { d.record("close") }

func (d *Driver) CreateNetwork(_ context.Context, t *driver.Task) error {
	d.record("create-network %s", t.Ref.Alloc)
	return nil
}

func (d *Driver) OpenNetwork(context.Context, *driver.Task) (*os.File, error) {
	return nil, errors.ErrUnsupported
}

func (d *Driver) DestroyNetwork(_ context.Context, allocID string) {
	d.record("destroy-network %s", allocID)
}

func (d *Driver) Available() bool {
	d.mu.Lock()
	defer d.mu.Unlock()
	return !d.unavailable
}

func (d *Driver) Watch(changed func()) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.changed = changed
}
