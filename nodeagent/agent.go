package nodeagent

import (
	"context"
	"errors"
	"log/slog"
	"maps"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/jonboulle/clockwork"
	"google.golang.org/grpc"
	"google.golang.org/protobuf/proto"

	"muster/internal/base/diskroom"
	"muster/internal/base/groupcommit"
	"muster/internal/base/loop"
	"muster/internal/job/constraint"
	"muster/nodeagent/internal/allocrunner"
	"muster/nodeagent/internal/driver"
	"muster/nodeagent/internal/filewatch"
	"muster/nodeagent/internal/hostport"
	"muster/nodeagent/internal/hostvolume"
	"muster/nodeagent/internal/keeper"
	"muster/nodeagent/internal/network"
	"muster/nodeagent/internal/proxy"
	"muster/nodeagent/internal/watch"
	"muster/pb"
)

// Config is what an agent needs.
type Config struct {
	DataDir   string
	Name      string
	NodeID    string
	ClusterID string
	// Info describes the node, as completed by Describe. Run adds what it finds out when it starts.
	Info *pb.NodeInfo
	// ListenIP is where the node listens for others, which behind a NAT is not the address in Info.
	ListenIP netip.Addr
	// ListenPort is the number of its TCP port, and so of the private network's UDP port.
	ListenPort uint16
	// DNS is the HOST:PORT to serve DNS on, or empty for none.
	DNS     string
	Ingress IngressSettings
	// Secret is known only to this node.
	Secret []byte
	// Ephemeral ends the tasks with the agent.
	Ephemeral bool
	// Reserve is drawn on if the agent starts on a full disk. It may be nil.
	Reserve *diskroom.Reserve
	// Shutdown is closed when the host is going down. Run then stops the tasks, and returns. It may be nil.
	Shutdown <-chan struct{}
	// Leader waits until there is a leader, and returns a connection that is
	// closed when another takes its place.
	Leader func(context.Context) (*grpc.ClientConn, error)
	// RenewalFailure says why the node cannot renew its certificate, or returns "". It may be nil.
	RenewalFailure func() string
	// Clock is nil for the real one.
	Clock clockwork.Clock
	Log   *slog.Logger
}

// IngressSettings is how a node's ingress is set up.
type IngressSettings = proxy.Settings

// agent is the parts of a node that outlast a session.
type agent struct {
	Config
	allocs  *allocSet
	drivers *driver.Set
	volumes *hostvolume.Set
	network *network.Manager
	ingress *proxy.Supervisor // nil for none
	gc      *collector
	pulls   *puller
	lease   *lease
	stalls  *stallDetector
	updates *updateQueue
	disks   []*diskMonitor
	meter   *usageMeter
	// logWatcher wakes those who follow logs.
	logWatcher filewatch.Watcher
	// requests are the answers to the leader's requests. One may wait for the disk, so no session waits for them.
	requests sync.WaitGroup

	heartbeatNow chan struct{} // receives when the next heartbeat should not wait for its time
	offerChanged chan struct{} // receives when a driver or a volume has become available, or stopped being so
}

// Run adopts what the data directory holds, and serves until ctx ends. The tasks go on after that.
func Run(ctx context.Context, config Config) error { return run(ctx, config, registry) }

