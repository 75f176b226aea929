package network

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"net"
	"net/netip"
	"os"
	"reflect"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/google/nftables"
	mdnetlink "github.com/mdlayher/netlink"
	"google.golang.org/grpc"
	"google.golang.org/protobuf/proto"

	"muster/internal/base/loop"
	"muster/internal/base/unixsock"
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
	Leader     func(context.Context) (*grpc.ClientConn, error)
	Watch      *watch.Client
	Log        *slog.Logger
}

// Manager looks after one node's part of the private network. It makes nothing until the first alloc needs it.
type Manager struct {
	config    Config
	layout    layout
	interest  *watch.Interest
	addresses sync.Map // by the alloc's id, for readers who must not wait for mu

	isResumed       chan struct{}    // closed once Run has dealt with what an earlier agent has left
	isUp            chan struct{}    // closed once the router and the helper are there
	interestChanged chan struct{}    // wakes the stream of peers
	unsaved         chan struct{}    // wakes the saving of the state
	saveMu          sync.Mutex       // held while the state is saved, and taken before mu
	saved           *pb.NetworkState // what the file holds, under saveMu

	allowOnce sync.Once // for the first rules in iptables

	mu           sync.Mutex // guards the fields below, and is held while the kernel is changed
	state        *pb.NetworkState
	kernel       *kernel        // nil until isUp
	unusable     error          // why the node can take no alloc until its agent restarts, or nil
	asking       map[string]int // how many look-ups of each service are under way
	applied      plan
	tunnels      map[string]tunnel // by subnet
	peersChanged chan struct{}     // closed and replaced when the leader has told of peers
}

// kernel is the connections through which the rules are written.
type kernel struct {
	router, host *nftables.Conn
	misses       *mdnetlink.Conn
	names        net.Listener
	mtu          int
	// These are nil until they have been written.
	routerRules *routerRules
	hostRules   *hostRules
}

// Supported reports whether this process can put allocs on the private network.
func Supported() bool {
	_, err := os.Stat("/dev/net/tun")
	return err == nil && os.Geteuid() == 0
}

// Open reads what an earlier agent has left.
func Open(config Config) *Manager {
	m := &Manager{
		config:          config,
		layout:          layoutIn(config.DataDir),
		interest:        config.Watch.NewInterest(),
		isResumed:       make(chan struct{}),
		isUp:            make(chan struct{}),
		interestChanged: make(chan struct{}, 1),
		unsaved:         make(chan struct{}, 1),
		peersChanged:    make(chan struct{}),
		asking:          map[string]int{},
	}
	m.state, m.unusable = m.layout.loadState()
	m.saved = proto.CloneOf(m.state)
	for id, a := range m.state.Attachments {
		m.addresses.Store(id, addressOf(a.Resident.Address))
	}
	return m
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
	select {
	case <-m.isUp:
	case <-ctx.Done():
		return
	}

	m.mu.Lock()
	k, services := m.kernel, slices.Collect(maps.Values(m.state.Services))
	m.mu.Unlock()
	var workers sync.WaitGroup
	for _, s := range services {
		workers.Go(func() { m.resumeFollowing(ctx, s.Service.Name) })
	}
	workers.Go(func() { m.serveNames(ctx, k.names) })
	workers.Go(func() { m.readMisses(ctx, k.misses) })
	workers.Go(func() { m.followPeers(ctx) })
	workers.Go(func() { m.keepRepaired(ctx) })
	workers.Go(func() { m.keepSaved(ctx) })
	workers.Wait()
}

func (m *Manager) resume() (ok bool) {
	m.mu.Lock()
	defer m.mu.Unlock()
	var err error
	switch {
	case m.unusable != nil:
		m.config.Log.Error("the private network stays as it is", "cause", m.unusable)
	case m.kernel == nil && len(m.state.Attachments) == 0:
		err = m.layout.remove() // The next alloc makes it afresh, with the subnet that the node then has.
	default:
		err = m.bringUpLocked()
	}
	if err != nil {
		m.config.Log.Error("cannot take over the private network", "error", err)
	}
	return err == nil
}

// bringUpLocked makes the router and starts the helper, unless that has been done.
func (m *Manager) bringUpLocked() (err error) {
	if m.kernel != nil {
		return nil
	}
	if clashes := clashingRoutes(prefixOf(m.state.Subnet.Range)); len(clashes) > 0 {
		m.config.Log.Warn("the private network hides addresses that the host has routes to, so its tasks cannot reach those",
			"network_range", m.state.Subnet.Range, "routes", strings.Join(clashes, ", "))
	}

	k := &kernel{mtu: innerMTU(m.config.Advertised)}
	if err := m.repairLocked(k); err != nil {
		return err
	}
	if err := k.open(m.layout); err != nil {
		return err
	}
	m.kernel = k
	close(m.isUp)
	return m.applyLocked()
}

