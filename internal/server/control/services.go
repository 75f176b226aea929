package control

import (
	"cmp"
	"context"
	"iter"
	"slices"
	"strings"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"muster/internal/base/textfmt"
	"muster/internal/discovery"
	"muster/pb"
	"muster/store"
)

// readCatalog confirms the leadership, and then calls read with the catalog held still.
func (s *Server) readCatalog(ctx context.Context, read func(*discovery.Catalog)) error {
	if err := s.Store.ConfirmLeadership(ctx); err != nil {
		return Status(err)
	}
	return Status(s.Dispatcher.ReadCatalog(read))
}

func (s *Server) ListServices(ctx context.Context, req *pb.ListServicesRequest) (*pb.ListServicesResponse, error) {
	namespace, err := namespaceFor(ctx, req.Namespace)
	if err != nil {
		return nil, err
	}
	p, err := newPage(req)
	if err != nil {
		return nil, err
	}

	var offered []*pb.ServiceSummary
	err = s.readCatalog(ctx, func(c *discovery.Catalog) {
		offered = slices.Collect(keepNamespace(c.ServicesFrom(splitKey(p.after)), namespace))
	})
	if err != nil {
		return nil, err
	}
	if !req.OnlyOffered {
		offered = withWanted(offered, s.wantedInstances(namespace), p.after)
	}
	services := fillPage(p, slices.Values(offered), serviceKey)
	return &pb.ListServicesResponse{Services: services, NextPageToken: p.nextToken}, nil
}

func serviceKey(s *pb.ServiceSummary) string { return joinKey(s.Name, s.Namespace) }

// wantedInstances returns how many instances the jobs ask for, by serviceKey. It leaves out a name that only a node can work out.
func (s *Server) wantedInstances(namespace string) map[string]uint32 {
	var jobs iter.Seq[*store.Job]
	s.Store.View(func(state *store.State) { jobs = state.JobsFrom(namespace, store.JobKey{}) })

	wanted := map[string]uint32{}
	scanAll(s, jobs, func(_ *store.State, job *store.Job) {
		if job.Stopped() || job.Spec().Batch() {
			return
		}
		for _, group := range job.Spec().Groups {
			for _, service := range group.Services {
				if count := copiesWanted(job, group); count > 0 && !strings.Contains(service.Name, "${") {
					wanted[joinKey(service.Name, job.Key.Namespace)] += count
				}
			}
		}
	})
	return wanted
}

func copiesWanted(job *store.Job, group *pb.Group) uint32 {
	if !job.Spec().PerNode() {
		return group.Count
	}
	count := uint32(len(job.CopiesByNode(group.Name)))
	for _, w := range job.Waiting {
		if w.Group == group.Name && !w.HaveAllocs() {
			count += w.Count
		}
	}
	return count
}

// withWanted fills in what is wanted of the services, and adds those from the key first on that have no instance.
func withWanted(services []*pb.ServiceSummary, wanted map[string]uint32, first string) []*pb.ServiceSummary {
	for _, service := range services {
		service.Wanted = cmp.Or(wanted[serviceKey(service)], service.Instances)
		delete(wanted, serviceKey(service))
	}
	for key, count := range wanted {
		if key >= first {
			name, namespace := splitKey(key)
			services = append(services, &pb.ServiceSummary{Namespace: namespace, Name: name, Wanted: count})
		}
	}
	slices.SortFunc(services, func(a, b *pb.ServiceSummary) int { return strings.Compare(serviceKey(a), serviceKey(b)) })
	return services
}

// keepNamespace keeps the items of one namespace, or with "" all of them.
func keepNamespace[T interface{ GetNamespace() string }](items iter.Seq[T], namespace string) iter.Seq[T] {
	return filter(items, func(item T) bool { return namespace == "" || item.GetNamespace() == namespace })
}

func (s *Server) GetService(ctx context.Context, req *pb.GetServiceRequest) (*pb.GetServiceResponse, error) {
	namespace, err := namespaceFor(ctx, req.Namespace)
	if err != nil {
		return nil, err
	}
	p, err := newPage(req)
	if err != nil {
		return nil, err
	}

	topic := discovery.ServiceTopic(req.Name)
	var exists bool
	var instances []*pb.Instance
	err = s.readCatalog(ctx, func(c *discovery.Catalog) {
		for range keepNamespace(c.InstancesFrom(topic, ""), namespace) {
			exists = true
			break
		}
		instances = fillPage(p, keepNamespace(c.InstancesFrom(topic, p.after), namespace), (*pb.Instance).GetId)
	})
	if err != nil {
		return nil, err
	}
	if !exists {
		return nil, s.noSuchService(ctx, req)
	}
	return &pb.GetServiceResponse{Instances: instances, NextPageToken: p.nextToken}, nil
}

func (s *Server) noSuchService(ctx context.Context, req *pb.GetServiceRequest) error {
	list, err := s.ListServices(ctx, &pb.ListServicesRequest{Namespace: req.Namespace})
	if err != nil {
		return err
	}
	names := mapSlice(list.Services, (*pb.ServiceSummary).GetName)
	if slices.ContainsFunc(names, func(name string) bool { return strings.EqualFold(name, req.Name) }) {
		return status.Errorf(codes.NotFound, "no running alloc offers a service %q just now; `muster problems` says why", req.Name)
	}
	advice := textfmt.Suggest(req.Name, names, "; `muster service list` lists the services")
	return status.Errorf(codes.NotFound, "no running alloc offers a service %q%s", req.Name, advice)
}

// watchServicesInterval spaces out the messages during a rollout, as a watcher reads every service again at each.
const watchServicesInterval = 100 * time.Millisecond

func (s *Server) WatchServices(req *pb.WatchServicesRequest, stream pb.Control_WatchServicesServer) error {
	ctx := stream.Context()
	namespace, err := namespaceFor(ctx, req.Namespace)
	if err != nil {
		return err
	}
	if err := s.Store.ConfirmLeadership(ctx); err != nil {
		return Status(err)
	}

	var sent int64
	for {
		// The channel is taken before the catalog is read, so that no change falls between the two.
		changed := s.Store.View(func(*store.State) {})
		var revision int64
		if err := s.Dispatcher.ReadCatalog(func(c *discovery.Catalog) { revision = c.Revision(namespace) }); err != nil {
			return Status(err)
		}
		if revision != sent {
			if err := stream.Send(&pb.ServicesChanged{Revision: revision}); err != nil {
				return err
			}
			sent = revision
		}

		time.Sleep(watchServicesInterval)
		if err := s.awaitChange(ctx, changed); err != nil {
			return err
		}
	}
}
