// Package driver defines what the agent asks of the things that run tasks. The
// implementations are the packages below this one.
//
// A driver's package exports a [Plugin], which says under which names it is
// offered, what it can do, whether it works on this host, and how it is opened
// and swept. The agent lists the plugins in a [Registry], and opens that into a
// [Set]. Nothing else knows which drivers there are: code that must treat tasks
// differently goes by their [Capabilities].
package driver

import (
	"context"
	"errors"
	"os"

	"google.golang.org/grpc/status"

	"muster/internal/base/textfmt"
	"muster/pb"
)

// ErrNotRunning is returned by the calls that need a running task.
var ErrNotRunning = errors.New("the task is not running")

// Cause returns an error as a task's status shows it: short, and without the code that gRPC adds to the keeper's errors.
func Cause(err error) string { return textfmt.Truncate(status.Convert(err).Message(), 300) }

// Driver starts and stops tasks. The alloc runner decides when, and a driver
// only does it. Its tasks outlive the agent, its methods are called from many
// goroutines, and every call may be repeated.
type Driver interface {
	// User returns the user of this host that a task runs as, and that its files are
	// to belong to. It returns nil if that is the agent's own, or is up to an image.
	User(*pb.Task) (*pb.User, error)
	// MountedPaths returns the paths in a task's directories that its spec mounts
	// somewhere by themselves. They are as typed, with no ${name} expanded.
	MountedPaths(*pb.Task) []string

	// Prepare does what may take long before a start, and can be given up. It tells
	// waiting what it waits for. An error counts against the restart policy.
	Prepare(ctx context.Context, t *Task, waiting func(string)) error
	// Start starts an attempt, unless the task has had that attempt or a later one.
	// An error means that this node cannot run the task. For a failure that the restart
	// policy should answer, it returns a Process whose Exit has a Setback.
	Start(context.Context, *Task) (*pb.Process, error)
	// Find returns the task's latest attempt, also if an earlier agent started it.
	// The attempt's number is zero if the task has had none.
	Find(context.Context, *pb.TaskRef) (*pb.Process, error)
	// Wait returns once all of the task is gone, and its output is in its logs.
	Wait(context.Context, *pb.TaskRef) (*pb.Process, error)
	// Stop signals an attempt, and kills it after the timeout.
	Stop(context.Context, *pb.StopRequest) error
	// Signal sends a signal to the task's main process.
	Signal(context.Context, *pb.SignalRequest) error
	// Exec runs a command inside a task, and returns its exit code as a shell would
	// give it. The command is killed when the context ends.
	Exec(context.Context, *Task, Command) (int32, error)
	// Measure returns what a running task uses.
	Measure(context.Context, *pb.TaskRef) (*pb.Meter, error)
	// Forget drops the record of a task that has ended. It does nothing for a task
	// that the driver does not know.
	Forget(context.Context, *pb.TaskRef) error

	// Close releases what the driver holds. Its tasks go on, unless the node is ephemeral.
	Close()
}

// NetworkManager is a Driver that can give the tasks of a bridge group one network namespace.
type NetworkManager interface {
	// CreateNetwork makes the namespace of the task's alloc, unless it exists or the task does not join it.
	CreateNetwork(context.Context, *Task) error
	// OpenNetwork is CreateNetwork for an alloc on the private network. The namespace has only its loopback,
	// and is for the caller to link. t need not be a task of this driver. The caller closes the file.
	OpenNetwork(ctx context.Context, t *Task) (*os.File, error)
	// DestroyNetwork removes an alloc's namespace, if it has one, and so frees its ports.
	DestroyNetwork(ctx context.Context, allocID string)
}

// Monitor is a Driver that depends on a service which may come and go.
type Monitor interface {
	// Available reports whether the node should offer the driver now.
	Available() bool
	// Watch follows the service until Close, and calls changed whenever Available has
	// changed. It does not block. The agent calls it once it has adopted its allocs.
	Watch(changed func())
}

// Capabilities are the ways in which the agent must treat one driver's tasks differently from another's.
type Capabilities struct {
	Filesystem Filesystem
	// DefaultUser is the user of this host that a task runs as if it names none. It is empty for the agent's own.
	DefaultUser string
	// FastStart is set if Start takes a short and bounded time, so that the agent's
	// background work can pause for it.
	FastStart bool
	// ForgetEarly is set if tasks are to be forgotten as soon as their alloc's end is
	// on disk. Otherwise that waits until the alloc's files are collected.
	ForgetEarly bool
	// Parent names what the tasks are children of, for messages, as in "the keeper".
	Parent string
}

// Filesystem says what a task sees as its root directory.
type Filesystem int

const (
	// HostFilesystem is the host's own. The task sees its directories at their real paths.
	HostFilesystem Filesystem = iota
	// OverlayFilesystem is the task's directory, with the host's files showing through.
	// Each file at the top of that directory is mounted by itself.
	OverlayFilesystem
	// ImageFilesystem comes from an image, which also brings its own users and PATH.
	ImageFilesystem
)
