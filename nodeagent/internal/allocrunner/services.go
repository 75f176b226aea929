package allocrunner

import (
	"cmp"
	"slices"
	"strconv"

	"google.golang.org/protobuf/proto"

	"muster/nodeagent/internal/taskenv"
	"muster/pb"
)

// serviceSet works out which of its services an alloc offers, and where.
type serviceSet struct {
	group    *taskGroup
	reported []*pb.Offer                 // those that the leader has been told of
	resolved map[*pb.Service]*pb.Service // caches the results of resolve
}

// offers returns the services whose tasks are serving.
func (s *serviceSet) offers() []*pb.Offer {
	var offers []*pb.Offer
	for i, service := range s.group.alloc.Group.Services {
		if !s.isServed(service) {
			continue
		}
		resolved := s.resolve(service)
		host, port := s.group.endpoint(service.Port, service.AddressMode, s.group.taskOrMain(service.Task))
		offers = append(offers, &pb.Offer{
			Index:    uint32(i),
			Resolved: resolved,
			Address:  cmp.Or(cmp.Or(resolved, service).Address, host),
			Port:     port,
		})
	}
	return offers
}

// isServed reports whether a service's task is serving. A service of the group needs every main task that has not completed.
func (s *serviceSet) isServed(service *pb.Service) bool {
	served := false
	for _, t := range s.group.tasks {
		servesGroup := service.Task == "" && t.isMain() && !t.complete()
		if !servesGroup && service.Task != t.name {
			continue
		}
		if !t.serving() {
			return false
		}
		served = true
	}
	return served
}

// serving reports whether the task runs, and is not about to be stopped.
func (t *taskRunner) serving() bool {
	return t.status.State == pb.TaskStatus_running && t.phase != phaseStopping && t.restart == nil && t.group.wants(t)
}

// resolve returns a service with its ${name}s expanded, or nil if it has none. The
// variables that templates set are left out, because a service is there for all to see.
func (s *serviceSet) resolve(service *pb.Service) *pb.Service {
	if cached, ok := s.resolved[service]; ok {
		return cached
	}

	resolved := taskenv.Resolve(s.group.taskOrMain(service.Task).snapshot().env, service)
	if proto.Equal(resolved, service) {
		resolved = nil
	} else {
		resolved.Checks = nil
	}

	// A cache that is full and lacks this service holds those of another version.
	if s.resolved == nil || len(s.resolved) >= len(s.group.alloc.Group.Services) {
		s.resolved = map[*pb.Service]*pb.Service{}
	}
	s.resolved[service] = resolved
	return resolved
}

// withdrawal returns the services that the leader has been told of and that are no longer
// offered. It returns nil if there are none, or if the lease has expired and nothing may wait.
func (s *serviceSet) withdrawal() *pb.Withdrawal {
	if len(s.reported) == 0 || s.group.leaseExpired.Load() {
		return nil
	}

	services, current := s.group.alloc.Group.Services, s.offers()
	gone := map[uint32]string{}
	for _, old := range s.reported {
		offered := slices.ContainsFunc(current, func(o *pb.Offer) bool { return o.Index == old.Index })
		if !offered && int(old.Index) < len(services) {
			gone[old.Index] = cmp.Or(old.Resolved, services[old.Index]).Name
		}
	}
	if len(gone) == 0 {
		return nil
	}
	return &pb.Withdrawal{Alloc: s.group.alloc.ID(), Services: gone}
}

// taskOrMain returns the task of that name, or with no name the first main task.
func (g *taskGroup) taskOrMain(name string) *taskRunner {
	if name != "" {
		return g.task(name)
	}
	return g.tasks[slices.IndexFunc(g.tasks, (*taskRunner).isMain)]
}

// endpoint returns where a port, given by its name or number, is reached. The number is zero if there is no port.
func (g *taskGroup) endpoint(port string, mode pb.AddressMode, owner *taskRunner) (host string, number uint32) {
	literal, _ := strconv.ParseUint(port, 10, 16) // zero for a name
	number = uint32(literal)
	var mappedTo uint32
	for _, p := range g.alloc.Group.Ports {
		if p.Name == port {
			number = g.alloc.Placed.Ports[p.Name]
			mappedTo = p.To
		}
	}

	// The owner's own address comes first, and then that of any task that has one.
	address := owner.status.Address
	for _, t := range g.tasks {
		address = cmp.Or(address, t.status.Address)
	}
	if mode == pb.AddressMode_container && address != "" {
		return address, cmp.Or(mappedTo, number)
	}
	return g.alloc.Placed.Host(port, g.config.Node.Info), number
}
