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
