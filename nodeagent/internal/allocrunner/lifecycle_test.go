package allocrunner

import (
	"fmt"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"google.golang.org/protobuf/types/known/durationpb"

	"muster/pb"
)

func lifecycle(hook string, sidecar bool) string {
	return block("lifecycle", fmt.Sprintf("hook = %q", hook), fmt.Sprintf("sidecar = %t", sidecar))
}

// wantStops checks which tasks the driver has been told to stop, in order.
func (n *node) wantStops(want ...string) {
	n.t.Helper()
	var got []string
	for _, call := range n.driver.Calls("stop") {
		got = append(got, strings.Fields(call)[1])
	}
	wantList(n.t, "the stopped tasks", got, want...)
}

func TestTasksStartInTheOrderOfTheirLifecycle(t *testing.T) {
	test(t, func(n *node) {
		r := n.start(n.alloc("batch",
			task("cleanup", lifecycle("poststop", false)),
			task("announce", lifecycle("poststart", false)),
			task("main"),
			task("init", lifecycle("prestart", false))))
		n.wantCalls("start", "init#1")

		r.exit("init", 0)
		n.wantCalls("start", "init#1", "main#1", "announce#1")

		r.exit("main", 0)
		n.wantCalls("start", "init#1", "main#1", "announce#1")
		r.exit("announce", 0)
		n.wantCalls("start", "init#1", "main#1", "announce#1", "cleanup#1")
		r.wantState(pb.Status_running)

		r.exit("cleanup", 0)
		r.wantState(pb.Status_complete)
	})
}

func TestTasksStopAsLeaderThenOthersThenSidecars(t *testing.T) {
	test(t, func(n *node) {
		n.driver.IgnoreStopSignal = true
		r := n.start(n.alloc("service",
			task("proxy", lifecycle("prestart", true)),
			task("follower"),
			task("leader", "leader = true")))

		r.stop()
		n.wantStops("leader")
		r.exit("leader", 0)
		n.wantStops("leader", "follower")
		r.exit("follower", 0)
		n.wantStops("leader", "follower", "proxy")
		r.exit("proxy", 0)
		r.wantState(pb.Status_stopped)
	})
}

func TestWorkIsCompleteWhenItsLeaderIs(t *testing.T) {
	test(t, func(n *node) {
		r := n.start(n.alloc("batch", task("follower"), task("leader", "leader = true")))
		r.exit("leader", 0)
		n.wantStops("follower")
		r.wantState(pb.Status_complete)
	})
}

func TestAFailedPrestartTaskSkipsTheMainOneButNotPoststop(t *testing.T) {
	test(t, func(n *node) {
		r := n.start(n.alloc("batch",
			block("restart", "attempts = 0", `mode = "fail"`),
			task("init", lifecycle("prestart", false)),
			task("main"),
			task("cleanup", lifecycle("poststop", false))))
		r.exit("init", 6)
		r.exit("cleanup", 0)
		n.wantCalls("start", "init#1", "cleanup#1")
		r.wantState(pb.Status_failed, "task init: exited with code 6")
	})
}

func TestPoststopDoesNotRunForAnAllocThatNeverStarted(t *testing.T) {
	test(t, func(n *node) {
		alloc := n.alloc("service", task("main"), task("cleanup", lifecycle("poststop", false)))
		alloc.Stopping = true
		n.start(alloc).wantState(pb.Status_stopped)
		n.wantCalls("start")
	})
}

func TestPoststopDoesNotRestartForEver(t *testing.T) {
	test(t, func(n *node) {
		r := n.start(n.alloc("service",
			block("restart", "attempts = 0", `mode = "delay"`),
			task("main"),
			task("cleanup", lifecycle("poststop", false))))
		r.stop()
		r.exit("cleanup", 1)
		r.wantState(pb.Status_failed, "task cleanup: exited with code 1")
	})
}

func TestAStopWithdrawsThenDelaysThenSignalsThenKills(t *testing.T) {
	test(t, func(n *node) {
		n.driver.IgnoreStopSignal = true
		n.agent.withdrawn = make(chan struct{})
		r := n.start(n.alloc("service",
			`shutdown_delay = "4s"`,
			block("service", `name = "web"`),
			task("main", `shutdown_delay = "3s"`, `kill_signal = "SIGQUIT"`, `kill_timeout = "10s"`)))

		r.stop()
		n.advance(time.Minute)
		n.wantStops()
		n.agent.locked(func() {
			if w := n.agent.withdrawals; len(w) != 1 || w[0].Services[0] != "web" {
				n.t.Errorf("the withdrawals are %v", w)
			}
		})

		close(n.agent.withdrawn)
		synctest.Wait()
		n.advance(7*time.Second - 1)
		n.wantStops()
		n.advance(1)
		n.wantCalls("stop", "main signal=3 timeout=10s")

		n.advance(10*time.Second - 1)
		r.wantState(pb.Status_running)
		n.advance(1)
		r.wantState(pb.Status_stopped)
	})
}

func TestTheGroupsShutdownDelayPassesOnce(t *testing.T) {
	test(t, func(n *node) {
		r := n.start(n.alloc("service", `shutdown_delay = "4s"`, task("follower"), task("leader", "leader = true")))
		r.stop()
		n.wantStops()
		n.advance(4 * time.Second)
		n.wantStops("leader", "follower")
	})
}

func TestAStopTakesTheLongerTimeoutOfTheNewVersion(t *testing.T) {
	test(t, func(n *node) {
		r := n.start(n.alloc("service", task("main", `kill_signal = "SIGTERM"`, `kill_timeout = "1s"`)))
		r.update(func(a *Alloc) {
			a.Stopping = true
			a.Grace = &pb.StopGrace{KillTimeouts: map[string]*durationpb.Duration{"main": durationpb.New(time.Minute)}}
		})
		n.wantCalls("stop", "main signal=15 timeout=1m0s")
	})
}

func TestWorkThatExitsCleanlyWhenStoppedHasNotSucceeded(t *testing.T) {
	test(t, func(n *node) {
		n.driver.IgnoreStopSignal = true
		r := n.start(n.alloc("batch", task("main")))
		r.stop()
		r.exit("main", 0)
		r.wantState(pb.Status_stopped)
	})
}
