package allocrunner

import (
	"testing"
	"testing/synctest"
	"time"

	"google.golang.org/protobuf/proto"

	"muster/pb"
)

func TestAFirstStartWritesNothingToDisk(t *testing.T) {
	test(t, func(n *node) {
		n.start(n.alloc("service", task("main"))).wantState(pb.Status_running)
		if saved := n.agent.savedProgress("aa"); saved != nil {
			n.t.Errorf("it has saved %v", saved)
		}
		if reports := n.agent.allReports("aa"); len(reports) != 1 {
			n.t.Errorf("it has reported %v", reports)
		}
	})
}

func TestACrashLoopIsReportedAtABoundedRateButItsEndAtOnce(t *testing.T) {
	test(t, func(n *node) {
		r := n.start(n.alloc("service", block("restart", "attempts = 1000", `delay = "0s"`), task("main")))
		began := n.clock.Now()
		for range 100 {
			r.exit("main", 1)
			n.advance(2 * minRestartDelay)
		}
		allowed := 1 + reportBurst + int(n.clock.Since(began)/reportInterval)
		if got := len(n.agent.allReports("aa")); got > allowed {
			n.t.Errorf("it has sent %d reports, want at most %d", got, allowed)
		}

		// What was held back is sent when its time comes.
		n.advance(reportInterval)
		if restarts := r.status().Tasks[0].Restarts; restarts != 100 {
			n.t.Errorf("the last report shows %d restarts", restarts)
		}
		r.stop()
		r.wantState(pb.Status_stopped)
	})
}

func TestASavedStatusShowsNoTaskFromBeforeTheBootAsRunning(t *testing.T) {
	boot := time.Now()
	startedAt := func(started time.Time) *pb.Status {
		task := &pb.TaskStatus{State: pb.TaskStatus_running, Pid: 7, Since: pb.Time(started)}
		saved := &pb.Status{State: pb.Status_running, Tasks: []*pb.TaskStatus{task}, Services: []*pb.Offer{{Port: 80}}}
		return withoutTasksBefore(boot, saved)
	}
	if s := startedAt(boot.Add(time.Minute)); s.State != pb.Status_running || len(s.Services) != 1 {
		t.Errorf("a task of this boot has the status %v", s)
	}
	if s := startedAt(boot.Add(-time.Minute)); s.State != pb.Status_pending || s.Tasks[0].Pid != 0 || len(s.Services) > 0 {
		t.Errorf("a task of the last boot has the status %v", s)
	}
}

func TestASlowDriverHoldsUpAdoptionOnlyForAWhile(t *testing.T) {
	test(t, func(n *node) {
		next := n.start(n.alloc("service", task("main"))).restored()
		n.driver.FindGate = make(chan struct{})
		r := n.run(next)
		adopted := func() bool {
			select {
			case <-r.Adopted():
				return true
			default:
				return false
			}
		}

		n.advance(FindTimeout - 1)
		if adopted() {
			n.t.Error("it counts as adopted before its driver has answered")
		}
		n.advance(1)
		if !adopted() {
			n.t.Error("it still holds up its agent")
		}

		close(n.driver.FindGate)
		synctest.Wait()
		n.wantCalls("start", "main#1")
		r.wantState(pb.Status_running)
	})
}

func TestAServiceIsOfferedWhileItsTaskServes(t *testing.T) {
	test(t, func(n *node) {
		alloc := n.alloc("service", restartAfterOneSecond,
			block("network", `port "http" {}`),
			task("main", block("service", `name = "web"`, `port = "http"`, `tags = ["in-${NOMAD_DC}"]`)))
		alloc.Placed.Ports = map[string]uint32{"http": 20080}
		r := n.start(alloc)
		offers := r.status().Services
		if len(offers) != 1 || offers[0].Address != "192.0.2.1" || offers[0].Port != 20080 || offers[0].Resolved.Tags[0] != "in-dc1" {
			n.t.Fatalf("it offers %v", offers)
		}

		r.exit("main", 1)
		if offers := r.status().Services; len(offers) > 0 {
			n.t.Errorf("with its task down, it offers %v", offers)
		}
	})
}

func TestUsageIsTakenOverASpan(t *testing.T) {
	test(t, func(n *node) {
		r := n.start(n.alloc("service", task("main", block("resources", "memory = 64"))))
		result := make(chan []*pb.TaskUsage, 1)
		go func() { result <- r.Usage(n.t.Context()) }()
		synctest.Wait()
		n.advance(measureSpan)

		usage := <-result
		want := &pb.TaskUsage{Task: "main", CpuPercent: 50, CpuMhz: 500, MemoryMib: 10, MemoryLimitMib: 64}
		if len(usage) != 1 || !proto.Equal(usage[0], want) {
			n.t.Errorf("the usage is %v", usage)
		}

		r.stop()
		if len(r.Usage(n.t.Context())) > 0 || r.Executor(n.t.Context(), "main") != nil {
			n.t.Error("an alloc that has ended still answers")
		}
	})
}
