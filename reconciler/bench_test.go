package reconciler

import (
	"fmt"
	"testing"

	"muster/pb"
)

// benchmarkNewLeader measures a new planner's first plan for a cluster. Nothing is committed,
// so each is the same.
func benchmarkNewLeader(b *testing.B, tc *testCluster) {
	b.ReportAllocs()
	for b.Loop() {
		NewPlanner().Plan(tc.State, tc.FullDelta(), tc.now, tc.rng)
	}
}

func BenchmarkPlace(b *testing.B) {
	for _, c := range []struct{ name, groupHCL, taskHCL string }{
		{name: "plain"},
		{name: "ports", groupHCL: "network {\nport \"p\" {}\nport \"q\" {}\n}"},
		{name: "spread", groupHCL: "spread { attribute = \"${node.unique.name}\" }"},
		{name: "cores", taskHCL: "driver = \"raw_exec\"\nconfig { command = \"x\" }\nresources {\nmemory = 1\ncores = 2\n}"},
	} {
		b.Run(c.name, func(b *testing.B) {
			tc := newTestCluster(b)
			tc.joinMany(500)
			j := simpleJob("web", 900)
			j.groupHCL = c.groupHCL
			j.taskHCL = c.taskHCL
			tc.mustSubmit(j)
			benchmarkNewLeader(b, tc)
		})
	}
}

func BenchmarkPreempt(b *testing.B) {
	tc := newTestCluster(b)
	tc.joinMany(100)
	low := simpleJob("low", 1000)
	low.memory = 100
	low.jobHCL = "priority = 10"
	tc.mustSubmit(low)
	tc.reconcileUnchecked()

	high := simpleJob("high", 100)
	high.memory = 250
	tc.mustSubmit(high)
	benchmarkNewLeader(b, tc)
}

func BenchmarkIndexRunningJobs(b *testing.B) {
	tc := newTestCluster(b)
	tc.joinMany(50)
	for i := range 100 {
		tc.mustSubmit(simpleJob(fmt.Sprint("job-", i), 50))
	}
	tc.reconcileUnchecked()
	tc.runAgents(everyAlloc)
	tc.reconcileUnchecked()
	benchmarkNewLeader(b, tc)
}

// The next two include the work of the store in memory.

func BenchmarkStatusReport(b *testing.B) {
	tc := newTestCluster(b)
	tc.joinMany(50)
	tc.mustSubmit(simpleJob("web", 5000))
	tc.reconcileUnchecked()
	a := tc.allocs()[0]

	b.ReportAllocs()
	for b.Loop() {
		tc.report(a, pb.Status_running, pb.Status_healthy)
		tc.reconcileUnchecked()
		tc.report(a, pb.Status_pending, pb.Status_healthy)
		tc.reconcileUnchecked()
	}
}

func BenchmarkRun(b *testing.B) {
	tc := newTestCluster(b)
	tc.join("a", 1000, "dc1", nil)
	j := simpleJob("report", 1)
	j.kind = "batch"
	j.jobHCL = parameterizedHCL
	tc.mustSubmit(j)

	b.ReportAllocs()
	for b.Loop() {
		tc.completeOneRun("report")
	}
}