func run(ctx context.Context, config Config, registry driver.Registry) error {
	if config.Clock == nil {
		config.Clock = clockwork.NewRealClock()
	}
	a := &agent{
		Config:       config,
		stalls:       newStallDetector(config.Clock, config.Info.Timeout.AsDuration()/2),
		pulls:        newPuller(config.Clock),
		heartbeatNow: make(chan struct{}, 1),
		offerChanged: make(chan struct{}, 1),
	}
	watcher := watch.New(a.Leader)

	dns, err := startDNS(a.DNS, a.DataDir, watcher, a.Log)
	if err != nil {
		return err
	}
	defer dns.close()

	a.Reserve.MakeRoom()
	records, err := openRecords(a.DataDir)
	if err != nil {
		return err
	}
	defer records.close()

	var keeperClient *keeper.Client
	err = a.Reserve.Retry(func() (err error) {
		keeperClient, err = keeper.Connect(ctx, a.DataDir, a.Ephemeral, a.Log)
		return err
	})
	if err != nil {
		return err
	}
	defer keeperClient.Close()
	if why := keeperClient.NoLimits; why != "" {
		a.Log.Warn("memory limits are not enforced", "cause", why)
		a.Info.Warnings = append(a.Info.Warnings, "memory limits are not enforced: "+why)
	}
	a.Info.Disk = diskSize(a.DataDir)

	a.allocs = newAllocSet(a.ClusterID, records, a.Log)
	a.lease = &lease{keeper: keeperClient, allocs: a.allocs}
	a.updates = newUpdateQueue(a.allocs, a.Clock)
	defer a.Clock.AfterFunc(allocrunner.LeaderTimeout, a.allocs.markReady).Stop()

	a.drivers, err = registry.Open(a.driverConfig(keeperClient, dns), a.Info.Drivers)
	if err != nil {
		return err
	}
	defer a.drivers.Close()

	a.network = network.Open(a.networkConfig(watcher))
	watcher.AfterUpdate = a.network.Refresh

	if err := a.Reserve.Retry(a.startIngress); err != nil {
		return err
	}
	return a.serve(ctx, watcher)
}

// serve runs the agent's goroutines until ctx ends or the host goes down, and waits for them.
func (a *agent) serve(ctx context.Context, watcher *watch.Client) error {
	ctx, cancel := context.WithCancelCause(ctx)
	var workers sync.WaitGroup
	defer workers.Wait()
	defer cancel(nil)
	workers.Go(func() { watcher.Run(ctx) })

	checkDataDir, err := watchDataDir(a.DataDir, cancel)
	if err != nil {
		return err
	}
	a.volumes = hostvolume.NewSet(a.Info.HostVolumes, a.DataDir, func() { loop.Notify(a.offerChanged) }, a.Log)
	a.volumes.Look(ctx)
	workers.Go(func() { a.volumes.Run(ctx) })

	starts := &groupcommit.PriorityGate{}
	launch := func(r *allocrunner.Runner, predecessors []*allocrunner.Runner) {
		workers.Go(func() { r.Run(ctx, predecessors) })
	}
	// This waits for the runners to adopt their tasks, so that the first reports say what is, and not what was.
	if err := a.allocs.restore(a.runnerConfig(watcher, starts, checkDataDir), launch); err != nil {
		return err
	}
	workers.Go(func() { a.network.Run(ctx, a.allocs.isLive) })
	if a.ingress != nil {
		workers.Go(func() { a.ingress.Run(ctx) })
	}
	a.pulls.config = a.allocs.runnerConfig
	a.pulls.spawn = func(work func(context.Context)) { workers.Go(func() { work(ctx) }) }
	a.drivers.Watch(func() { loop.Notify(a.offerChanged) })

	a.gc = a.newCollector(starts)
	workers.Go(func() { a.gc.run(ctx) })
	workers.Go(func() { a.gc.serveReclaims(ctx) })
	workers.Go(func() { a.gc.expireLogs(ctx, a.Leader) })
	a.meter = &usageMeter{agent: a, starts: starts}
	workers.Go(func() { a.meter.run(ctx) })
	workers.Go(func() { a.meter.measureDisks(ctx) })
	workers.Go(func() { a.stalls.run(ctx) })
	workers.Go(func() { a.updates.run(ctx) })
	a.disks = a.newDiskMonitors(ctx)
	for _, monitor := range a.disks {
		relief := &reliever{dataDir: a.DataDir, disk: monitor, allocs: a.allocs, drivers: a.drivers, gc: a.gc, clock: a.Clock, log: a.Log}
		workers.Go(func() { monitor.run(ctx) })
		workers.Go(func() { relief.run(ctx) })
	}
	workers.Go(func() {
		a.stopTasksAtShutdown(ctx)
		cancel(nil)
	})

	a.stayConnected(ctx)
	a.requests.Wait()
	a.logWatcher.Close()
	if cause := context.Cause(ctx); errors.Is(cause, errDataDirGone) {
		return cause
	}
	return nil
}

