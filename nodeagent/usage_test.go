package nodeagent

import (
	"testing"
	"time"

	"muster/pb"
)

func TestEachSessionGetsTheMeanOfEachPastMinuteOnce(t *testing.T) {
	m := &usageMeter{taken: time.Date(2027, 1, 31, 12, 0, 0, 0, time.UTC)}
	var live usageCursor
	var sentLive int
	for i := range 70*6 + 1 {
		use := &pb.Use{CpuMhz: float64(i % 6)}
		m.publish(&pb.UsageReport{Now: &pb.UsageSample{Node: use, Jobs: []*pb.JobUse{{JobId: "web", Use: use}}}})
		m.taken = m.taken.Add(pb.UsageInterval)
		sentLive += len(m.nextReport(&live).Past)
	}
	if again := m.nextReport(&live); sentLive != 70 || again != nil {
		t.Errorf("a session was sent %d of 70 minutes, and then %v", sentLive, again)
	}

	var next usageCursor
	var past []*pb.UsageSample
	for report := m.nextReport(&next); report != nil; report = m.nextReport(&next) {
		past = append(past, report.Past...)
	}
	if len(past) != pb.UsageMinutes {
		t.Fatalf("a new session was sent %d minutes", len(past))
	}
	if mean := past[0].Jobs[0].Use.CpuMhz; mean < 2.49 || mean > 2.51 {
		t.Errorf("the mean of 0 to 5 is %v", mean)
	}
}

func TestCPUTimeIsSentToOnlyOneSession(t *testing.T) {
	m := &usageMeter{}
	m.publish(&pb.UsageReport{Now: &pb.UsageSample{Jobs: []*pb.JobUse{{JobId: "web", CpuSeconds: 3}}}})
	first, second := m.nextReport(&usageCursor{}), m.nextReport(&usageCursor{})
	if first.Now.Jobs[0].CpuSeconds != 3 || second.Now.Jobs[0].CpuSeconds != 0 {
		t.Errorf("the sessions were sent %v and %v", first, second)
	}
}
