package network

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"reflect"
	"sync"

	"github.com/google/nftables"
	mdnetlink "github.com/mdlayher/netlink"

	"muster/internal/base/loop"
	"muster/internal/base/unixsock"
	"muster/pb"
)

// This file makes the kernel match the state, and keeps it so.

// kernel is a router that is up, with the connections through which its rules are written.
type kernel struct {
	router, host *nftables.Conn
	misses       *mdnetlink.Conn
	names        net.Listener
	mtu          int       // of the host's own links
	allowOnce    sync.Once // for the first rules in iptables
	stopServing  func()
	// These are nil until they have been written.
	routerRules *routerRules
	hostRules   *hostRules
}

// bringUpLocked makes the router and starts the helper, unless that has been done.
func (m *Manager) bringUpLocked() (err error) {
	if m.kernel != nil {
		return nil
	}
	k := &kernel{mtu: hostMTU(m.config.Advertised), stopServing: func() {}}
	if err := m.repairLocked(k); err != nil {
		return err
	}
	if err := k.open(m.layout); err != nil {
		k.close()
		return err
	}
	m.kernel = k
	loop.Notify(m.cameUp)
	m.takeAnswersLocked()
	return m.applyLocked()
}

// takeDownLocked removes the router of a node that has no alloc, and forgets all that it has learned.
func (m *Manager) takeDownLocked() error {
	if m.kernel != nil {
		m.kernel.close()
	}
	m.kernel = nil
	m.applied = plan{}
	m.tunnels = nil
	clear(m.state.Peers)
	m.tunnelStates.Store(new([]*pb.Tunnel))
	loop.Notify(m.clusterPortsChanged)
	return m.layout.remove()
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
	return err
}

// close frees what has been opened.
func (k *kernel) close() {
	k.stopServing()
	if k.misses != nil {
		k.misses.Close()
	}
	if k.names != nil {
		k.names.Close()
	}
	for _, conn := range []*nftables.Conn{k.router, k.host} {
		if conn != nil {
			_ = conn.CloseLasting() // Nothing is left to write.
		}
	}
}

// repairLocked sees that the router, its links and the helper are there.
func (m *Manager) repairLocked(k *kernel) error {
	l, subnet := m.layout, prefixOf(m.state.Subnet.Prefix)
	if !l.router().exists() {
		l.stopHelper() // It would be in a router that has gone.
	}
	if err := l.ensureRouter(subnet, k.mtu); err != nil {
		return err
	}
	if err := l.ensureTunnel(prefixOf(m.state.Subnet.Range), tunnelMTU(k.mtu)); err != nil {
		return err
	}
	if !l.helper().Runs() {
		if err := l.startHelper(gatewayOf(subnet)); err != nil {
			return err
		}
	}
	return m.adoptTunnelsLocked()
}

// keepRepaired starts another helper as soon as one ends, and puts the host's rules back if they have been flushed.
func (m *Manager) keepRepaired(ctx context.Context, k *kernel) {
	for ctx.Err() == nil {
		interval, cancel := context.WithTimeout(ctx, repairInterval)
		m.layout.helper().Wait(interval)
		loop.Sleep(interval, reconnectPause)
		cancel()

		if ctx.Err() != nil {
			return
		}
		_ = allowForwarding(m.layout.hostName()) // A failure has been warned of.
		if err := errors.Join(m.repairIfBroken(k), m.guardLinks()); err != nil {
			m.config.Log.Warn("cannot repair the private network", "error", err)
		}
	}
}

func (m *Manager) repairIfBroken(k *kernel) error {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.kernel != k {
		return nil
	}
	var err error
	if name := m.layout.hostName(); !m.layout.helper().Runs() || !hasLink(name) || !hasTable(k.host, name) {
		k.hostRules = nil
		err = m.repairLocked(k)
	}
	return errors.Join(err, m.applyLocked())
}

// applyLocked writes what differs from the last plan.
func (m *Manager) applyLocked() error {
	loop.Notify(m.unsaved)
	if m.kernel == nil {
		return nil
	}
	m.applied = planOf(m.state, tunnelMTU(m.kernel.mtu))
	// The tunnels come first, so that no rule leads where there is none yet.
	err := errors.Join(m.applyTunnelsLocked(), m.applyRouterRulesLocked(), m.applyHostRulesLocked())
	loop.Notify(m.interestChanged)
	close(m.changed)
	m.changed = make(chan struct{})
	return err
}

func (m *Manager) applyRouterRulesLocked() error {
	k, rules := m.kernel, m.applied.rules
	old := k.routerRules
	if reflect.DeepEqual(&rules, old) {
		return nil
	}
	if err := rules.write(k.router, m.layout.tunnelName()); err != nil {
		return fmt.Errorf("writing the router's rules: %w", err)
	}
	k.routerRules = &rules
	if old == nil {
		return nil
	}
	gone := rules.withdrawnSince(*old)
	if len(gone) == 0 {
		return nil
	}
	return m.layout.router().do(func() error {
		forgetUDPFlowsFrom(gone)
		return nil
	})
}

func (m *Manager) applyHostRulesLocked() error {
	k := m.kernel
	old, rules := k.hostRules, hostRules{
		link:     m.layout.hostName(),
		subnet:   m.applied.rules.subnet,
		listen:   netip.AddrPortFrom(m.config.Listen.Addr(), cmp.Or(uint16(m.state.SparePort), m.config.Listen.Port())),
		forwards: m.applied.forwards,
		guarded:  m.state.GuardedLinks,
	}
	if reflect.DeepEqual(&rules, old) {
		return nil
	}
	// The flows that an earlier agent's rules have led stay as they are.
	isInherited := old == nil && hasTable(k.host, rules.link)
	if err := rules.write(k.host); err != nil {
		return fmt.Errorf("writing the host's rules: %w", err)
	}
	k.hostRules = &rules
	if !isInherited {
		forgetUDPFlowsTo(rules.changedSince(old))
	}
	return nil
}

// applyOrLogLocked is applyLocked for a change that nobody waits for. What fails is tried again at the next repair.
func (m *Manager) applyOrLogLocked() {
	if err := m.applyLocked(); err != nil {
		m.config.Log.Warn("cannot update the private network", "error", err)
	}
}

// await returns once a test of the state, which is called under m.mu, holds. It also returns when ctx ends.
func (m *Manager) await(ctx context.Context, holds func() bool) {
	for ctx.Err() == nil {
		m.mu.Lock()
		done, changed := holds(), m.changed
		m.mu.Unlock()
		if done {
			return
		}
		select {
		case <-changed:
		case <-ctx.Done():
		}
	}
}
