package httpapi

import (
	"fmt"
	"net/http"

	"github.com/prometheus/client_golang/prometheus/promhttp"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	healthpb "google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/status"

	"muster/pb"
)

// metricsHandler serves the metrics to a token that may see the whole cluster.
func metricsHandler(config Config, control pb.ControlClient) handler {
	prometheusHandler := promhttp.HandlerFor(config.Metrics, promhttp.HandlerOpts{ErrorHandling: promhttp.ContinueOnError})
	return func(w http.ResponseWriter, r *http.Request) error {
		// The node's own knowledge comes first, so that it can be scraped while there
		// is no leader. Listing the nodes needs the same rights as the metrics do.
		if !config.KnownViewer(tokenFromContext(r.Context())) {
			if _, err := control.ListNodes(r.Context(), &pb.ListNodesRequest{PageSize: 1}); err != nil {
				return err
			}
		}
		prometheusHandler.ServeHTTP(w, r)
		return nil
	}
}

// readinessHandler succeeds while the node sees a leader.
func readinessHandler(conn grpc.ClientConnInterface) handler {
	client := healthpb.NewHealthClient(conn)
	return func(w http.ResponseWriter, r *http.Request) error {
		health, err := client.Check(r.Context(), &healthpb.HealthCheckRequest{})
		if err != nil {
			return err
		}
		if health.Status != healthpb.HealthCheckResponse_SERVING {
			return status.Error(codes.Unavailable, "this node sees no leader")
		}
		return serveOK(w, r)
	}
}

func serveOK(w http.ResponseWriter, _ *http.Request) error {
	fmt.Fprintln(w, "ok")
	return nil
}
