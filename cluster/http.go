package cluster

import (
	"context"
	"path/filepath"

	"muster/internal/auth/pki"
	"muster/internal/metrics"
	"muster/internal/server/httpapi"
	"muster/internal/server/web"
)

// serveHTTP serves the JSON API, the console and the metrics until ctx ends. The
// first two are clients of the node's gRPC server, with only their callers' rights.
func (n *node) serveHTTP(ctx context.Context) error {
	conn, closeConn, err := n.rpc.DialInProcess()
	if err != nil {
		return err
	}
	defer closeConn()

	port := n.ports.http
	n.config.Log.Info("serving HTTP", "url", port.URL())
	return httpapi.Serve(ctx, port, httpapi.Config{
		Conn:        conn,
		TLS:         port.TLS(n.identity, n.config.CertLifetime),
		Log:         n.config.Log,
		Metrics:     metrics.Gatherer(n.meter, n.readMetrics),
		KnownViewer: n.localState.IsViewer,
		Console: web.New(web.Config{
			Conn:        conn,
			Secret:      n.identity.Key(),
			SessionFile: filepath.Join(n.config.DataDir, "console-sessions.json"),
			Log:         n.config.Log,
		}),
	})
}

// readMetrics is called at each scrape.
func (n *node) readMetrics() metrics.NodeStats {
	leader, _ := n.tracker.Get()
	_, expires := pki.Validity(n.identity.Credentials().Certificate)
	stats := metrics.NodeStats{SeesLeader: leader.Conn != nil, CertificateExpires: expires}

	if replica := n.member.Replica(); replica != nil {
		stats.Etcd = n.member.Report(replica)
	}
	if own, leading := leader.Local.(*leadership); leading {
		stats.Cluster = own.clusterStats()
	}
	return stats
}
