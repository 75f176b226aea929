package network

import (
	"context"
	"net/netip"
	"slices"
	"strings"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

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
	// tunnelTimeout bounds how long a look-up waits for the tunnels to a service's instances.
	tunnelTimeout = time.Second
)

// asker is one of the node's allocs.
type asker struct{ id, namespace string }

func (m *Manager) askerAt(address netip.Addr) (asker, bool) {
	m.mu.Lock()
	defer m.mu.Unlock()
	for id, a := range m.state.Attachments {
		if addressOf(a.Resident.Address) == address {
			return asker{id: id, namespace: a.Resident.Namespace}, true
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
	m.awaitTunnels(ctx, service)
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
		service.Instances = privateInstances(answer, users[i])
	}
	if i < 0 || !admits(service, who.namespace) {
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

func privateInstances(answer *pb.Answer, namespace string) []*pb.Instance {
	return slices.DeleteFunc(answer.InstancesIn(namespace), func(i *pb.Instance) bool { return !addressOf(i.PrivateAddress).Is4() })
}

func admits(service *pb.FollowedService, namespace string) bool {
	isOpen := func(i *pb.Instance) bool { return i.Resident().Admits(namespace) }
	return service.Service.Namespace == namespace || slices.ContainsFunc(service.Instances, isOpen)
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
	case !admits(service, who.namespace):
		return false
	}

	a.Services = withNewest(a.Services, key)
	if m.state.Services[key] == nil {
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

// refreshLocked drops the services that no alloc uses, takes the latest instances of the rest, and applies the result.
func (m *Manager) refreshLocked() {
	used := map[string]bool{}
	for _, a := range m.state.Attachments {
		for _, key := range a.Services {
			used[key] = true
		}
	}

	noWaiting, cancel := context.WithCancel(context.Background())
	cancel()
	for key, service := range m.state.Services {
		answer, err := m.interest.Ask(noWaiting, queryFor(service.Service.Name))
		switch {
		case !used[key] || (err == nil && !slices.Contains(answer.Users(), service.Service.Namespace)):
			m.forgetLocked(key) // If the service comes back much later, it may have another address.
		case err == nil:
			m.state.Services[key] = &pb.FollowedService{Service: service.Service, Instances: privateInstances(answer, service.Service.Namespace)}
		}
	}
	for name := range m.asking {
		_, _ = m.interest.Ask(noWaiting, queryFor(name)) // This keeps the query from being swept before it is followed.
	}
	m.interest.Sweep()
	m.applyOrLogLocked()
}

func (m *Manager) forgetLocked(key string) {
	delete(m.state.Services, key)
	for _, a := range m.state.Attachments {
		a.Services = slices.DeleteFunc(a.Services, func(other string) bool { return other == key })
	}
}

// resumeFollowing asks again for a service that an earlier agent followed. Until there is an answer, the rules stay as they were.
func (m *Manager) resumeFollowing(ctx context.Context, name string) {
	if _, err := m.interest.Ask(ctx, queryFor(name)); err == nil {
		m.mu.Lock()
		defer m.mu.Unlock()
		m.refreshLocked()
	}
}

// awaitTunnels waits until the node has heard of the nodes of a service's instances, so that a first packet is not lost.
func (m *Manager) awaitTunnels(ctx context.Context, service *pb.FollowedService) {
	ctx, cancel := context.WithTimeout(ctx, tunnelTimeout)
	defer cancel()
	for {
		m.mu.Lock()
		lacksPeer := slices.ContainsFunc(service.Instances, func(i *pb.Instance) bool {
			subnet := pb.SubnetOf(addressOf(i.PrivateAddress)).String()
			return slices.Contains(m.applied.called, subnet) && m.state.Peers[subnet] == nil
		})
		changed := m.peersChanged
		m.mu.Unlock()
		if !lacksPeer {
			return
		}
		select {
		case <-changed:
		case <-ctx.Done():
			return
		}
	}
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
		if !isPassing || !loop.Sleep(ctx, redialPause) {
			return answer, err
		}
	}
}
