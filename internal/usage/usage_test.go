package usage

import (
	"math"
	"testing"
	"time"

	"muster/pb"
)

var noon = time.Date(2027, 1, 31, 12, 0, 30, 0, time.UTC)

func sample(minute uint32, memory float64) *pb.UsageSample {
	use := &pb.Use{MemoryMib: memory}
	return &pb.UsageSample{Minute: minute, Node: use, Jobs: []*pb.JobUse{{JobId: "web", Use: use, CpuSeconds: 1}}}
}

func TestAJobUsesWhatItsNodesHaveLastSaidUntilThatIsStale(t *testing.T) {
	var table Table
	want := func(now time.Time, memory, cpuSeconds float64) {
		t.Helper()
		used, seconds := table.Job("web", now)
		if used.GetMemoryMib() != memory || seconds != cpuSeconds || (used == nil) != (memory == 0) {
			t.Errorf("the job uses %v and has had %v s, want %v MiB and %v s", used, seconds, memory, cpuSeconds)
		}
	}
	table.Put("a", &pb.UsageReport{Now: sample(0, 10)}, noon)
	table.Put("b", &pb.UsageReport{Now: sample(0, 20)}, noon)
	table.Put("c", &pb.UsageReport{Now: sample(0, math.NaN())}, noon)
	want(noon, 30, 3)

	later := noon.Add(staleAfter)
	table.Put("a", &pb.UsageReport{Now: sample(0, 15)}, later)
	want(later, 35, 4)
	want(later.Add(sweepInterval), 15, 4)
	if used, _ := table.Node("b", later.Add(sweepInterval)); used != nil {
		t.Errorf("a silent node uses %v", used)
	}
	want(later.Add(time.Hour), 0, 4)
}

func TestAMinuteCountsOnceForEachNodeAndForAnHour(t *testing.T) {
	var table Table
	minute := pb.UsageMinute(noon)
	for _, node := range []string{"a", "b", "a"} { // The third is a new session.
		past := []*pb.UsageSample{sample(minute-65, 1000), sample(minute-30, 1), sample(minute-1, 2), sample(minute+63, 1000)}
		table.Put(node, &pb.UsageReport{Past: past}, noon)
	}

	points := table.JobHistory("web", noon)
	if len(points) != 2 || points[0].Used.MemoryMib != 2 || points[1].Used.MemoryMib != 4 ||
		noon.Sub(points[0].Time.AsTime()).Truncate(time.Minute) != 30*time.Minute {
		t.Errorf("the job's history is %v", points)
	}
	if points := table.NodeHistory("a", noon.Add(45*time.Minute)); len(points) != 1 || points[0].Used.MemoryMib != 2 {
		t.Errorf("45 minutes later, the node's history is %v", points)
	}
}
