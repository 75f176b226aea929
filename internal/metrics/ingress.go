package metrics

import (
	"strconv"

	"github.com/prometheus/client_golang/prometheus"

	"muster/pb"
)

// This file holds the series of each route of the ingress.

// Traffic counts answered requests, as pb.Traffic does.
type Traffic struct {
	Statuses       [5]uint64
	Latencies      [len(pb.LatencyBounds) + 1]uint64
	LatencySeconds float64
}

// Add takes in more counts.
func (t *Traffic) Add(statuses, latencies []uint64, latencySeconds float64) {
	for i := range min(len(statuses), len(t.Statuses)) {
		t.Statuses[i] += statuses[i]
	}
	for i := range min(len(latencies), len(t.Latencies)) {
		t.Latencies[i] += latencies[i]
	}
	t.LatencySeconds += latencySeconds
}

// Requests returns how many there are.
func (t *Traffic) Requests() (n uint64) {
	for _, count := range t.Latencies {
		n += count
	}
	return n
}

// RouteStats describes one route.
type RouteStats struct {
	Status *pb.RouteStatus
	Total  Traffic
}

func routeDesc(name, help string, labels ...string) *prometheus.Desc {
	return prometheus.NewDesc("muster_ingress_"+name, help, append([]string{"namespace", "job_name", "host", "path"}, labels...), nil)
}

var (
	routeHealthy  = routeDesc("instances_healthy", "Healthy instances that the route leads to.")
	routeRequests = routeDesc("requests_total", "Requests that the ingress nodes have answered, by the class of their status.", "code")
	routeLatency  = routeDesc("latency_seconds", "Time from a request to the headers of its answer.")
	routeExpiry   = routeDesc("certificate_expiry_timestamp_seconds", "When the certificate of the route's host expires.", "source")
)

func (w gaugeWriter) route(r RouteStats) {
	labels := func(more ...string) []string {
		return append([]string{r.Status.Namespace, r.Status.Job, r.Status.Host, r.Status.Path}, more...)
	}
	w.gauge(routeHealthy, float64(r.Status.Healthy), labels()...)
	if c := r.Status.Certificate; c.GetExpires() != nil {
		w.gauge(routeExpiry, float64(c.Expires.Seconds), labels(c.Source.String())...)
	}
	if r.Total.Requests() == 0 {
		return
	}

	for i, count := range r.Total.Statuses {
		w <- prometheus.MustNewConstMetric(routeRequests, prometheus.CounterValue, float64(count), labels(strconv.Itoa(i+1)+"xx")...)
	}
	buckets, sum := map[float64]uint64{}, uint64(0)
	for i, bound := range pb.LatencyBounds {
		sum += r.Total.Latencies[i]
		buckets[bound.Seconds()] = sum
	}
	w <- prometheus.MustNewConstHistogram(routeLatency, r.Total.Requests(), r.Total.LatencySeconds, buckets, labels()...)
}
