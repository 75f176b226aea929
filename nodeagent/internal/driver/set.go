package driver

import (
	"context"
	"errors"
	"slices"

	"muster/pb"
)

// Set holds the open drivers of one node. It never changes, so goroutines may share it.
type Set struct {
	drivers []Driver
	byName  map[string]Handle
}

// Handle is a driver, with the capabilities that it has under one of its names.
type Handle struct {
	Driver
	Capabilities
}

// Get returns the driver of that name. For a name that is not in the set, it
// returns one that has no tasks and can start none.
func (s *Set) Get(name string) Handle {
	if handle, ok := s.byName[name]; ok {
		return handle
	}
	return Handle{Driver: missing{}}
}

// Available reports whether the driver of that name is open and can take tasks now.
func (s *Set) Available(name string) bool {
	handle, open := s.byName[name]
	if monitor, ok := handle.Driver.(Monitor); ok {
		return monitor.Available()
	}
	return open
}

// Watch has changed called, until Close, whenever a driver becomes available or stops being so.
func (s *Set) Watch(changed func()) {
	for _, d := range s.drivers {
		if monitor, ok := d.(Monitor); ok {
			monitor.Watch(changed)
		}
	}
}

// Forget has every driver drop its record of a task. It is for a task whose spec,
// and so whose driver, may no longer be known.
func (s *Set) Forget(ctx context.Context, ref *pb.TaskRef) error {
	var errs []error
	for _, d := range s.drivers {
		errs = append(errs, d.Forget(ctx, ref))
	}
	return errors.Join(errs...)
}

// Close closes the drivers, in the reverse of the order in which they were opened.
func (s *Set) Close() {
	for _, d := range slices.Backward(s.drivers) {
		d.Close()
	}
}

var errMissing = errors.New("this node does not have the task's driver")

// missing stands in for a driver that the node has never had, so that an alloc
// which needs one can be taken to its failure like any other.
type missing struct{}

func (missing) User(*pb.Task) (*pb.User, error)                         { return nil, errMissing }
func (missing) MountedPaths(*pb.Task) []string                          { return nil }
func (missing) Prepare(context.Context, *Task, func(string)) error      { return errMissing }
func (missing) Start(context.Context, *Task) (*pb.Process, error)       { return nil, errMissing }
func (missing) Find(context.Context, *pb.TaskRef) (*pb.Process, error)  { return &pb.Process{}, nil }
func (missing) Wait(context.Context, *pb.TaskRef) (*pb.Process, error)  { return nil, ErrNotRunning }
func (missing) Stop(context.Context, *pb.StopRequest) error             { return ErrNotRunning }
func (missing) Signal(context.Context, *pb.SignalRequest) error         { return ErrNotRunning }
func (missing) Exec(context.Context, *Task, Command) (int32, error)     { return 0, ErrNotRunning }
func (missing) Measure(context.Context, *pb.TaskRef) (*pb.Meter, error) { return nil, ErrNotRunning }
func (missing) Forget(context.Context, *pb.TaskRef) error               { return nil }
func (missing) Close()                                                  {}
