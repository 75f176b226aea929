package bench

import (
	"fmt"
	"os"
	"testing"
	"time"

	"muster/internal/testing/expect"
	"muster/pb"
)

// One job is placed, committed and received by simulated agents. Their status
// reports are held back until that is done, and timed apart.
func BenchmarkScale(b *testing.B) {
	for _, size := range []struct{ members, nodes, allocs int }{
		{1, 1000, 10_000}, {1, 1000, 100_000}, {3, 1000, 100_000}, {1, 10_000, 100_000},
	} {
		b.Run(fmt.Sprintf("members=%d/nodes=%d/allocs=%d", size.members, size.nodes, size.allocs), func(b *testing.B) {
			b.ReportMetric(bareKeyRate(b, size.members, size.allocs), "floor-keys/s")
			c := startCluster(b, size.members)
			f := newFleet(c, size.nodes)
			leader := c.Leader().Agent.Pid()
			allocs := float64(size.allocs)
			time.Sleep(settleTime)
			empty := pssBytes(leader)

			began := c.submit(f.job("huge", size.allocs))
			f.awaitHeld(size.allocs)
			b.ReportMetric(time.Since(began).Seconds(), "place-s")
			b.ReportMetric(allocs/time.Since(began).Seconds(), "placed/s")

			began = time.Now()
			f.reportRunning()
			b.ReportMetric(allocs/time.Since(began).Seconds(), "statuses/s")
			c.awaitDeployed("huge")
			b.ReportMetric(pssBytes(leader)/(1<<20), "busy-MiB")
			time.Sleep(settleTime)
			b.ReportMetric((pssBytes(leader)-empty)/allocs, "leader-B/alloc")
			b.ReportMetric(pssBytes(leader)/(1<<20), "leader-MiB")

			began = c.submit(f.job("small", 1))
			f.awaitHeld(size.allocs + 1)
			b.ReportMetric(milliseconds(time.Since(began)), "small-job-ms")
		})
	}
}

// This is the largest cluster that Muster is tested with. It needs about 16 GB,
// and so runs only when MUSTER_BENCH_MILLION is set.
func BenchmarkMillion(b *testing.B) {
	const nodes, allocs = 10_000, 1_000_000
	if os.Getenv("MUSTER_BENCH_MILLION") == "" {
		b.Skip("set MUSTER_BENCH_MILLION=1")
	}
	c := startCluster(b, 3)
	f := newFleet(c, nodes)
	leader := c.Leader()
	began := c.submit(f.job("huge", allocs))

	f.awaitHeld(allocs * 3 / 4)
	started := newStartLog(b)
	asked := c.submit(job{name: "small", kind: "service", count: 1, script: started.serviceScript(), job: `datacenters = ["dc1"]`})
	b.ReportMetric(milliseconds(started.awaitNth(1).Sub(asked)), "small-job-meanwhile-ms")
	b.ReportMetric(timeOf(func() { c.Run("status", "huge").Exits(0) }).Seconds(), "status-meanwhile-s")
	f.awaitHeld(allocs)
	b.ReportMetric(allocs/time.Since(began).Seconds(), "placed/s")

	b.ReportMetric(allocs/timeOf(f.reportRunning).Seconds(), "statuses/s")
	c.awaitDeployed("huge")
	time.Sleep(4 * settleTime)
	b.ReportMetric(pssBytes(leader.Agent.Pid())/(1<<20), "leader-MiB")
	b.ReportMetric(pssBytes(c.follower().Agent.Pid())/(1<<20), "follower-MiB")
	b.ReportMetric(timeOf(func() { c.Run("status", "huge").Exits(0) }).Seconds(), "status-s")

	c.api = c.follower().Control()
	started = newStartLog(b)
	late := job{name: "late", kind: "service", count: 1, script: started.serviceScript(), job: `datacenters = ["dc1"]`}
	began = time.Now()
	leader.Crash()
	expect.Eventually(b, "a leader to take a job", func() bool { return c.trySubmit(late) == nil })
	b.ReportMetric(started.awaitNth(1).Sub(began).Seconds(), "takeover-new-job-s")
	f.reconnect(c.Leader().Address())
	b.ReportMetric(time.Since(began).Seconds(), "takeover-all-sessions-s")
	c.await("huge", "no alloc disturbed", func(j *pb.Job) bool { return j.AllocsRunning == allocs && j.AllocsLive == allocs })
}
