package network

import (
	"context"
	"errors"
	"log/slog"
	"net/netip"
	"os"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/protobuf/proto"

	"muster/internal/base/loop"
	"muster/nodeagent/internal/watch"
	"muster/pb"
)

// repairInterval is how often the node puts back what others have taken from the host, as a firewall does when it is reloaded.
const repairInterval = 10 * time.Second

// Config is what a Manager needs.
type Config struct {
	DataDir string
	// Listen is where the node listens for others. The tunnel has the UDP port of that number.
	Listen netip.AddrPort
	// Advertised is where others reach the node, if that is an IP address.
	Advertised netip.Addr
	// PublishAddress returns where the node opens a port of one of its host networks, or with ""
	// of its own address. The zero Addr stands for every one. It reports false for a network that the node is not in.
	PublishAddress func(hostNetwork string) (netip.Addr, bool)
	// RoutesChanged is called when the host's routes into the range are no longer those of the last ReportRoutes.
	RoutesChanged func()
	Leader        func(context.Context) (*grpc.ClientConn, error)
	Watch         *watch.Client
	Log           *slog.Logger
}

// Manager looks after one node's part of the private network. It makes nothing until an alloc, a cluster port or the ingress needs it.
type Manager struct {
	config   Config
	layout   layout
	interest *watch.Interest
	damage   error // why the state could not be read, or nil. Nothing is then changed.

	// These are for those who must not wait for mu. What they point to is never changed.
	addresses      sync.Map                           // by the alloc's id
	settings       atomic.Pointer[pb.NetworkSettings] // nil until the leader has sent them
	reportedRoutes atomic.Pointer[[]netip.Prefix]
	ingressSubnets atomic.Pointer[[]string] // nil until the ingress has a table
	heldPorts      atomic.Pointer[[]uint32]
	tunnelStates   atomic.Pointer[[]*pb.Tunnel]

	isResumed chan struct{} // closed once Run has dealt with what an earlier agent has left
	// Each of these wakes one goroutine.
	cameUp, interestChanged, tunnelsChanged, clusterPortsChanged, routesChanged, unsaved chan struct{}

	timers sync.WaitGroup // goroutines that act after a short delay

	saveMu sync.Mutex       // held while the state is saved, and taken before mu
	saved  *pb.NetworkState // what the file holds, under saveMu

	mu          sync.Mutex // guards the fields below, and is held while the kernel is changed
	state       *pb.NetworkState
	kernel      *kernel        // nil while the node has no router
	wrongSubnet error          // why the node can take no alloc until its last has gone, or nil
	asking      map[string]int // how many look-ups of each service are under way
	applied     plan
	tunnels     map[string]tunnel // by subnet
	changed     chan struct{}     // closed and replaced whenever the state has been applied
}

// Open reads what an earlier agent has left.
func Open(config Config) *Manager {
	signal := func() chan struct{} { return make(chan struct{}, 1) }
	m := &Manager{
		config:              config,
		layout:              layoutIn(config.DataDir),
		interest:            config.Watch.NewInterest(),
		isResumed:           make(chan struct{}),
		cameUp:              signal(),
		interestChanged:     signal(),
		tunnelsChanged:      signal(),
		clusterPortsChanged: signal(),
		routesChanged:       signal(),
		unsaved:             signal(),
		changed:             make(chan struct{}),
		asking:              map[string]int{},
	}
	m.reportedRoutes.Store(new([]netip.Prefix))
	m.heldPorts.Store(new([]uint32))
	m.tunnelStates.Store(new([]*pb.Tunnel))
	m.state, m.damage = m.layout.loadState()
	m.saved = proto.CloneOf(m.state)
	for id, a := range m.state.Attachments {
		m.addresses.Store(id, addressOf(a.Resident.Address))
	}
	return m
}

// SetSettings takes in what the leader has sent. It never waits.
func (m *Manager) SetSettings(settings *pb.NetworkSettings) {
	m.settings.Store(settings)
	loop.Notify(m.clusterPortsChanged)
	loop.Notify(m.routesChanged)
}

