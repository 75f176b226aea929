package cluster

import (
	"log/slog"
	"time"

	"muster/nodeagent"
	"muster/pb"
	"muster/store"
)

// DefaultQuota is the size, in bytes, past which the database refuses to grow.
const DefaultQuota = 8 << 30

// These bound the lifetime of a node's certificate, which is renewed half way.
const (
	DefaultCertLifetime = 90 * 24 * time.Hour
	MaxCertLifetime     = store.MaxCertificateTTL
)

// Config says how a node is to run.
type Config struct {
	DataDir string
	// Name defaults to the one that the node had before, or else the host's.
	Name string
	// Listen is HOST:PORT. The node uses that port and the next.
	Listen string
	// Advertise is the host at which others reach this node, if that is not the one in Listen.
	Advertise string
	// Join is a token. Once the node belongs to a cluster, it only tells the node where the members are.
	Join string
	// MustJoin keeps a node that has no cluster and no token from founding one.
	MustJoin bool
	// DNS is the HOST:PORT at which the node answers for services, or empty.
	DNS     string
	HTTP    HTTPConfig
	Ingress nodeagent.IngressSettings
	// Quota is the size, in bytes, past which the database refuses to grow.
	Quota int64
	// CertLifetime is that of the certificates that this node issues.
	CertLifetime time.Duration
	// Info is what the node offers to tasks. It is completed from the host where it is unset.
	Info *pb.NodeInfo
	// Shutdown is closed when the host is going down. The node then stops its tasks, and ends. It may be nil.
	Shutdown <-chan struct{}
	// Ephemeral ends the node's tasks with it.
	Ephemeral bool
	Log       *slog.Logger
}

// HTTPConfig says how a node is to serve HTTP.
type HTTPConfig struct {
	// Listen is HOST:PORT, or empty for no HTTP at all.
	Listen string
	// CertFile and KeyFile, if set, are served in place of a certificate from the cluster's CA.
	CertFile, KeyFile string
}
