package metrics

import (
	"slices"
	"strings"
	"sync"

	"github.com/prometheus/client_golang/prometheus"
	dto "github.com/prometheus/client_model/go"
)

// processPrefixes selects what is passed on from the default registry, which
// etcd and Go fill for the whole process.
var processPrefixes = []string{
	"go_",
	"process_",
	"etcd_disk_wal_fsync_duration_seconds",
	"etcd_disk_backend_commit_duration_seconds",
	"etcd_server_leader_changes_seen_total",
	"etcd_server_proposals_failed_total",
	"etcd_server_proposals_pending",
}

// Gatherer returns all of a node's metrics. It calls read at each scrape.
func Gatherer(l *Leader, read func() NodeStats) prometheus.Gatherer {
	// The registry is built at the first scrape, which many nodes never have.
	registry := sync.OnceValue(func() *prometheus.Registry {
		r := prometheus.NewRegistry()
		r.MustRegister(l.collectors()...)
		r.MustRegister(gaugeCollector(read))
		return r
	})
	gatherOwn := func() ([]*dto.MetricFamily, error) { return registry().Gather() }
	return prometheus.Gatherers{prometheus.GathererFunc(gatherOwn), prometheus.GathererFunc(gatherProcess)}
}

func gatherProcess() ([]*dto.MetricFamily, error) {
	families, err := prometheus.DefaultGatherer.Gather()
	families = slices.DeleteFunc(families, func(family *dto.MetricFamily) bool {
		matches := func(prefix string) bool { return strings.HasPrefix(family.GetName(), prefix) }
		return !slices.ContainsFunc(processPrefixes, matches)
	})
	return families, err
}
