package metrics

import (
	"runtime"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"google.golang.org/protobuf/reflect/protoreflect"

	"muster/internal/release"
	"muster/pb"
)

// NodeStats describes a node as it is at a scrape.
type NodeStats struct {
	SeesLeader         bool
	CertificateExpires time.Time
	// Etcd is nil unless the node is a member of etcd.
	Etcd *pb.MemberReport
	// Cluster is nil unless the node leads, so that a sum over all nodes counts nothing twice.
	Cluster *ClusterStats
}

// ClusterStats describes the whole cluster.
type ClusterStats struct {
	Jobs     map[pb.Job_State]int
	Allocs   map[pb.Alloc_State]int
	Nodes    map[pb.NodeRecord_State]int
	Waiting  map[pb.Waiting_Kind]int // slots that want an alloc and have none
	LiveRuns int
	Capacity Resources // what the ready nodes offer
	Reserved Resources // what allocs hold on the ready nodes
	Status   *pb.ClusterStatus

	EachJob  []JobStats
	EachNode []EachNodeStats
	Routes   []RouteStats
	// Problems are those that need attention.
	Problems []*pb.Problem
}

// Resources is a total of CPU, memory and disk.
type Resources struct {
	CPU    int64 // MHz
	Memory int64 // MiB
	Disk   int64 // MiB
}

// gaugeCollector is a prometheus.Collector that reads the node at each scrape.
type gaugeCollector func() NodeStats

// Describe declares nothing, because the series come and go with the node's role.
func (gaugeCollector) Describe(chan<- *prometheus.Desc) {}

func (read gaugeCollector) Collect(out chan<- prometheus.Metric) {
	node := read()
	w := gaugeWriter(out)

	commit, _ := release.Commit()
	build := prometheus.Labels{"version": release.Version, "commit": commit, "go": runtime.Version()}
	w.labeled("muster_build_info", "Always 1, with the build in its labels.", 1, build)
	w.boolean("muster_is_leader", "Whether this node leads.", node.Cluster != nil)
	w.boolean("muster_sees_leader", "Whether this node knows of a leader.", node.SeesLeader)
	w.number("muster_certificate_expiry_timestamp_seconds", "When this node's certificate expires.", node.CertificateExpires.Unix())

	if etcd := node.Etcd; etcd != nil {
		w.boolean("muster_etcd_has_leader", "Whether this member's etcd follows a leader, or is one.", etcd.LeaderId != 0)
		w.number("muster_etcd_size_bytes", "Size of this member's database file.", etcd.Size)
		w.number("muster_etcd_in_use_bytes", "The part of the database file that is in use.", etcd.InUse)
		w.number("muster_etcd_quota_bytes", "The use past which the database takes no new work.", etcd.Quota)
	}
	if node.Cluster != nil {
		w.cluster(node.Cluster)
		w.problems(node.Cluster.Problems)
		for _, job := range node.Cluster.EachJob {
			w.job(job)
		}
		for _, route := range node.Cluster.Routes {
			w.route(route)
		}
		for _, n := range node.Cluster.EachNode {
			w.node(n)
		}
	}
}

// gaugeWriter sends gauges to a scrape.
type gaugeWriter chan<- prometheus.Metric

func (w gaugeWriter) cluster(c *ClusterStats) {
	writeByEnum(w, "muster_jobs", "Jobs, by state.", "state", c.Jobs)
	writeByEnum(w, "muster_allocs", "Allocs on record, by state.", "state", c.Allocs)
	writeByEnum(w, "muster_nodes", "Nodes, by state.", "state", c.Nodes)
	writeByEnum(w, "muster_waiting_slots", "Slots that want an alloc and have none, by why.", "reason", c.Waiting)
	w.number("muster_live_runs", "Runs that wait or run.", int64(c.LiveRuns))
	w.resources("capacity", "that ready nodes offer", c.Capacity)
	w.resources("reserved", "that allocs hold on ready nodes", c.Reserved)

	var dead, lag int64
	for _, member := range c.Status.Members {
		if member.Alive {
			lag = max(lag, int64(member.Lag))
		} else {
			dead++
		}
	}
	w.number("muster_etcd_members", "Nodes that have a seat in etcd.", int64(len(c.Status.Members)))
	w.number("muster_etcd_dead_members", "Members whose etcd does not answer.", dead)
	w.number("muster_etcd_lag_entries", "Raft entries that the slowest live member has yet to apply.", lag)
	w.number("muster_etcd_failure_tolerance", "How many more voters can fail before there is no quorum.",
		int64(c.Status.FailureTolerance))
}

// resources writes three gauges in base units. kind is part of their names, and description of their help.
func (w gaugeWriter) resources(kind, description string, total Resources) {
	w.number("muster_cpu_"+kind+"_hertz", "CPU "+description+".", total.CPU*1e6)
	w.number("muster_memory_"+kind+"_bytes", "Memory "+description+".", total.Memory<<20)
	w.number("muster_disk_"+kind+"_bytes", "Disk "+description+".", total.Disk<<20)
}

type protoEnum interface {
	~int32
	protoreflect.Enum
}

// writeByEnum writes a series for each value of an enum but the unset one, so that none is ever absent.
func writeByEnum[E protoEnum](w gaugeWriter, name, help, label string, counts map[E]int) {
	values := E(0).Descriptor().Values()
	for i := 1; i < values.Len(); i++ {
		value := values.Get(i)
		w.labeled(name, help, int64(counts[E(value.Number())]), prometheus.Labels{label: string(value.Name())})
	}
}

func (w gaugeWriter) boolean(name, help string, value bool) {
	var number int64
	if value {
		number = 1
	}
	w.number(name, help, number)
}

func (w gaugeWriter) number(name, help string, value int64) { w.labeled(name, help, value, nil) }

func (w gaugeWriter) labeled(name, help string, value int64, labels prometheus.Labels) {
	desc := prometheus.NewDesc(name, help, nil, labels)
	w <- prometheus.MustNewConstMetric(desc, prometheus.GaugeValue, float64(value))
}
