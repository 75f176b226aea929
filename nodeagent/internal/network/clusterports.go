package network

import (
	"context"
	"slices"
	"strconv"
	"time"

	"muster/nodeagent/internal/hostport"
	"muster/nodeagent/internal/watch"
	"muster/pb"
)

// This file opens the ports that are to be open on every node.

const (
	nobody = 65534
	// heldPortInterval is how often a port is tried that a program has. That may be the alloc which a rollout is about to stop.
	heldPortInterval = 500 * time.Millisecond
)

// keepClusterPorts opens and closes them until ctx ends. Until the leader has listed them, they stay as an earlier agent has left them.
func (m *Manager) keepClusterPorts(ctx context.Context) {
	var lastFailure string
	for ctx.Err() == nil {
		var again <-chan time.Time
		if m.takeClusterPorts() {
			// Programs on the host come and go, and what has failed may work.
			again = time.After(repairInterval)
			if len(*m.heldPorts.Load()) > 0 {
				again = time.After(heldPortInterval)
			}
			if err := m.open(ctx); err != nil && ctx.Err() == nil && err.Error() != lastFailure {
				lastFailure = err.Error()
				m.config.Log.Error("cannot lead clients to the private network", "error", err)
			}
		}
		select {
		case <-m.clusterPortsChanged:
		case <-again:
		case <-ctx.Done():
		}
	}
}

// servesClientsLocked reports whether the node needs a router even with no alloc.
func (m *Manager) servesClientsLocked() bool {
	return len(m.state.ClusterPorts)+len(m.state.IngressSubnets) > 0
}

// takeClusterPorts puts the latest list, and the ingress's targets, into the state. It returns servesClientsLocked.
func (m *Manager) takeClusterPorts() bool {
	m.mu.Lock()
	defer m.mu.Unlock()
	if subnets := m.ingressSubnets.Load(); subnets != nil {
		m.state.IngressSubnets = *subnets
	}
	listed := m.settings.Load()
	if listed == nil {
		m.applyOrLogLocked()
		return m.servesClientsLocked()
	}

	old := map[uint32]*pb.FollowedPort{}
	for _, port := range m.state.ClusterPorts {
		old[port.Port.Number] = port
	}
	m.state.ClusterPorts = nil
	for _, port := range listed.ClusterPorts {
		if at, ok := m.config.PublishAddress(port.HostNetwork); ok && !at.Is6() {
			followed := &pb.FollowedPort{Port: port, HostAddress: textOf(at), Instances: old[port.Number].GetInstances()}
			followed.Held = old[port.Number] == nil || old[port.Number].Held
			m.state.ClusterPorts = append(m.state.ClusterPorts, followed)
		}
	}
	m.findHeldPortsLocked()
	m.refreshLocked()
	return m.servesClientsLocked()
}

// findHeldPortsLocked marks the ports that a program on the host serves. The rules would take its clients from it.
func (m *Manager) findHeldPortsLocked() {
	var held []uint32
	if len(m.state.ClusterPorts) > 0 {
		servers := hostport.Servers()
		// A confined task runs as nobody, and must not get the clients of a port that is open by binding it.
		privileged := slices.DeleteFunc(slices.Clone(servers), func(s hostport.Socket) bool { return s.UID == nobody })
		for _, port := range m.state.ClusterPorts {
			at := endpoint(port.HostAddress, port.Port.Number)
			port.Held = privileged.Has(at) || (port.Held && servers.Has(at))
			if port.Held {
				held = append(held, port.Port.Number)
			}
		}
	}
	m.heldPorts.Store(&held)
}

// refreshClusterPortsLocked takes the latest instances of each port.
func (m *Manager) refreshClusterPortsLocked() {
	for _, port := range m.state.ClusterPorts {
		answer := m.interest.Peek(watch.Query{Kind: pb.Query_cluster_port, Name: strconv.Itoa(int(port.Port.Number))})
		if answer != nil {
			isOthers := func(i *pb.Instance) bool { return i.Job != port.Port.Job }
			port.Instances = slices.DeleteFunc(instancesIn(answer, port.Port.Namespace), isOthers)
		}
	}
}
