package cluster

import (
	"context"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	healthpb "google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/reflection"
	"google.golang.org/grpc/status"

	"muster/internal/auth/caller"
	"muster/internal/auth/pki"
	"muster/internal/metrics"
	"muster/pb"
	"muster/store"
)

// This file is what standard tools may ask of a node: its health, its schema and its metrics.

func (n *node) registerProbes(own services) {
	healthpb.RegisterHealthServer(own, readiness{route: n.route})
	reflection.Register(advertised{own})
}

// advertised lists for reflection the services that people call.
type advertised struct{ services }

func (advertised) GetServiceInfo() map[string]grpc.ServiceInfo {
	return map[string]grpc.ServiceInfo{pb.Control_ServiceDesc.ServiceName: {}, healthpb.Health_ServiceDesc.ServiceName: {}}
}

// readiness has a node serving while it knows a leader to pass calls to.
type readiness struct {
	healthpb.UnimplementedHealthServer
	route *route
}

func (r readiness) now(service string) (healthpb.HealthCheckResponse_ServingStatus, <-chan struct{}) {
	switch h, changed := r.route.get(); {
	case service != "" && service != pb.Control_ServiceDesc.ServiceName:
		return healthpb.HealthCheckResponse_SERVICE_UNKNOWN, nil
	case h.conn == nil:
		return healthpb.HealthCheckResponse_NOT_SERVING, changed
	default:
		return healthpb.HealthCheckResponse_SERVING, changed
	}
}

func (r readiness) Check(_ context.Context, req *healthpb.HealthCheckRequest) (*healthpb.HealthCheckResponse, error) {
	state, _ := r.now(req.Service)
	if state == healthpb.HealthCheckResponse_SERVICE_UNKNOWN {
		return nil, status.Errorf(codes.NotFound, "there is no service %.80q; ask about %s, or about none", req.Service, pb.Control_ServiceDesc.ServiceName)
	}
	return &healthpb.HealthCheckResponse{Status: state}, nil
}

func (r readiness) List(context.Context, *healthpb.HealthListRequest) (*healthpb.HealthListResponse, error) {
	state, _ := r.now("")
	return &healthpb.HealthListResponse{Statuses: map[string]*healthpb.HealthCheckResponse{"": {Status: state}, pb.Control_ServiceDesc.ServiceName: {Status: state}}}, nil
}

func (r readiness) Watch(req *healthpb.HealthCheckRequest, stream healthpb.Health_WatchServer) error {
	for sent := healthpb.HealthCheckResponse_UNKNOWN; ; {
		state, changed := r.now(req.Service)
		if state != sent {
			if err := stream.Send(&healthpb.HealthCheckResponse{Status: state}); err != nil {
				return err
			}
			sent = state
		}
		select {
		case <-changed:
		case <-stream.Context().Done():
			return nil
		}
	}
}

func (n *node) reading() metrics.Reading {
	h, _ := n.route.get()
	r := metrics.Reading{SeesLeader: h.conn != nil}
	_, r.CertificateExpires = pki.Validity(n.identity.credentials().Certificate)
	if s := n.seated.Load(); s != nil {
		r.Etcd = s.condition()
	}
	if h.term != nil {
		r.Cluster = h.term.census()
	}
	return r
}

// knownViewer goes by this member's own mirror, so that its metrics can be read
// when they matter most: with no leader to ask.
func (n *node) knownViewer(token string) (known bool) {
	if s := n.seated.Load(); s != nil {
		s.mirror.View(func(state *store.State) {
			_, err := visitor{token: &token}.vet(state, viewCluster, caller.Caller{}, time.Now())
			known = err == nil
		})
	}
	return known
}
