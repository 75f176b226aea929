package rpcserver

import (
	"context"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	healthpb "google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/reflection"
	"google.golang.org/grpc/status"

	"muster/cluster/internal/leaderconn"
	"muster/pb"
)

// controlService is the name of the service that users call.
var controlService = pb.Control_ServiceDesc.ServiceName

// registerProbes adds what standard gRPC tools may ask of a node, which is its health and its schema.
func registerProbes(services Services, tracker *leaderconn.Tracker) {
	healthpb.RegisterHealthServer(services, healthServer{tracker: tracker})
	reflection.Register(reflectedServices{Services: services})
}

// reflectedServices has reflection list the services that users call, wherever those are served.
type reflectedServices struct{ Services }

func (reflectedServices) GetServiceInfo() map[string]grpc.ServiceInfo {
	return map[string]grpc.ServiceInfo{
		controlService:                          {},
		healthpb.Health_ServiceDesc.ServiceName: {},
	}
}

// healthServer reports a node as serving while it knows a leader to pass calls to.
type healthServer struct {
	healthpb.UnimplementedHealthServer
	tracker *leaderconn.Tracker
}

// current returns a service's status, and a channel that is closed when that may have changed.
func (h healthServer) current(service string) (healthpb.HealthCheckResponse_ServingStatus, <-chan struct{}) {
	if service != "" && service != controlService {
		return healthpb.HealthCheckResponse_SERVICE_UNKNOWN, nil
	}
	leader, changed := h.tracker.Get()
	if leader.Conn == nil {
		return healthpb.HealthCheckResponse_NOT_SERVING, changed
	}
	return healthpb.HealthCheckResponse_SERVING, changed
}

func (h healthServer) Check(_ context.Context, req *healthpb.HealthCheckRequest) (*healthpb.HealthCheckResponse, error) {
	state, _ := h.current(req.Service)
	if state == healthpb.HealthCheckResponse_SERVICE_UNKNOWN {
		return nil, status.Errorf(codes.NotFound,
			"there is no service %.80q; ask about %s, or about none", req.Service, controlService)
	}
	return &healthpb.HealthCheckResponse{Status: state}, nil
}

func (h healthServer) List(context.Context, *healthpb.HealthListRequest) (*healthpb.HealthListResponse, error) {
	state, _ := h.current("")
	statuses := map[string]*healthpb.HealthCheckResponse{
		"":             {Status: state},
		controlService: {Status: state},
	}
	return &healthpb.HealthListResponse{Statuses: statuses}, nil
}

func (h healthServer) Watch(req *healthpb.HealthCheckRequest, stream healthpb.Health_WatchServer) error {
	sent := healthpb.HealthCheckResponse_UNKNOWN
	for {
		state, changed := h.current(req.Service)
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
