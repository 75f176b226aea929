package network

import (
	"context"
	"maps"
	"net/netip"
	"slices"
	"strings"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"muster/internal/base/loop"
	"muster/nodeagent/internal/watch"
	"muster/pb"
)

// This file learns of the services that the node's tasks use, and keeps up with their instances.

const (
	// maxFollowedByAlloc bounds the services, and the subnets, that one alloc can have its node follow. The oldest gives way.
	maxFollowedByAlloc = 1000
	// maxUnswept is how many queries may be held beyond those that are followed, as for names that do not exist.
	maxUnswept = 1000
	// tunnelTimeout bounds how long a look-up or a start waits for the tunnels to a service's instances.
	tunnelTimeout = time.Second
	askAgainPause = 20 * time.Millisecond
)

// asker is one of the node's allocs.
type asker struct {
	id string
	*pb.Resident
}

func (m *Manager) askerAt(address netip.Addr) (asker, bool) {
	m.mu.Lock()
	defer m.mu.Unlock()
	for id, a := range m.state.Attachments {
		if addressOf(a.Resident.Address) == address {
			return asker{id: id, Resident: proto.CloneOf(a.Resident)}, true
		}
	}
	return asker{}, false
}

func serviceKey(s *pb.ServiceAddress) string { return strings.ToLower(s.Namespace) + "/" + s.Name }

func queryFor(name string) watch.Query { return watch.Query{Kind: pb.Query_service, Name: name} }

// follow has the rules lead to a service, and returns it. It returns nil if there is none that the alloc may use.
func (m *Manager) follow(ctx context.Context, who asker, namespace, name string) (*pb.FollowedService, error) {
	key := serviceKey(&pb.ServiceAddress{Namespace: namespace, Name: name})
	m.mu.Lock()
	service := m.state.Services[key]
	m.asking[name]++
	m.mu.Unlock()
	defer m.doneAsking(name)
	if service == nil {
		var err error
		if service, err = m.lookUp(ctx, who, namespace, name); service == nil {
			return nil, err
		}
	}

	if !m.addFollower(who, key, service) {
		return nil, nil
	}
	ctx, cancel := context.WithTimeout(ctx, tunnelTimeout)
	defer cancel()
	m.await(ctx, func() bool { return m.hasTunnelsLocked(service) })
	return service, nil
}

func (m *Manager) doneAsking(name string) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.asking[name]--
	if m.asking[name] == 0 {
		delete(m.asking, name)
	}
}

// lookUp asks the leader for a service that the node does not follow yet.
func (m *Manager) lookUp(ctx context.Context, who asker, namespace, name string) (*pb.FollowedService, error) {
	answer, err := m.interest.Ask(ctx, queryFor(name))
	if err != nil {
		return nil, err
	}
	users := answer.Users()
	i := slices.IndexFunc(users, func(user string) bool { return strings.EqualFold(user, namespace) })
	service := &pb.FollowedService{Service: &pb.ServiceAddress{Name: name}}
	if i >= 0 {
		service.Service.Namespace = users[i]
		service.Instances = instancesIn(answer, users[i])
	}
	if i < 0 || !admits(service, who.Resident) {
		m.sweepIfMany()
		return nil, nil
	}

	service.Service, err = m.serviceAddress(ctx, service.Service)
	if service.Service == nil {
		return nil, err
	}
	return service, nil
}

// serviceAddress completes a request, and tries again while leaders change. It returns nil if there is no such service.
func (m *Manager) serviceAddress(ctx context.Context, req *pb.ServiceAddress) (*pb.ServiceAddress, error) {
	found, err := askLeader(ctx, m.config.Leader, func(leader pb.DispatcherClient) (*pb.ServiceAddress, error) {
		return leader.GetServiceAddress(ctx, req)
	})
	if status.Code(err) == codes.NotFound {
		return nil, nil
	}
	return found, err
}