func (k *kernel) open(l layout) (err error) {
	err = l.router().do(func() (err error) {
		if k.misses, err = listenForMisses(); err != nil {
			return err
		}
		k.router, err = openRules()
		return err
	})
	if err == nil {
		k.host, err = openRules()
	}
	if err == nil {
		k.names, err = unixsock.Listen(l.namesSocket())
	}
	if err != nil && k.misses != nil {
		k.misses.Close() // Only one socket can have the log group.
	}
	return err
}

// repairLocked sees that the router, its links and the helper are there.
func (m *Manager) repairLocked(k *kernel) error {
	l, subnet := m.layout, prefixOf(m.state.Subnet.Prefix)
	if !l.router().exists() {
		l.stopHelper() // It would be in a router that has gone.
	}
	if err := l.ensureRouter(prefixOf(m.state.Subnet.Range), subnet, k.mtu); err != nil {
		return err
	}
	if l.helperPID() == 0 {
		if err := l.startHelper(gatewayOf(subnet)); err != nil {
			return err
		}
	}
	return m.adoptTunnelsLocked()
}

// keepRepaired starts another helper as soon as one ends, and puts the host's rules back if they have been flushed.
func (m *Manager) keepRepaired(ctx context.Context) {
	for ctx.Err() == nil {
		interval, cancel := context.WithTimeout(ctx, repairInterval)
		if pid := m.layout.helperPID(); pid > 0 {
			awaitExit(interval, pid)
		}
		loop.Sleep(interval, reconnectPause)
		cancel()

		if ctx.Err() != nil {
			return
		}
		_ = allowForwarding(m.layout.hostName()) // Attach has warned of a failure.
		if err := errors.Join(m.repairIfBroken(), m.guardLinks()); err != nil {
			m.config.Log.Warn("cannot repair the private network", "error", err)
		}
	}
}

func (m *Manager) repairIfBroken() error {
	m.mu.Lock()
	defer m.mu.Unlock()
	var err error
	k, name := m.kernel, m.layout.hostName()
	if m.layout.helperPID() == 0 || !hasLink(name) || !hasTable(k.host, name) {
		k.hostRules = nil
		err = m.repairLocked(k)
	}
	return errors.Join(err, m.applyLocked())
}

// applyLocked writes what differs from the last plan.
func (m *Manager) applyLocked() error {
	k := m.kernel
	if k == nil {
		return nil
	}
	m.applied = planOf(m.state)
	defer loop.Notify(m.unsaved)
	defer loop.Notify(m.interestChanged)

	// The tunnels come first, so that no rule leads where there is none yet.
	errs := []error{m.applyTunnelsLocked()}
	if rules := m.applied.rules; !reflect.DeepEqual(&rules, k.routerRules) {
		errs = append(errs, m.writeRouterRulesLocked(rules))
	}
	rules := hostRules{
		link:     m.layout.hostName(),
		subnet:   m.applied.rules.subnet,
		listen:   m.config.Listen,
		forwards: m.applied.forwards,
		guarded:  m.state.GuardedLinks,
	}
	if !reflect.DeepEqual(&rules, k.hostRules) {
		err := rules.write(k.host)
		if errs = append(errs, err); err == nil {
			k.hostRules = &rules
		}
	}
	return errors.Join(errs...)
}

func (m *Manager) writeRouterRulesLocked(rules routerRules) error {
	k := m.kernel
	if err := rules.write(k.router, m.layout.hostName()); err != nil {
		return fmt.Errorf("writing the router's rules: %w", err)
	}
	old := k.routerRules
	k.routerRules = &rules
	if old == nil {
		return nil
	}
	gone := rules.withdrawnSince(*old)
	if len(gone) == 0 {
		return nil
	}
	return m.layout.router().do(func() error {
		for _, instance := range gone {
			forgetUDPFlows(instance)
		}
		return nil
	})
}

// applyOrLogLocked is applyLocked for a change that nobody waits for. What fails is tried again at the next repair.
func (m *Manager) applyOrLogLocked() {
	if err := m.applyLocked(); err != nil {
		m.config.Log.Warn("cannot update the private network", "error", err)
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
