package ingress

import (
	"cmp"
	"maps"
	"slices"
	"sync"
	"time"

	"google.golang.org/protobuf/types/known/durationpb"

	"muster/internal/ingress"
	"muster/internal/metrics"
	"muster/pb"
)

// This file sums up what the ingress nodes have served. It is only in the leader's memory.

const (
	// The last minute is kept in this many slots of time.
	slots    = 6
	slotTime = 10 * time.Second
)

// trafficTable has the routes that have had requests. The zero value has none.
type trafficTable struct {
	mu    sync.Mutex                          // guards hosts
	hosts map[string]map[string]*routeTraffic // by host and path
}

type routeTraffic struct {
	total  metrics.Traffic
	recent [slots]struct {
		slot int64
		metrics.Traffic
	}
}

func slotOf(t time.Time) int64 { return t.UnixNano() / int64(slotTime) }

func hasRoute(site *pb.Site, path string) bool {
	return slices.ContainsFunc(site.GetRoutes(), func(r *pb.Route) bool { return r.Path == path })
}

func (t *trafficTable) add(reports []*pb.Traffic, hub *ingress.Hub, now time.Time) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, report := range reports {
		if !hasRoute(hub.Site(report.Host), report.Path) {
			continue
		}
		if t.hosts == nil {
			t.hosts = map[string]map[string]*routeTraffic{}
		}
		if t.hosts[report.Host] == nil {
			t.hosts[report.Host] = map[string]*routeTraffic{}
		}
		route := cmp.Or(t.hosts[report.Host][report.Path], &routeTraffic{})
		t.hosts[report.Host][report.Path] = route

		recent := &route.recent[slotOf(now)%slots]
		if recent.slot != slotOf(now) {
			recent.slot = slotOf(now)
			recent.Traffic = metrics.Traffic{}
		}
		recent.Add(report.Statuses, report.Latencies, report.LatencySeconds)
		route.total.Add(report.Statuses, report.Latencies, report.LatencySeconds)
	}
}

// dropGone drops those routes of some hosts that the hub no longer has.
func (t *trafficTable) dropGone(hosts []string, hub *ingress.Hub) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, host := range hosts {
		site := hub.Site(host)
		maps.DeleteFunc(t.hosts[host], func(path string, _ *routeTraffic) bool { return !hasRoute(site, path) })
		if len(t.hosts[host]) == 0 {
			delete(t.hosts, host)
		}
	}
}

// read returns all that a route has served, and what it has in the last minute.
func (t *trafficTable) read(host, path string, now time.Time) (total, recent metrics.Traffic) {
	t.mu.Lock()
	defer t.mu.Unlock()
	route := t.hosts[host][path]
	if route == nil {
		return total, recent
	}
	for _, part := range route.recent {
		if slotOf(now)-part.slot < slots {
			recent.Add(part.Statuses[:], part.Latencies[:], part.LatencySeconds)
		}
	}
	return route.total, recent
}

// describeRecent fills in a route's rates and its latency.
func describeRecent(status *pb.RouteStatus, recent metrics.Traffic, now time.Time) {
	span := (slots-1)*slotTime + time.Duration(now.UnixNano())%slotTime
	status.RequestsPerSecond = float64(recent.Requests()) / span.Seconds()
	status.ErrorsPerSecond = float64(recent.Statuses[4]) / span.Seconds()
	if recent.Requests() > 0 {
		status.LatencyP50 = durationpb.New(quantile(recent, 0.5))
		status.LatencyP99 = durationpb.New(quantile(recent, 0.99))
	}
}

// quantile takes the requests of each bucket to be spread evenly over it.
func quantile(t metrics.Traffic, q float64) time.Duration {
	rank := q * float64(t.Requests())
	var below time.Duration
	for i, bound := range pb.LatencyBounds {
		count := float64(t.Latencies[i])
		if rank <= count {
			return below + time.Duration(float64(bound-below)*rank/count)
		}
		rank -= count
		below = bound
	}
	return below
}
