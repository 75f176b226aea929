package allocrunner

import (
	"context"
	"log/slog"
	"net/netip"
	"slices"
	"sync"
	"time"

	"github.com/jonboulle/clockwork"

	"muster/internal/base/groupcommit"
	"muster/internal/job/constraint"
	"muster/nodeagent/internal/allocdir"
	"muster/nodeagent/internal/driver"
	"muster/nodeagent/internal/hostvolume"
	"muster/nodeagent/internal/network"
	"muster/nodeagent/internal/watch"
	"muster/pb"
)

// LeaderTimeout is how long tasks are held back for a leader that does not answer.
// After that they start by what the node last knew, although they may have been replaced.
const LeaderTimeout = 30 * time.Second

// FindTimeout is how long reports are held back for a driver that is slow to say what has become of a task.
const FindTimeout = 2 * time.Second

// Config is what all the runners of one node share. Its exported fields must not change once one of them exists.
type Config struct {
	Node    constraint.Node
	DataDir string
	// ListenIP is where the node listens for others.
	ListenIP netip.Addr
	// CoreMHz is what one of the node's cores counts as.
	CoreMHz uint32
	// BootTime is when the machine booted. No process is older.
	BootTime time.Time

	Agent   Agent
	Drivers *driver.Set
	Watch   *watch.Client
	Ports   HostPorts
	// Network is used only for the groups that are on the private network.
	Network *network.Manager
	// Ready is closed when tasks may start: the agent has heard from the leader, or waited LeaderTimeout.
	Ready <-chan struct{}
	// Shutdown is closed when the host is going down. Tasks are then stopped, and none starts.
	Shutdown <-chan struct{}
	// HostVolumes says when the host's directories are fit for tasks to write to.
	HostVolumes *hostvolume.Set
	// CheckDataDir fails if DataDir has gone. The runners' context has ended by then.
	CheckDataDir func() error
	// Starts counts the starts that are under way, so that less urgent work can give way to them.
	Starts *groupcommit.PriorityGate

	Clock clockwork.Clock
	Log   *slog.Logger

	memory   startMemory
	declines declineHistory

	warnOfSecretsOnDisk sync.Once
}

// Agent is what a runner needs of the rest of its node. Its methods are called from many goroutines.
type Agent interface {
	// SaveProgress puts on disk what Restore is to be given after a restart.
	SaveProgress(allocID string, progress *pb.AllocProgress) error
	// Report queues a status for the leader. It does not block.
	Report(allocID string, status *pb.Status)
	// HasEnded reports whether an alloc has ended on this node, and still has its files.
	HasEnded(allocID string) bool
	// LeaseAge returns how long ago the node is last known to have been in touch with the leader.
	LeaseAge() time.Duration
	// RequestLease has the lease renewed soon. It does not block.
	RequestLease()
	// AwaitWithdrawal waits, for a short time at most, until the cluster knows that services have left.
	AwaitWithdrawal(context.Context, *pb.Withdrawal)
	// AwaitRequests waits, for the barrier's timeout at most, until no ingress has a request to some instances.
	AwaitRequests(context.Context, *pb.Barrier)
}

func (c *Config) dir(allocID string) allocdir.Dir { return allocdir.For(c.DataDir, allocID) }

// driverOf returns the driver with which this node runs a task.
func (c *Config) driverOf(spec *pb.Task) driver.Handle {
	return c.Drivers.Get(spec.ForNode(c.Node.Info).DriverName())
}

// allows reports whether the node was started with that value of --allow.
func (c *Config) allows(setting string) bool { return slices.Contains(c.Node.Info.Consents, setting) }
