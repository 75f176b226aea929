// Package metrics is what a node tells Prometheus. The series grow
// with jobs and nodes, and never with allocs or runs.
package metrics

import (
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"muster/pb"
)

// These are the buckets of the histograms, in seconds.
var (
	latencyBuckets  = []float64{.001, .0025, .005, .01, .025, .05, .1, .25, .5, 1, 2.5, 5, 10}
	latenessBuckets = []float64{.01, .05, .25, 1, 5, 15, 60, 300, 3600}
)

// Leader counts what a node does while it leads, over all of its leaderships.
// A node without HTTP has a nil Leader, which counts nothing.
type Leader struct {
	planDuration   prometheus.Histogram
	commitDuration prometheus.Histogram
	deliveryLag    prometheus.Histogram
	cronLateness   prometheus.Histogram
	stalePlans     prometheus.Counter
	cronMissed     prometheus.Counter
	runsEnded      *prometheus.CounterVec
}

// NewLeader returns a Leader with all of its series at zero.
func NewLeader() *Leader {
	l := &Leader{
		planDuration: prometheus.NewHistogram(prometheus.HistogramOpts{
			Name:    "muster_plan_duration_seconds",
			Help:    "Time that the reconciler took to make a plan.",
			Buckets: latencyBuckets,
		}),
		commitDuration: prometheus.NewHistogram(prometheus.HistogramOpts{
			Name:    "muster_commit_duration_seconds",
			Help:    "Time from sending a transaction to etcd until the leader's mirror showed it.",
			Buckets: latencyBuckets,
		}),
		deliveryLag: prometheus.NewHistogram(prometheus.HistogramOpts{
			Name:    "muster_delivery_lag_seconds",
			Help:    "Time from a change in a node's assignments until the node acknowledged it.",
			Buckets: latencyBuckets,
		}),
		cronLateness: prometheus.NewHistogram(prometheus.HistogramOpts{
			Name:    "muster_cron_lateness_seconds",
			Help:    "Time from a due time, with its jitter, until its run started. It is counted when the run ends.",
			Buckets: latenessBuckets,
		}),
		stalePlans: prometheus.NewCounter(prometheus.CounterOpts{
			Name: "muster_stale_plans_total",
			Help: "Plans that were made again because the state had changed under them.",
		}),
		cronMissed: prometheus.NewCounter(prometheus.CounterOpts{
			Name: "muster_cron_missed_total",
			Help: "Due times that passed with no run, for being too late.",
		}),
		runsEnded: prometheus.NewCounterVec(prometheus.CounterOpts{
			Name: "muster_runs_ended_total",
			Help: "Runs that have ended, by how.",
		}, []string{"state"}),
	}

	// Each way for a run to end has its series from the start.
	for number, name := range pb.Run_State_name {
		if pb.Run_State(number) > pb.Run_running {
			l.runsEnded.WithLabelValues(name)
		}
	}
	return l
}

func (l *Leader) collectors() []prometheus.Collector {
	return []prometheus.Collector{
		l.planDuration, l.commitDuration, l.deliveryLag, l.cronLateness, l.stalePlans, l.cronMissed, l.runsEnded,
	}
}

// ObservePlan records how long a plan took to make.
func (l *Leader) ObservePlan(took time.Duration) {
	if l != nil {
		l.planDuration.Observe(took.Seconds())
	}
}

// CountStalePlan counts a plan that failed because the state had changed under it.
func (l *Leader) CountStalePlan() {
	if l != nil {
		l.stalePlans.Inc()
	}
}

// ObserveCommit records how long a transaction took.
func (l *Leader) ObserveCommit(took time.Duration) {
	if l != nil {
		l.commitDuration.Observe(took.Seconds())
	}
}

// ObserveDelivery records how long a node took to acknowledge a change to its assignments.
func (l *Leader) ObserveDelivery(lag time.Duration) {
	if l != nil {
		l.deliveryLag.Observe(lag.Seconds())
	}
}

// ObserveLateness records how long after its due time a run started.
func (l *Leader) ObserveLateness(late time.Duration) {
	if l != nil {
		l.cronLateness.Observe(max(0, late).Seconds())
	}
}

// CountEndedRun counts a run that has ended. A missed run may stand for many due times.
func (l *Leader) CountEndedRun(run *pb.Run) {
	if l == nil {
		return
	}
	l.runsEnded.WithLabelValues(run.State.String()).Inc()
	if run.State == pb.Run_missed {
		l.cronMissed.Add(float64(run.DueTimes))
	}
}
