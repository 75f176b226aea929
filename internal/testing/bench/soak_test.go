package bench

import (
	"fmt"
	"testing"
	"time"

	"muster/internal/testing/expect"
	"muster/internal/testing/rig"
	"muster/pb"
)

// Versions, rollouts and runs churn for four minutes under a small quota. The
// peaks of the second minute and of the last are reported, and should be alike.
func BenchmarkSoak(b *testing.B) {
	b.ReportMetric(0, "ns/op")
	c := newCluster(b, rig.Start(b, 3, append([]string{"--quota", "16MiB"}, largeCapacity...)...))
	c.submit(job{name: "tick", kind: "batch", count: 5, script: "true", job: "periodic {\ncrons = [\"* * * * * * *\"]\n}"})
	edition := 0
	for minute := 1; minute <= 4; minute++ {
		var database, resident float64
		for began := time.Now(); time.Since(began) < time.Minute; edition++ {
			// A submit may fail while leadership moves for a defragmentation.
			_ = c.trySubmit(job{
				name:   "web",
				kind:   "service",
				count:  6,
				script: fmt.Sprint("exec sleep ", 900+edition),
				group:  immediateUpdate(0),
				task:   padding(20_000),
			})
			c.awaitDeployed("web")
			status, _ := c.api.GetCluster(b.Context(), &pb.GetClusterRequest{})
			for _, m := range status.GetMembers() {
				database = max(database, m.SizeMib)
			}
			for _, n := range c.Nodes {
				resident = max(resident, pssBytes(n.Agent.Pid())/(1<<20))
			}
		}
		if minute%2 == 0 {
			b.ReportMetric(database, fmt.Sprintf("db-MiB-minute-%d", minute))
			b.ReportMetric(resident, fmt.Sprintf("agent-MiB-minute-%d", minute))
		}
	}
	expect.NoError(b, c.trySubmit(job{name: "after", kind: "service", count: 1, script: "exec sleep 900"}))
	b.ReportMetric(float64(edition), "versions")
}
