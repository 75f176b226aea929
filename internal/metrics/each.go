package metrics

import (
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"muster/pb"
)

// This file holds the series of each job, each node and each kind of problem.

const mebibyte = 1 << 20

// JobStats describes one job.
type JobStats struct {
	Namespace, Name string
	IsBatch         bool
	Wanted, Healthy int
	Restarts        int
	LastSuccess     time.Time // zero if it has had none
	Used            *pb.Use   // nil if no node reports on it
	CPUSeconds      float64
}

// EachNodeStats describes one node as the leader sees it.
type EachNodeStats struct {
	Name               string
	Ready              bool
	Allocs             int
	Capacity, Reserved Resources
	Used               *pb.Use // nil if it has not reported of late
}

// Prometheus keeps the label "job" for itself.
func jobDesc(name, help string) *prometheus.Desc {
	return prometheus.NewDesc("muster_job_"+name, help, []string{"namespace", "job_name"}, nil)
}

func nodeDesc(name, help string) *prometheus.Desc {
	return prometheus.NewDesc("muster_node_"+name, help, []string{"node"}, nil)
}

// resourceDescs describes three gauges of a node.
type resourceDescs struct{ cpu, memory, disk *prometheus.Desc }

func newResourceDescs(kind, description string) resourceDescs {
	return resourceDescs{
		cpu:    nodeDesc("cpu_"+kind+"_hertz", "CPU "+description+"."),
		memory: nodeDesc("memory_"+kind+"_bytes", "Memory "+description+"."),
		disk:   nodeDesc("disk_"+kind+"_bytes", "Disk "+description+"."),
	}
}

var (
	jobWanted      = jobDesc("allocs_wanted", "Allocs that the job asks for.")
	jobHealthy     = jobDesc("allocs_healthy", "Allocs of a service or a system job that are healthy now.")
	jobRestarts    = jobDesc("restarts_total", "Restarts of the job's tasks, and allocs of a service that have failed.")
	jobLastSuccess = jobDesc("last_success_timestamp_seconds", "When a batch job's last successful run ended, or 0.")
	jobCPU         = jobDesc("cpu_seconds_total", "CPU time of the job's tasks.")
	jobMemory      = jobDesc("memory_bytes", "Memory that the job's tasks use.")
	jobDisk        = jobDesc("disk_bytes", "Disk that the job's running allocs use.")

	nodeReady    = nodeDesc("ready", "Whether the leader hears from the node.")
	nodeAllocs   = nodeDesc("allocs", "Allocs that the node has been given, and has not ended.")
	nodeCapacity = newResourceDescs("capacity", "that the node offers")
	nodeReserved = newResourceDescs("reserved", "that the node's allocs hold")
	nodeUsed     = newResourceDescs("used", "that is in use on the node's host")

	problemCount = prometheus.NewDesc("muster_problems", "Problems that need attention, as `muster problems` lists them.",
		[]string{"kind", "severity", "namespace", "job_name", "node"}, nil)
)

func (w gaugeWriter) gauge(desc *prometheus.Desc, value float64, labels ...string) {
	w <- prometheus.MustNewConstMetric(desc, prometheus.GaugeValue, value, labels...)
}

func (w gaugeWriter) job(j JobStats) {
	labels := []string{j.Namespace, j.Name}
	w.gauge(jobWanted, float64(j.Wanted), labels...)
	switch {
	case !j.IsBatch:
		w.gauge(jobHealthy, float64(j.Healthy), labels...)
	case j.LastSuccess.IsZero():
		w.gauge(jobLastSuccess, 0, labels...)
	default:
		w.gauge(jobLastSuccess, float64(j.LastSuccess.Unix()), labels...)
	}
	w.gauge(jobMemory, j.Used.GetMemoryMib()*mebibyte, labels...)
	w.gauge(jobDisk, j.Used.GetDiskMib()*mebibyte, labels...)
	w <- prometheus.MustNewConstMetric(jobRestarts, prometheus.CounterValue, float64(j.Restarts), labels...)
	w <- prometheus.MustNewConstMetric(jobCPU, prometheus.CounterValue, j.CPUSeconds, labels...)
}

func (w gaugeWriter) node(n EachNodeStats) {
	write := func(descs resourceDescs, cpuMHz, memoryMiB, diskMiB float64) {
		w.gauge(descs.cpu, cpuMHz*1e6, n.Name)
		w.gauge(descs.memory, memoryMiB*mebibyte, n.Name)
		w.gauge(descs.disk, diskMiB*mebibyte, n.Name)
	}
	var ready float64
	if n.Ready {
		ready = 1
	}
	w.gauge(nodeReady, ready, n.Name)
	w.gauge(nodeAllocs, float64(n.Allocs), n.Name)
	write(nodeCapacity, float64(n.Capacity.CPU), float64(n.Capacity.Memory), float64(n.Capacity.Disk))
	write(nodeReserved, float64(n.Reserved.CPU), float64(n.Reserved.Memory), float64(n.Reserved.Disk))
	if n.Used != nil {
		write(nodeUsed, n.Used.CpuMhz, n.Used.MemoryMib, n.Used.DiskMib)
	}
}

func (w gaugeWriter) problems(problems []*pb.Problem) {
	counts := map[[5]string]int{}
	for _, p := range problems {
		counts[[...]string{p.Kind.String(), p.Severity.String(), p.Namespace, p.Job, p.Node}]++
	}
	for labels, count := range counts {
		w.gauge(problemCount, float64(count), labels[:]...)
	}
}
