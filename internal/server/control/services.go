package control

import (
	"context"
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

func (s *Server) readCatalog(ctx context.Context, read func(*discovery.Catalog)) error {
	if err := s.Store.Confirm(ctx); err != nil {
		return Status(err)
	}
	return Status(s.Dispatcher.ReadCatalog(read))
}

func (s *Server) ListServices(ctx context.Context, req *pb.ListServicesRequest) (*pb.ListServicesResponse, error) {
	namespace, err := namespaceFor(ctx, req.Namespace)
	if err != nil {
		return nil, err
	}
	var all []*pb.ServiceSummary
	if err := s.readCatalog(ctx, func(c *discovery.Catalog) { all = c.Services() }); err != nil {
		return nil, err
	}
	all = slices.DeleteFunc(all, func(s *pb.ServiceSummary) bool { return namespace != "" && s.Namespace != namespace })
	all, next, err := page(req, all, func(s *pb.ServiceSummary) string { return sortKey(s.Name, s.Namespace) })
	return &pb.ListServicesResponse{Services: all, NextPageToken: next}, err
}

func (s *Server) GetService(ctx context.Context, req *pb.GetServiceRequest) (*pb.GetServiceResponse, error) {
	namespace, err := namespaceFor(ctx, req.Namespace)
	if err != nil {
		return nil, err
	}
	var all []*pb.Instance
	if err := s.readCatalog(ctx, func(c *discovery.Catalog) { all = c.Instances(strings.ToLower(req.Name)) }); err != nil {
		return nil, err
	}
	all = slices.DeleteFunc(all, func(i *pb.Instance) bool { return namespace != "" && i.Namespace != namespace })
	if len(all) > 0 {
		all, next, err := page(req, all, func(i *pb.Instance) string { return i.Id })
		return &pb.GetServiceResponse{Instances: all, NextPageToken: next}, err
	}
	list, err := s.ListServices(ctx, &pb.ListServicesRequest{Namespace: req.Namespace})
	if err != nil {
		return nil, err
	}
	var names []string
	for _, service := range list.Services {
		names = append(names, service.Name)
	}
	return nil, status.Errorf(codes.NotFound, "no running alloc offers a service %q%s", req.Name, textfmt.Suggest(req.Name, names, "; `muster service list` lists the services"))
}

// servicesPause spaces the news of a rollout, as a watcher reads every service again at each.
const servicesPause = 100 * time.Millisecond

func (s *Server) WatchServices(req *pb.WatchServicesRequest, stream pb.Control_WatchServicesServer) error {
	ctx := stream.Context()
	namespace, err := namespaceFor(ctx, req.Namespace)
	if err == nil {
		err = Status(s.Store.Confirm(ctx))
	}
	for sent := int64(0); err == nil; {
		var revision int64
		changed := s.Store.View(func(*store.State) {})
		if err = Status(s.Dispatcher.ReadCatalog(func(c *discovery.Catalog) { revision = c.Revision(namespace) })); err == nil && revision != sent {
			sent, err = revision, stream.Send(&pb.ServicesChanged{Revision: revision})
		}
		if err == nil {
			time.Sleep(servicesPause)
			err = s.awaitChange(ctx, changed)
		}
	}
	return err
}
