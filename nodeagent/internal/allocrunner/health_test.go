package allocrunner

import (
	"fmt"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"muster/nodeagent/internal/driver"
	"muster/pb"
)

var healthyAfterTenSeconds = block("update", `min_healthy_time = "10s"`, `healthy_deadline = "1m"`)

// scriptCheck returns a service with a check that runs every second.
func scriptCheck(settings ...string) string {
	settings = append(settings, `name = "probe"`, `type = "script"`, `command = "probe"`, `interval = "1s"`, `timeout = "1s"`)
	return block("service", `name = "web"`, block("check", settings...))
}

// failChecks makes script checks fail for as long as the flag that it returns is set.
func (n *node) failChecks() *atomic.Bool {
	var failing atomic.Bool
	failing.Store(true)
	n.driver.OnExec = func(c driver.Command) int32 {
		if !failing.Load() {
			return 0
		}
		fmt.Fprint(c.Stdout, "not ready")
		return 2
	}
	return &failing
}

// runChecks lets each check run again. Checks go by the time of the bubble, and not by the runner's clock.
func runChecks() {
	time.Sleep(time.Second)
	synctest.Wait()
}

func TestAnAllocIsHealthyOnceItHasBeenUpWithoutABreak(t *testing.T) {
	test(t, func(n *node) {
		r := n.start(n.alloc("service", healthyAfterTenSeconds, restartAfterOneSecond, task("main")))
		n.advance(9 * time.Second)
		r.exit("main", 1)
		n.advance(2 * time.Second)

		n.advance(10*time.Second - 1)
		r.wantHealth(pb.Status_undecided)
		n.advance(1)
		r.wantHealth(pb.Status_healthy)

		// The verdict is on disk.
		if next := r.restored(); next.InitialStatus().GetHealth() != pb.Status_healthy {
			n.t.Errorf("the next agent begins with %v", next.InitialStatus())
		}
	})
}

func TestAnAllocMissesItsDeadlineAndMayStillRecover(t *testing.T) {
	test(t, func(n *node) {
		failing := n.failChecks()
		r := n.start(n.alloc("service", healthyAfterTenSeconds, task("main", scriptCheck())))
		n.advance(time.Minute - 1)
		r.wantHealth(pb.Status_undecided, `check "probe"`, "not ready")
		n.advance(1)
		r.wantHealth(pb.Status_unhealthy, "not healthy within the healthy_deadline of 1m", "not ready")

		failing.Store(false)
		runChecks()
		r.wantHealth(pb.Status_unhealthy)
		n.advance(10 * time.Second)
		r.wantHealth(pb.Status_healthy)
	})
}

func TestAFailingCheckRestartsItsTask(t *testing.T) {
	test(t, func(n *node) {
		n.failChecks()
		check := scriptCheck(block("check_restart", "limit = 2", `grace = "0s"`))
		r := n.start(n.alloc("service", restartAfterOneSecond, task("main", check), task("other")))
		for range 3 {
			runChecks()
		}
		n.wantStops("main")
		r.wantState(pb.Status_running, `task main: restarted because check "probe" failed`)
	})
}

func TestAnUpdateInPlaceKeepsTheVerdictUnlessTheChecksChange(t *testing.T) {
	test(t, func(n *node) {
		r := n.start(n.alloc("service", healthyAfterTenSeconds, task("main")))
		n.advance(10 * time.Second)
		moveTo := func(version uint32, next *Alloc) {
			r.update(func(a *Alloc) {
				a.Version = version
				a.Job = next.Job
				a.Group = next.Group
			})
		}

		moveTo(1, n.alloc("service", healthyAfterTenSeconds, task("main", block("service", `name = "web"`))))
		r.wantHealth(pb.Status_healthy)
		if status := r.status(); status.Version != 1 || len(status.Services) != 1 {
			n.t.Errorf("the status is %v", status)
		}

		moveTo(2, n.alloc("service", healthyAfterTenSeconds, task("main", scriptCheck())))
		r.wantHealth(pb.Status_undecided)
		n.advance(10 * time.Second)
		r.wantHealth(pb.Status_healthy)
		n.wantCalls("start", "main#1")
	})
}

// changeInput asks for a restart, as the watch on a task's templates does.
func (r *run) changeInput(task string) {
	r.loop.call(r.node.t.Context(), func() {
		r.restarts.request(r.group.task(task), restart{cause: "restarted for it", reason: "an input changed", planned: true})
	})
	synctest.Wait()
}

func TestARestartForAChangedInputWaitsForItsGrant(t *testing.T) {
	test(t, func(n *node) {
		noRestarts := block("restart", "attempts = 0", `mode = "fail"`)
		r := n.start(n.alloc("service", healthyAfterTenSeconds, noRestarts, task("main")))
		n.advance(10 * time.Second)

		r.changeInput("main")
		n.advance(time.Hour)
		n.wantStops()
		if request := r.status().InputRestart; request.GetNumber() != 1 || request.GetCause() != "an input changed" {
			n.t.Fatalf("it asks with %v", request)
		}

		r.update(func(a *Alloc) { a.RestartGranted = 1 })
		n.wantCalls("start", "main#1", "main#2")
		r.wantHealth(pb.Status_undecided)
		if request := r.status().InputRestart; !request.Recovering || request.Cause != "" {
			n.t.Errorf("after the restart it says %v", request)
		}

		n.advance(10 * time.Second)
		r.wantHealth(pb.Status_healthy)
		if r.status().InputRestart.Recovering {
			n.t.Error("it is healthy, and still recovering")
		}
	})
}

func TestBatchWorkRestartsForAChangedInputAtOnce(t *testing.T) {
	test(t, func(n *node) {
		n.start(n.alloc("batch", task("main"))).changeInput("main")
		n.wantCalls("start", "main#1", "main#2")
	})
}