func (a *agent) runnerConfig(watcher *watch.Client, starts *groupcommit.PriorityGate, checkDataDir func() error) *allocrunner.Config {
	return &allocrunner.Config{
		Node:         constraint.Node{Name: a.Name, ID: a.NodeID, Info: a.Info},
		DataDir:      a.DataDir,
		CoreMHz:      coreShare(a.Info),
		BootTime:     a.Clock.Now().Add(-keeper.Uptime()),
		Agent:        runnerHost{agent: a},
		Drivers:      a.drivers,
		Watch:        watcher,
		Ports:        hostport.Kernel{},
		ListenIP:     a.ListenIP,
		Network:      a.network,
		Ready:        a.allocs.ready,
		Shutdown:     a.Shutdown,
		HostVolumes:  a.volumes,
		CheckDataDir: checkDataDir,
		Starts:       starts,
		Clock:        a.Clock,
		Log:          a.Log,
	}
}

func (a *agent) networkConfig(watcher *watch.Client) network.Config {
	advertised, _ := netip.ParseAddr(a.Info.Host()) // It may be a name.
	return network.Config{
		DataDir:    a.DataDir,
		Listen:     netip.AddrPortFrom(a.ListenIP, a.ListenPort),
		Advertised: advertised,
		PublishAddress: func(hostNetwork string) (netip.Addr, bool) {
			reached, _ := netip.ParseAddr(a.Info.HostIn(hostNetwork))
			return hostport.PublishAddress(reached, a.Info.Host(), a.ListenIP), hostNetwork == "" || a.Info.HostNetworks[hostNetwork] != ""
		},
		RoutesChanged: func() { loop.Notify(a.offerChanged) },
		Leader:        a.Leader,
		Watch:         watcher,
		Log:           a.Log,
	}
}

// description returns what the node tells the leader of itself at the start of a session.
// That is its Info, less the drivers that are not available now, and with the host's routes and a mark on each volume that is absent.
func (a *agent) description() *pb.NodeInfo {
	info := proto.CloneOf(a.Info)
	info.Drivers = nil
	for _, name := range a.Info.Drivers {
		if a.drivers.Available(name) {
			info.Drivers = append(info.Drivers, name)
		} else {
			delete(info.Attributes, driverAttribute(name))
		}
	}
	if info.HasPrivateNetwork() {
		info.Attributes[pb.RoutesAttribute] = describeRoutes(a.network.ReportRoutes())
	}
	absent := a.volumes.Absent()
	for _, name := range slices.Sorted(maps.Keys(absent)) {
		info.Attributes[pb.AbsentVolumeAttribute(name)] = "1"
		info.Warnings = append(info.Warnings, "the host volume "+name+" is absent: "+strings.ToValidUTF8(absent[name], "?"))
	}
	return info
}

// withdrawalTimeout is how long a stop waits for the cluster to know that its services have left.
const withdrawalTimeout = 2 * time.Second

// runnerHost is the agent as its runners see it. It implements allocrunner.Agent.
type runnerHost struct{ agent *agent }

func (h runnerHost) SaveProgress(allocID string, progress *pb.AllocProgress) error {
	return h.agent.allocs.records.saveProgress(allocID, progress)
}

func (h runnerHost) Report(allocID string, status *pb.Status) {
	h.agent.allocs.setStatus(allocID, status)
}

func (h runnerHost) HasEnded(allocID string) bool {
	runner, held := h.agent.allocs.lookup(allocID)
	return held && runner == nil
}

func (h runnerHost) LeaseAge() time.Duration { return h.agent.lease.age() }

func (h runnerHost) RequestLease() { loop.Notify(h.agent.heartbeatNow) }

// AwaitWithdrawal gives up on any error, since a task must stop with or without a leader.
func (h runnerHost) AwaitWithdrawal(ctx context.Context, withdrawal *pb.Withdrawal) {
	ctx, cancel := context.WithTimeout(ctx, withdrawalTimeout)
	defer cancel()
	if conn, err := h.agent.Leader(ctx); err == nil {
		_, _ = pb.NewDispatcherClient(conn).AwaitWithdrawal(ctx, withdrawal)
	}
}

// sleep reports whether the time passed before ctx ended.
func sleep(ctx context.Context, clock clockwork.Clock, d time.Duration) bool {
	select {
	case <-clock.After(d):
		return true
	case <-ctx.Done():
		return false
	}
}
