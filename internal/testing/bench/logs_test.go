package bench

import (
	"testing"
	"time"

	"muster/internal/testing/expect"
	"muster/pb"
)

// The floor is the same three nodes, with the same allocs and nobody following.
func BenchmarkSilentFollowers(b *testing.B) {
	const allocs, followers = 90, 200
	c := startCluster(b, 3)
	started := newStartLog(b)
	c.submit(job{name: "quiet", kind: "service", count: allocs, script: "echo up; " + started.serviceScript()})
	c.awaitDeployed("quiet")
	time.Sleep(settleTime)
	b.ReportMetric(cpuPercent(10*time.Second, c.pids()...), "floor-%cpu")

	request := &pb.ReadLogsRequest{Target: &pb.JobRef{Name: "quiet"}, Options: &pb.LogOptions{Follow: true}}
	for range followers {
		stream, err := c.api.ReadLogs(b.Context(), request)
		expect.NoError(b, err)
		for range allocs {
			_, err := stream.Recv()
			expect.NoError(b, err)
		}
	}
	time.Sleep(settleTime)
	b.ReportMetric(cpuPercent(10*time.Second, c.pids()...), "%cpu")
}

// Each reader asks for 32 MiB and reads none of it. The figure is for all three nodes together.
func BenchmarkStalledReaders(b *testing.B) {
	const readers = 1000
	for _, through := range []string{"leader", "follower"} {
		b.Run(through, func(b *testing.B) {
			c := startCluster(b, 3)
			started := newStartLog(b)
			script := "yes 'a line of about the usual length, with nothing much in it' | head -c 32M; " + started.serviceScript()
			c.submit(job{name: "loud", kind: "service", count: 1, script: script})
			started.awaitNth(1)
			time.Sleep(settleTime)
			node := c.Leader()
			if through == "follower" {
				node = c.follower()
			}

			pids := c.pids()
			mebibytes := func() float64 { return pssBytes(pids...) / (1 << 20) }
			before := mebibytes()
			var peak float64
			request := &pb.ReadLogsRequest{Target: &pb.JobRef{Name: "loud"}, Options: &pb.LogOptions{Follow: true}}
			for i := range readers {
				_, err := node.Control().ReadLogs(b.Context(), request)
				expect.NoError(b, err)
				if i%20 == 0 {
					peak = max(peak, mebibytes())
				}
			}
			for range 20 {
				time.Sleep(500 * time.Millisecond)
				peak = max(peak, mebibytes())
			}
			b.ReportMetric(mebibytes()-before, "MiB")
			b.ReportMetric(peak-before, "peak-MiB")
		})
	}
}
