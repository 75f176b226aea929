package allocrunner

import (
	"cmp"
	"slices"
	"strconv"
	"time"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/durationpb"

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
		host, port := s.group.endpoint(service.Port, service.AddressMode, service.Task)
		offers = append(offers, &pb.Offer{
			Index:    uint32(i),
			Resolved: resolved,
			Address:  cmp.Or(cmp.Or(resolved, service).Address, host),
			Port:     port,
		})
	}
	return offers
}

// isServed reports whether a task behind the service is serving.
func (s *serviceSet) isServed(service *pb.Service) bool {
	return slices.ContainsFunc(s.group.tasksBehind(service.Task, service.Port), (*taskRunner).serving)
}

// tasksBehind returns the tasks that a service or a check follows: the one that it names, or else the one
// that is known to answer on its port. Failing that it may be any main task that has not completed.
func (g *taskGroup) tasksBehind(name, port string) []*taskRunner {
	if name != "" {
		return []*taskRunner{g.task(name)}
	}
	if len(g.tasks) == 1 {
		return g.tasks
	}
	if server := g.ports.server(port); server != nil && !server.complete() {
		return []*taskRunner{server}
	}
	return slices.DeleteFunc(slices.Clone(g.tasks), func(t *taskRunner) bool { return !t.isMain() || t.complete() })
}

// serving reports whether the task runs, and is not about to be stopped.
func (t *taskRunner) serving() bool {
	leaving := t.phase == phaseStopping || t.restart != nil || t.group.shuttingDown()
	return t.status.State == pb.TaskStatus_running && !leaving && t.group.wants(t)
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

// withdraws reports whether the offers lack one that the leader has been told of.
func (s *serviceSet) withdraws(offers []*pb.Offer) bool {
	return slices.ContainsFunc(s.reported, func(old *pb.Offer) bool { return !hasOffer(offers, old.Index) })
}

func hasOffer(offers []*pb.Offer, index uint32) bool {
	return slices.ContainsFunc(offers, func(o *pb.Offer) bool { return o.Index == index })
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
		if !hasOffer(current, old.Index) && int(old.Index) < len(services) {
			gone[old.Index] = cmp.Or(old.Resolved, services[old.Index]).Name
		}
	}
	if len(gone) == 0 {
		return nil
	}
	return &pb.Withdrawal{Alloc: s.group.alloc.ID(), Services: gone}
}

// ingressBarrier names the instances behind the ingress that are no longer offered. It returns nil as withdrawal does.
func (s *serviceSet) ingressBarrier() *pb.Barrier {
	var ids []string
	var timeout time.Duration
	for i, service := range s.group.alloc.Group.Services {
		if service.DrainTimeout() > 0 && !s.isServed(service) {
			ids = append(ids, pb.InstanceID(s.group.alloc.ID(), uint32(i)))
			timeout = max(timeout, service.DrainTimeout())
		}
	}
	if len(ids) == 0 || s.group.leaseExpired.Load() {
		return nil
	}
	return &pb.Barrier{Backends: ids, Timeout: durationpb.New(timeout)}
}

// taskOrMain returns the task of that name, or with no name the first main task.
func (g *taskGroup) taskOrMain(name string) *taskRunner {
	if name != "" {
		return g.task(name)
	}
	return g.tasks[slices.IndexFunc(g.tasks, (*taskRunner).isMain)]
}

// port returns the group's port of that name, or nil.
func (g *taskGroup) port(name string) *pb.Port { return g.alloc.Group.Port(name) }

// endpoint returns where a port, given by its name or number, is reached. The number is zero
// if there is no port. task is that of the service or the check, or empty for the group's.
func (g *taskGroup) endpoint(port string, mode pb.AddressMode, task string) (host string, number uint32) {
	literal, _ := strconv.ParseUint(port, 10, 16) // zero for a name
	number = cmp.Or(g.port(port).HostNumber(g.alloc.Placed), uint32(literal))

	if mode == pb.AddressMode_container {
		if address := g.config.privateAddress(g.alloc); address.IsValid() && g.alloc.Group.Task(task).JoinsGroupNetwork() {
			return address.String(), g.alloc.Group.InnerPort(port, g.alloc.Placed)
		}
		// A task with no address of its own may have joined the network of another.
		for _, t := range slices.Concat(g.tasksBehind(task, port), g.tasks) {
			if t.status.Address != "" {
				return t.status.Address, cmp.Or(g.port(port).GetTo(), number)
			}
		}
	}
	return g.alloc.Placed.Host(port, g.config.Node.Info), number
}
