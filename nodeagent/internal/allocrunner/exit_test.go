package allocrunner

import (
	"fmt"
	"testing"
	"time"

	"muster/nodeagent/internal/driver"
	"muster/pb"
)

func TestARestartWaitsForItsDelayAndTheAllocFailsAfterItsAttempts(t *testing.T) {
	test(t, func(n *node) {
		policy := block("restart", "attempts = 2", `delay = "20s"`, `interval = "1h"`, `mode = "fail"`)
		r := n.start(n.alloc("service", policy, task("main")))

		starts := []string{"main#1"}
		for attempt := 2; attempt <= 3; attempt++ {
			r.exit("main", 7)
			r.wantState(pb.Status_pending, "exited with code 7")
			r.wantRestartIn(20 * time.Second)
			n.advance(20*time.Second - 1)
			n.wantCalls("start", starts...)

			n.advance(5 * time.Second) // the most jitter
			starts = append(starts, fmt.Sprint("main#", attempt))
			n.wantCalls("start", starts...)
		}

		r.exit("main", 7)
		r.wantState(pb.Status_failed, "exited with code 7")
		if status := r.status().Tasks[0]; status.Restarts != 2 || status.GetExitCode() != 7 {
			n.t.Errorf("the task ended as %v", status)
		}
	})
}

func TestATaskWithNoDelayDoesNotSpin(t *testing.T) {
	test(t, func(n *node) {
		r := n.start(n.alloc("service", block("restart", "attempts = 5", `delay = "0s"`), task("main")))
		r.exit("main", 1)
		n.advance(minRestartDelay - 1)
		n.wantCalls("start", "main#1")
		n.advance(minRestartDelay / 4)
		n.wantCalls("start", "main#1", "main#2")
	})
}

func TestModeDelayWaitsOutTheIntervalAlsoOverARestartOfTheAgent(t *testing.T) {
	test(t, func(n *node) {
		policy := block("restart", "attempts = 1", `delay = "1s"`, `interval = "10m"`, `mode = "delay"`)
		r := n.start(n.alloc("service", policy, task("main")))
		intervalEnd := n.clock.Now().Add(10 * time.Minute)
		r.exit("main", 1)
		n.advance(2 * time.Second)
		r.exit("main", 1)
		r.wantHealth(pb.Status_unhealthy, "it has used up its restarts: exited with code 1")

		r = r.restartAgent()
		n.advance(n.clock.Until(intervalEnd) - 1)
		n.wantCalls("start", "main#1", "main#2")
		n.advance(1)
		n.wantCalls("start", "main#1", "main#2", "main#3")

		// A new interval has its own attempts.
		r.exit("main", 1)
		n.advance(2 * time.Second)
		n.wantCalls("start", "main#1", "main#2", "main#3", "main#4")
	})
}

func TestWhatFollowsAnExit(t *testing.T) {
	code := func(code int32) *pb.Exit { return &pb.Exit{How: &pb.Exit_Code{Code: code}} }
	killed := &pb.Exit{How: &pb.Exit_Signal{Signal: 9}}
	outOfMemory := &pb.Exit{How: &pb.Exit_Signal{Signal: 9}, OutOfMemory: true}
	childKilled := &pb.Exit{How: &pb.Exit_Code{}, OutOfMemory: true}
	killedUnseen := &pb.Exit{How: driver.Unseen().How, OutOfMemory: true, HostOutOfMemory: true}
	for name, c := range map[string]struct {
		jobType string
		exit    *pb.Exit
		state   pb.Status_State
		cause   string
	}{
		"work that succeeds":           {"batch", code(0), pb.Status_complete, ""},
		"work that fails":              {"batch", code(3), pb.Status_failed, "exited with code 3"},
		"work that ends unseen":        {"batch", driver.Unseen(), pb.Status_lost, "a restart of its parent"},
		"work that loses a child":      {"batch", childKilled, pb.Status_failed, "out of memory: killed at its limit of 64 MiB"},
		"work on a host that is short": {"batch", killedUnseen, pb.Status_failed, "out of memory: killed because the host ran short"},
		"a service that exits":         {"service", code(0), pb.Status_failed, "exited with code 0"},
		"a service that is killed":     {"service", killed, pb.Status_failed, "killed by signal SIGKILL"},
		"a service out of memory":      {"service", outOfMemory, pb.Status_failed, "out of memory: killed at its limit of 64 MiB"},
		"a service that ends unseen":   {"service", driver.Unseen(), pb.Status_running, ""}, // it restarts, whatever its policy
	} {
		t.Run(name, func(t *testing.T) {
			test(t, func(n *node) {
				noRestarts := block("restart", "attempts = 0", `mode = "fail"`)
				r := n.start(n.alloc(c.jobType, noRestarts, task("main", block("resources", "memory = 64"))))
				r.end("main", c.exit)
				r.wantState(c.state, c.cause)
			})
		})
	}
}

func TestWorkThatEndedWhileThereWasNoAgentHasItsResult(t *testing.T) {
	test(t, func(n *node) {
		r := n.start(n.alloc("batch", task("main")))
		next := r.restored()
		r.exit("main", 0)
		n.run(next).wantState(pb.Status_complete)
		n.wantCalls("start", "main#1")
	})
}

func TestWorkFailsAfterItsMaxRunDuration(t *testing.T) {
	test(t, func(n *node) {
		r := n.start(n.alloc("batch", `max_run_duration = "1h"`, task("main")))
		n.advance(30 * time.Minute)
		r = r.restartAgent()
		n.advance(30*time.Minute - 1)
		r.wantState(pb.Status_running)
		n.advance(1)
		r.wantState(pb.Status_failed, "ran longer than the max_run_duration of 1h")
	})
}

// wantRestartIn checks the time in the first task's status, which may have a quarter of jitter.
func (r *run) wantRestartIn(delay time.Duration) {
	r.node.t.Helper()
	status := r.status().Tasks[0]
	if got := pb.AsTime(status.RestartAt).Sub(pb.AsTime(status.Since)); got < delay || got > delay+delay/4 {
		r.node.t.Errorf("the task restarts in %s, want %s", got, delay)
	}
}

func TestCrashesCountUntilTheTaskHasStayedUp(t *testing.T) {
	test(t, func(n *node) {
		policy := block("restart", "attempts = 100", `delay = "1s"`, `interval = "1h"`)
		r := n.start(n.alloc("service", policy, task("main")))
		wantAfter := func(passed time.Duration, crashes uint32) {
			n.t.Helper()
			n.advance(passed)
			if status := r.status().Tasks[0]; status.Crashes != crashes || status.RestartAt != nil {
				n.t.Fatalf("after %s the task is %v, want %d crashes", passed, status, crashes)
			}
		}
		crash := func() {
			r.exit("main", 1)
			n.advance(time.Second + restartJitter)
		}

		crash()
		wantAfter(minSettleTime-time.Second, 1)
		crash()
		wantAfter(minSettleTime, 2) // It has lasted this long before.
		wantAfter(minSettleTime, 0)

		n.advance(time.Minute)
		crash()
		wantAfter(2*time.Minute, 3) // A task that crashes every minute or two is in a loop.
		wantAfter(streakGap, 0)
		crash()
		wantAfter(time.Second, 1)
	})
}