// confirmAddresses is confirmSubnet. After a restore it also asks for the services' addresses
// again, since the cluster may have forgotten one, and would give it to another service.
func (m *Manager) confirmAddresses(ctx context.Context) error {
	if err := m.confirmSubnet(ctx); err != nil {
		return err
	}
	m.mu.Lock()
	epoch, services := m.state.Subnet.Epoch, maps.Clone(m.state.Services)
	isCurrent := epoch == m.state.ServicesEpoch
	m.mu.Unlock()
	if isCurrent {
		return nil
	}

	confirmed := map[string]*pb.ServiceAddress{}
	for key, service := range services {
		var err error
		if confirmed[key], err = m.serviceAddress(ctx, service.Service); err != nil {
			return err
		}
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	for key, address := range confirmed {
		if service := m.state.Services[key]; service != nil && address != nil {
			m.state.Services[key] = &pb.FollowedService{Service: address, Instances: service.Instances}
		} else {
			m.forgetLocked(key)
		}
	}
	m.state.ServicesEpoch = epoch
	m.refreshLocked()
	return nil
}

// instancesIn returns an answer's instances in a namespace, without what the rules do not depend on.
func instancesIn(answer *pb.Answer, namespace string) []*pb.Instance {
	instances := answer.InstancesIn(namespace)
	for i, whole := range instances {
		instances[i] = proto.CloneOf(whole)
		instances[i].Tags = nil
		instances[i].Meta = nil
	}
	return instances
}

// admits reports whether an alloc may know of a service. One with no instance is known in its own namespace.
func admits(service *pb.FollowedService, from *pb.Resident) bool {
	if len(service.Instances) == 0 {
		return service.Service.Namespace == from.Namespace
	}
	return slices.ContainsFunc(service.Instances, func(i *pb.Instance) bool { return i.Resident().Admits(from) })
}

// addFollower reports whether the alloc may use the service.
func (m *Manager) addFollower(who asker, key string, service *pb.FollowedService) bool {
	m.mu.Lock()
	defer m.mu.Unlock()
	a := m.state.Attachments[who.id]
	switch {
	case a == nil:
		return false
	case slices.Contains(a.Services, key):
		return true // It keeps the name while another namespace's service is down, and so says to whom it is open no more.
	case !admits(service, who.Resident):
		return false
	}

	a.Services = withNewest(a.Services, key)
	if m.state.Services[key] == nil {
		for other, old := range m.state.Services {
			if old.Service.Address == service.Service.Address {
				m.forgetLocked(other) // It had the address before a restore.
			}
		}
		m.state.Services[key] = service
	}
	m.refreshLocked() // It may have changed since it was looked up.
	return true
}

func withNewest(list []string, item string) []string {
	list = append(list, item)
	return list[max(0, len(list)-maxFollowedByAlloc):]
}

// Refresh brings the rules up to what the leader has said of the services. The watch calls it before it
// acknowledges an update, so an instance that is to stop gets no new connection from then on.
func (m *Manager) Refresh() {
	select {
	case <-m.interest.Changed():
		m.mu.Lock()
		defer m.mu.Unlock()
		m.refreshLocked()
	default:
	}
}

func (m *Manager) sweepIfMany() {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.interest.Len() > len(m.state.Services)+maxUnswept {
		m.refreshLocked()
	}
}

func (m *Manager) refreshLocked() {
	m.takeAnswersLocked()
	m.applyOrLogLocked()
}

// takeAnswersLocked asks about all that the node has use for, and nothing else. Where
// the leader has yet to answer, the state keeps the instances that an earlier agent knew.
func (m *Manager) takeAnswersLocked() {
	m.refreshServicesLocked()
	m.refreshUpstreamsLocked()
	m.refreshClusterPortsLocked()
	for name := range m.asking {
		m.interest.Peek(queryFor(name)) // This keeps the query from being swept before it is followed.
	}
	m.interest.Sweep()
}

func (m *Manager) refreshServicesLocked() {
	used := map[string]bool{}
	for _, a := range m.state.Attachments {
		for _, key := range a.Services {
			used[key] = true
		}
	}
	for key, service := range m.state.Services {
		if !used[key] {
			m.forgetLocked(key)
			continue
		}
		switch answer := m.interest.Peek(queryFor(service.Service.Name)); {
		case answer == nil:
		case slices.Contains(answer.Users(), service.Service.Namespace):
			m.state.Services[key] = &pb.FollowedService{Service: service.Service, Instances: instancesIn(answer, service.Service.Namespace)}
		default:
			m.forgetLocked(key) // If the service comes back much later, it may have another address.
		}
	}
}

func (m *Manager) refreshUpstreamsLocked() {
	old := m.state.Upstreams
	m.state.Upstreams = map[string]*pb.FollowedService{}
	for _, a := range m.state.Attachments {
		for _, u := range a.Upstreams {
			service := upstreamService(a.Resident, u)
			key := serviceKey(service)
			if m.state.Upstreams[key] != nil {
				continue
			}
			if answer := m.interest.Peek(queryFor(service.Name)); answer != nil {
				m.state.Upstreams[key] = &pb.FollowedService{Service: service, Instances: instancesIn(answer, service.Namespace)}
			} else if old[key] != nil {
				m.state.Upstreams[key] = old[key]
			}
		}
	}
}

func (m *Manager) forgetLocked(key string) {
	delete(m.state.Services, key)
	for _, a := range m.state.Attachments {
		a.Services = slices.DeleteFunc(a.Services, func(other string) bool { return other == key })
	}
}

// awaitUpstreams gives the leader a moment to say where an alloc's upstreams are, so that its tasks' first connections work.
func (m *Manager) awaitUpstreams(ctx context.Context, a *pb.Attachment) {
	ctx, cancel := context.WithTimeout(ctx, tunnelTimeout)
	defer cancel()
	for _, u := range a.GetUpstreams() {
		m.await(ctx, func() bool {
			service := m.state.Upstreams[upstreamKey(a.Resident, u)]
			return service != nil && m.hasTunnelsLocked(service)
		})
	}
}

// hasTunnelsLocked reports whether the node has heard of the nodes of a service's instances. Until then a packet for one is lost.
func (m *Manager) hasTunnelsLocked(service *pb.FollowedService) bool {
	return !slices.ContainsFunc(service.Instances, func(i *pb.Instance) bool {
		subnet := pb.SubnetOf(addressOf(i.PrivateAddress)).String()
		_, isCalled := slices.BinarySearch(m.applied.called, subnet)
		return isCalled && m.state.Peers[subnet] == nil
	})
}

// askLeader makes a call, and repeats it for as long as there is no leader to answer.
func askLeader[T any](
	ctx context.Context, leader func(context.Context) (*grpc.ClientConn, error), call func(pb.DispatcherClient) (*T, error),
) (*T, error) {
	for {
		conn, err := leader(ctx)
		if err != nil {
			return nil, err
		}
		answer, err := call(pb.NewDispatcherClient(conn))
		isPassing := status.Code(err) == codes.Unavailable || status.Code(err) == codes.Canceled
		if !isPassing || !loop.Sleep(ctx, askAgainPause) {
			return answer, err
		}
	}
}