// Run takes over the network of an earlier agent, and then keeps it current until ctx ends.
// It first detaches the allocs that are not live.
func (m *Manager) Run(ctx context.Context, isLive func(allocID string) bool) {
	m.addresses.Range(func(id, _ any) bool {
		if !isLive(id.(string)) {
			m.Detach(id.(string))
		}
		return true
	})
	ok := !m.layout.router().exists() || m.resume()
	close(m.isResumed)
	for !ok && loop.Sleep(ctx, repairInterval) {
		ok = m.resume()
	}

	var workers sync.WaitGroup
	defer m.timers.Wait()
	defer workers.Wait()
	workers.Go(func() { m.keepClusterPorts(ctx) })
	workers.Go(func() { m.keepSaved(ctx) })
	workers.Go(func() { m.watchRoutes(ctx) })
	for {
		select {
		case <-m.cameUp:
			m.serve(ctx)
		case <-ctx.Done():
			return
		}
	}
}

// serve looks after the router until it is taken down, or ctx ends.
func (m *Manager) serve(ctx context.Context) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	m.mu.Lock()
	k := m.kernel
	if k != nil {
		k.stopServing = cancel
	}
	m.mu.Unlock()
	if k == nil {
		return
	}

	var workers sync.WaitGroup
	workers.Go(func() { m.serveNames(ctx, k.names) })
	workers.Go(func() { m.readMisses(ctx, k.misses) })
	workers.Go(func() { m.followPeers(ctx) })
	workers.Go(func() { m.watchTunnels(ctx) })
	workers.Go(func() { m.keepRepaired(ctx, k) })
	workers.Wait()
}

func (m *Manager) resume() (ok bool) {
	m.mu.Lock()
	defer m.mu.Unlock()
	var err error
	switch {
	case m.damage != nil:
		m.config.Log.Error("the private network stays as it is", "cause", m.damage)
	case m.kernel == nil && (m.state.Subnet == nil || (len(m.state.Attachments) == 0 && !m.servesClientsLocked())):
		err = m.layout.remove() // It is made afresh when it is next needed, with a helper of this build.
	default:
		m.movePortsLocked()
		err = m.bringUpLocked()
	}
	if err != nil {
		m.config.Log.Error("cannot take over the private network", "error", err)
	}
	return err == nil
}

// movePortsLocked publishes the allocs' ports at the address that the node has now. An agent that only stops the tasks has none.
func (m *Manager) movePortsLocked() {
	at, _ := m.config.PublishAddress("")
	for _, a := range m.state.Attachments {
		for _, port := range a.Ports {
			if port.FollowsNode && m.config.Listen.Port() != 0 && !at.Is6() {
				port.HostAddress = textOf(at)
			}
		}
	}
}

// Remove takes away all that a node has made for its private network. None of its tasks may run, nor its agent.
func Remove(dataDir string) error { return layoutIn(dataDir).remove() }

// Erase is Remove, and also deletes the node's key and all that it has learned.
func Erase(dataDir string) error {
	return errors.Join(Remove(dataDir), os.RemoveAll(string(layoutIn(dataDir))))
}

func (l layout) remove() error {
	entries, err := os.ReadDir(string(l))
	if err != nil || os.Geteuid() != 0 {
		return nil // It has never had one.
	}

	l.stopHelper()
	deleteLink(l.hostName())
	stopAllowingForwarding(l.hostName())
	_ = setFirewalldZone("--remove-interface", l.hostName()) // It may not be there.
	for _, entry := range entries {
		if id, ok := strings.CutPrefix(entry.Name(), allocPrefix); ok {
			l.alloc(id).remove()
		}
	}
	l.router().remove()
	if state, err := l.loadState(); err == nil && !isForwarding("all") {
		if err := setForwarding(state.GuardedLinks, "0"); err != nil {
			return err
		}
	}
	return deleteTable(l.hostName())
}
