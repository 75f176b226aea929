package bench

import (
	"fmt"
	"testing"
	"time"

	"muster/internal/testing/expect"
	"muster/pb"
)

// Each simulated node reports on 100 allocs of 10 jobs, out of 1,000. The floor is the same heartbeats with no report.
func BenchmarkUsageOf10000Nodes(b *testing.B) {
	const nodes, span = 10_000, 30 * time.Second
	c := startCluster(b, 1)
	f := newFleet(c, nodes)
	leader := c.Leader().Agent.Pid()
	time.Sleep(fleetTimeout / 2)
	floor := cpuPercent(span, leader)

	f.reportsUsage.Store(true)
	time.Sleep(2 * pb.UsageInterval)
	b.ReportMetric(floor, "floor-%cpu")
	b.ReportMetric(cpuPercent(span, leader), "%cpu")
	b.ReportMetric(milliseconds(timeOf(func() {
		usage, err := c.api.GetUsage(b.Context(), &pb.GetUsageRequest{By: pb.GetUsageRequest_node})
		expect.NoError(b, err)
		if len(usage.UnreportedNodes) > 0 {
			b.Errorf("these have not reported: %v", usage.UnreportedNodes)
		}
	})), "top-ms")
}

// simulatedUsage returns a report of the node with that number. It has a past minute as often as a real one would.
func simulatedUsage(node int, withPast bool) *pb.UsageReport {
	use := &pb.Use{CpuMhz: 1234.5, MemoryMib: 2345.6, DiskMib: 345.6}
	report := &pb.UsageReport{Now: &pb.UsageSample{Minute: pb.UsageMinute(time.Now()) - 1, Node: use}, Host: use}
	for i := range 10 {
		report.Now.Jobs = append(report.Now.Jobs, &pb.JobUse{JobId: fmt.Sprintf("%016x", (10*node+i)%1000), Use: use, CpuSeconds: 1.5})
	}
	for i := range 100 {
		report.Allocs = append(report.Allocs, fmt.Sprintf("%016x", 100*node+i))
		report.AllocCpuMhz = append(report.AllocCpuMhz, 12.3)
	}
	report.AllocMemoryMib, report.AllocDiskMib = report.AllocCpuMhz, report.AllocCpuMhz
	if withPast {
		report.Past = []*pb.UsageSample{report.Now}
	}
	return report
}
