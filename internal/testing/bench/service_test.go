package bench

import (
	"fmt"
	"math/rand/v2"
	"os"
	"slices"
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"muster/internal/testing/expect"
	"muster/internal/testing/rig"
)

func BenchmarkSubmitToStart(b *testing.B) {
	runOnEachOrchestrator(b, 100, 20, func(b *testing.B, o orchestrator, trials int) {
		var took, floors []time.Duration
		random := newRandom()
		for i := range trials {
			started := newStartLog(b)
			name := fmt.Sprint("one-", i)
			began := o.submit(job{name: name, kind: "service", count: 1, script: started.serviceScript()})
			took = append(took, started.awaitNth(1).Sub(began))
			o.stop(name)
			floors = append(floors, bareStartTime(b, 1, startLog.batchScript))
			sleepUpTo(random, 50*time.Millisecond) // This keeps the trials out of step with any timer.
		}
		b.ReportMetric(milliseconds(quantile(took, 0.5)), "median-ms")
		b.ReportMetric(milliseconds(quantile(took, 0.99)), "p99-ms")
		b.ReportMetric(milliseconds(quantile(floors, 0.5)), "floor-ms")
	})
}

func BenchmarkColdStart(b *testing.B) {
	trial := func(b *testing.B, launch func() orchestrator) time.Duration {
		started := newStartLog(b)
		began := time.Now()
		launch().submit(job{name: "first", kind: "service", count: 1, script: started.serviceScript()})
		return started.awaitNth(1).Sub(began)
	}
	b.Run("muster", func(b *testing.B) {
		var took []time.Duration
		rig.Binary(b) // The build must not count towards the first trial.
		for range 5 {
			node := rig.NewNode(b, "a")
			took = append(took, trial(b, func() orchestrator {
				node.Start()
				return cluster{api: node.Control(), b: b}
			}))
			node.Crash()
		}
		b.ReportMetric(0, "ns/op")
		b.ReportMetric(quantile(took, 0.5).Seconds(), "s")
		began := time.Now()
		withBareEtcd(b, 1, func(*clientv3.Client) {
			b.ReportMetric((time.Since(began) + bareStartTime(b, 1, startLog.batchScript)).Seconds(), "floor-s")
		})
	})
	if os.Getenv("NOMAD_BIN") != "" {
		b.Run("nomad", func(b *testing.B) {
			b.ReportMetric(trial(b, func() orchestrator { return launchNomad(b, 1) }).Seconds(), "s")
		})
	}
}

// These are the sizes of a wide job. Nomad's is smaller, as its helper processes for 300 tasks would take 16 GB.
const manyTasks, nomadManyTasks = 300, 180

func BenchmarkStartMany(b *testing.B) {
	runOnEachOrchestrator(b, manyTasks, nomadManyTasks, func(b *testing.B, o orchestrator, tasks int) {
		started := newStartLog(b)
		b.ReportMetric(float64(tasks), "tasks")
		b.ReportMetric(bareStartTime(b, tasks, startLog.serviceScript).Seconds(), "floor-s")
		began := o.submit(job{name: "wide", kind: "service", count: tasks, script: started.serviceScript()})
		b.ReportMetric(started.awaitNth(tasks).Sub(began).Seconds(), "s")
	})
}

func BenchmarkRoll30By5(b *testing.B) {
	runOnEachOrchestrator(b, 5, 1, func(b *testing.B, o orchestrator, trials int) {
		var took []time.Duration
		for range 1 + trials {
			started := newStartLog(b)
			began := o.submit(job{
				name:   "web",
				kind:   "service",
				count:  30,
				script: started.serviceScript(),
				group:  immediateUpdate(5),
			})
			took = append(took, started.awaitNth(30).Sub(began))
			o.awaitDeployed("web")
		}
		b.ReportMetric(quantile(took[1:], 0.5).Seconds(), "median-s") // The first submit replaced nothing.
	})
}

// A node dies with its tasks, and a job of six is submitted at once.
func BenchmarkFailover(b *testing.B) {
	for _, role := range []string{"leader", "follower"} {
		b.Run(role, func(b *testing.B) {
			var fresh, replaced []time.Duration
			random := newRandom()
			for range 5 {
				toFresh, toReplaced := failOver(startCluster(b, 3), role == "leader", random)
				fresh = append(fresh, toFresh)
				replaced = append(replaced, toReplaced)
			}
			b.ReportMetric(quantile(fresh, 0.5).Seconds(), "new-job-median-s")
			b.ReportMetric(slices.Max(fresh).Seconds(), "new-job-worst-s")
			b.ReportMetric(quantile(replaced, 0.5).Seconds(), "replaced-median-s")
			b.ReportMetric(slices.Max(replaced).Seconds(), "replaced-worst-s")
		})
	}
}

// failOver crashes a node. It returns the time until a new job runs, and the time until the node's tasks are replaced.
func failOver(c cluster, ofLeader bool, random *rand.Rand) (fresh, replaced time.Duration) {
	old, late := newStartLog(c.b), newStartLog(c.b)
	c.submit(job{name: "old", kind: "service", count: 6, script: old.serviceScript(), group: immediateUpdate(1)})
	c.awaitDeployed("old")
	victim, survivor := c.follower(), c.Leader()
	if ofLeader {
		victim, survivor = survivor, victim
	}
	c.api = survivor.Control()
	sleepUpTo(random, time.Second) // The crash may come anywhere between two heartbeats.

	began := time.Now()
	victim.Crash()
	expect.Eventually(c.b, "a leader to take the job", func() bool {
		return c.trySubmit(job{name: "late", kind: "service", count: 6, script: late.serviceScript()}) == nil
	})
	fresh = late.awaitNth(6).Sub(began)
	replaced = old.awaitNth(6 + 2).Sub(began)
	for _, n := range c.Nodes {
		n.Crash()
	}
	return fresh, replaced
}
