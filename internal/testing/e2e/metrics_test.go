package e2e

import (
	"maps"
	"net/http"
	"os"
	"os/exec"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"github.com/prometheus/common/expfmt"
	"github.com/prometheus/common/model"

	"muster/internal/testing/expect"
	"muster/internal/testing/rig"
	"muster/pb"
)

// scrape returns the value of each series, as Prometheus's parser reads them.
func (n httpNode) scrape() map[string]float64 {
	n.t.Helper()
	parser := expfmt.NewTextParser(model.LegacyValidation)
	families, err := parser.TextToMetricFamilies(strings.NewReader(n.wantResponse("GET /metrics", "", 200)))
	expect.NoError(n.t, err)
	samples, err := expfmt.ExtractSamples(&expfmt.DecodeOptions{}, slices.Collect(maps.Values(families))...)
	expect.NoError(n.t, err)
	series := map[string]float64{}
	for _, sample := range samples {
		series[sample.Metric.String()] = float64(sample.Value)
	}
	return series
}

func (n httpNode) awaitMetric(name string, holds func(float64) bool) {
	n.t.Helper()
	expect.Eventually(n.t, "the right "+name, func() bool {
		value, there := n.scrape()[name]
		return there && holds(value)
	})
}

func equals(want float64) func(float64) bool { return func(got float64) bool { return got == want } }
func positive(got float64) bool              { return got > 0 }

func TestMetricsFollowTheClusterAndDoNotGrow(t *testing.T) {
	t.Parallel()
	promtool := requireProgram(t, "promtool")
	c, host := rig.Empty(t), rig.NewHost()
	n := addHTTP(t, c, ingressFlags(host)...)
	route := servicePort("web", 80, "ingress {\n"+hosts("web.test")+"}")
	c.Submit(job{name: "web", script: sleep, group: route, task: "resources {\ncpu = 10\nmemory = 16\n}"}.String()).Exits(0)
	visitor{t: t, host: host}.trusting("").awaitStatus("http://web.test/", http.StatusPermanentRedirect)
	n.awaitMetric(`muster_ingress_latency_seconds_count{host="web.test", job_name="web", namespace="default", path="/"}`, positive)
	c.Submit(job{name: "huge", count: 2, script: sleep, task: "resources {\nmemory = 200000\n}"}.String()).Exits(3)
	c.Submit(batch{name: "backup", script: "true"}.String()).Exits(0)
	n.awaitMetric(`muster_node_cpu_used_hertz{node="a"}`, func(float64) bool { return true })
	before := n.scrape()
	c.Run("scale", "web", "30").Exits(0)
	c.Run("trigger", "backup").Exits(0)
	after := n.scrape()
	if diff := cmp.Diff(slices.Sorted(maps.Keys(before)), slices.Sorted(maps.Keys(after))); diff != "" {
		t.Errorf("the series have changed with the allocs and the runs:\n%s", diff)
	}
	for name, want := range map[string]float64{
		`muster_allocs{state="running"}`:                                 30,
		`muster_jobs{state="pending"}`:                                   1,
		`muster_waiting_slots{reason="no_room"}`:                         2,
		`muster_nodes{state="ready"}`:                                    1,
		"muster_cpu_reserved_hertz":                                      300e6,
		"muster_memory_reserved_bytes":                                   480 << 20,
		"muster_memory_capacity_bytes":                                   100000 << 20,
		`muster_job_allocs_wanted{job_name="huge", namespace="default"}`: 2,
		`muster_job_allocs_healthy{job_name="web", namespace="default"}`: 30,
		`muster_node_allocs{node="a"}`:                                   30,
		"muster_is_leader":                                               1,
		"muster_etcd_has_leader":                                         1,
		"muster_etcd_members":                                            1,
	} {
		if after[name] != want {
			t.Errorf("%s is %v, want %v", name, after[name], want)
		}
	}
	for _, name := range []string{
		"muster_plan_duration_seconds_sum",
		"muster_commit_duration_seconds_sum",
		"muster_delivery_lag_seconds_sum",
		"etcd_disk_wal_fsync_duration_seconds_sum",
	} {
		n.awaitMetric(name, func(got float64) bool { return got > before[name] })
	}

	ended := float64(runsOf(c, "backup")[0].Ended.Seconds)
	n.awaitMetric(`muster_job_last_success_timestamp_seconds{job_name="backup", namespace="default"}`, equals(ended))

	lint := exec.Command(promtool, "check", "metrics")
	lint.Stdin = strings.NewReader(n.wantResponse("GET /metrics", "", 200))
	rig.Spawn(t, lint).Wait().Exits(0)
	rig.Spawn(t, exec.Command(promtool, "check", "rules", "../../../docs/alerts.yml")).Wait().Exits(0, "SUCCESS")
	rig.Spawn(t, exec.Command(promtool, "test", "rules", "testdata/alerts_test.yml")).Wait().Exits(0, "SUCCESS")
	for _, file := range []string{"alerts.yml", "monitoring.md"} {
		text, err := os.ReadFile("../../../docs/" + file)
		expect.NoError(t, err)
		for _, name := range regexp.MustCompile(`\b(muster|etcd)_\w+`).FindAllString(string(text), -1) {
			if !slices.ContainsFunc(slices.Collect(maps.Keys(after)), regexp.MustCompile("^"+name+`(_sum|\{|$)`).MatchString) {
				t.Errorf("%s speaks of %s, which is not served", file, name)
			}
		}
	}
}

func TestMetricsShowMissedRunsAndALostQuorum(t *testing.T) {
	t.Parallel()
	c, n := startHTTP(t)
	c.Submit(`job "tick" {
		type = "batch"
		periodic {
			cron       = "@every 1s"
			late_limit = "1s"
			catch_up   = "none"
		}
		task "t" {
			driver = "raw_exec"
			config { command = "false" }
			restart { attempts = 0 }
		}
		reschedule { attempts = 0 }
	}`).Exits(0)
	n.awaitMetric("muster_cron_lateness_seconds_count", positive)
	n.awaitMetric(`muster_runs_ended_total{state="failed"}`, positive)
	n.Stop()
	time.Sleep(2100*time.Millisecond + pb.LaunchLead) // A due time must pass its late_limit.
	n.Start()
	c.AwaitConnected(n.Node)
	n.awaitMetric("muster_cron_missed_total", positive)

	c.Add()
	c.Add()
	c.AwaitVoters(3)
	n.awaitMetric("muster_etcd_failure_tolerance", equals(1))
	c.Nodes[1].Crash()
	c.Nodes[2].Crash()
	for _, name := range []string{"muster_etcd_has_leader", "muster_sees_leader", "muster_is_leader"} {
		n.awaitMetric(name, equals(0))
	}
	n.wantResponse("GET /healthz", "", 200)
	n.wantResponse("GET /readyz", "", 503, "no leader")
}

func TestTheTimeOfTheLastSuccessOutlivesItsRun(t *testing.T) {
	t.Parallel()
	c, n := startHTTP(t)
	c.Run("cluster", "set", "keep_runs=1").Exits(0)
	broken := newToggle(t)
	c.Submit(batch{name: "backup", script: "test ! -e " + broken.path}.String()).Exits(0)
	ended := float64(runsOf(c, "backup")[0].Ended.Seconds)
	broken.on()
	c.Run("trigger", "backup").Exits(1)
	expect.Eventually(t, "the first run to go", func() bool { return len(runsOf(c, "backup")) == 1 })
	n.awaitMetric(`muster_job_last_success_timestamp_seconds{job_name="backup", namespace="default"}`, equals(ended))
}
