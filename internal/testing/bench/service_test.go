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
	beside(b, 100, 20, func(b *testing.B, o orchestrator, trials int) {
		var took, floors []time.Duration
		for i := range trials {
			p, name := newProbe(b), fmt.Sprint("one-", i)
			began := o.submit(job{name: name, kind: "service", count: 1, script: p.lasting()})
			took = append(took, p.nth(1).Sub(began))
			o.stop(name)
			floors = append(floors, floor(b, 1, probe.brief))
			time.Sleep(rand.N(50 * time.Millisecond)) // out of step with any timer
		}
		b.ReportMetric(milliseconds(quantile(took, 0.5)), "median-ms")
		b.ReportMetric(milliseconds(quantile(took, 0.99)), "p99-ms")
		b.ReportMetric(milliseconds(quantile(floors, 0.5)), "floor-ms")
	})
}

func BenchmarkColdStart(b *testing.B) {
	trial := func(b *testing.B, launch func() orchestrator) time.Duration {
		p, began := newProbe(b), time.Now()
		launch().submit(job{name: "first", kind: "service", count: 1, script: p.lasting()})
		return p.nth(1).Sub(began)
	}
	b.Run("muster", func(b *testing.B) {
		var took []time.Duration
		for rig.Binary(b); len(took) < 5; {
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
		bareEtcd(b, 1, func(*clientv3.Client) {
			b.ReportMetric((time.Since(began) + floor(b, 1, probe.brief)).Seconds(), "floor-s")
		})
	})
	if os.Getenv("NOMAD_BIN") != "" {
		b.Run("nomad", func(b *testing.B) {
			b.ReportMetric(trial(b, func() orchestrator { return launchNomad(b, 1) }).Seconds(), "s")
		})
	}
}

// Nomad's helper processes for 300 tasks would take 16 GB.
const wide, nomadWide = 300, 180

func BenchmarkStartMany(b *testing.B) {
	beside(b, wide, nomadWide, func(b *testing.B, o orchestrator, tasks int) {
		p := newProbe(b)
		b.ReportMetric(float64(tasks), "tasks")
		b.ReportMetric(floor(b, tasks, probe.lasting).Seconds(), "floor-s")
		began := o.submit(job{name: "wide", kind: "service", count: tasks, script: p.lasting()})
		b.ReportMetric(p.nth(tasks).Sub(began).Seconds(), "s")
	})
}

func BenchmarkRoll30By5(b *testing.B) {
	beside(b, 5, 1, func(b *testing.B, o orchestrator, trials int) {
		var took []time.Duration
		for range 1 + trials {
			p := newProbe(b)
			began := o.submit(job{name: "web", kind: "service", count: 30, script: p.lasting(), group: noWait(5)})
			took = append(took, p.nth(30).Sub(began))
			o.awaitDeployed("web")
		}
		b.ReportMetric(quantile(took[1:], 0.5).Seconds(), "median-s") // the first replaced nothing
	})
}

func (c cluster) follower() *rig.Node {
	leader := c.Leader()
	return c.Nodes[slices.IndexFunc(c.Nodes, func(n *rig.Node) bool { return n != leader })]
}

// A node dies with its tasks, and a job of six is submitted at once.
func BenchmarkFailover(b *testing.B) {
	for _, role := range []string{"leader", "follower"} {
		b.Run(role, func(b *testing.B) {
			var fresh, replaced []time.Duration
			for range 5 {
				toFresh, toReplaced := failOver(start(b, 3), role == "leader")
				fresh, replaced = append(fresh, toFresh), append(replaced, toReplaced)
			}
			b.ReportMetric(quantile(fresh, 0.5).Seconds(), "new-job-median-s")
			b.ReportMetric(slices.Max(fresh).Seconds(), "new-job-worst-s")
			b.ReportMetric(quantile(replaced, 0.5).Seconds(), "replaced-median-s")
			b.ReportMetric(slices.Max(replaced).Seconds(), "replaced-worst-s")
		})
	}
}

func failOver(c cluster, ofLeader bool) (fresh, replaced time.Duration) {
	old, late := newProbe(c.b), newProbe(c.b)
	c.submit(job{name: "old", kind: "service", count: 6, script: old.lasting(), group: noWait(1)})
	c.awaitDeployed("old")
	victim, survivor := c.follower(), c.Leader()
	if ofLeader {
		victim, survivor = survivor, victim
	}
	c.api = survivor.Control()
	time.Sleep(rand.N(time.Second)) // anywhere between two heartbeats

	began := time.Now()
	victim.Crash()
	expect.Eventually(c.b, "a leader to take the job", func() bool {
		return c.trySubmit(job{name: "late", kind: "service", count: 6, script: late.lasting()}) == nil
	})
	fresh, replaced = late.nth(6).Sub(began), old.nth(6+2).Sub(began)
	for _, n := range c.Nodes {
		n.Crash()
	}
	return fresh, replaced
}
