package allocrunner

import (
	"testing"
	"testing/synctest"
	"time"

	"muster/pb"
)

// prepareShutdown returns a function that shuts the host down under a runner. It must be called before that is made.
func (n *node) prepareShutdown() func(*run) <-chan struct{} {
	shutdown := make(chan struct{})
	n.config.Shutdown = shutdown
	return func(r *run) <-chan struct{} {
		close(shutdown)
		stopped, _ := r.Shutdown()
		synctest.Wait()
		return stopped
	}
}

// boot ends the agent of a host that is going down, and starts one on a host that is not.
func (r *run) boot() *run {
	next := r.restored()
	r.node.config.Shutdown = nil
	return r.node.run(next)
}

func TestAShutdownKeepsTheDelaysAndTheOrderOfAStop(t *testing.T) {
	test(t, func(n *node) {
		shutDown := n.prepareShutdown()
		n.driver.IgnoreStopSignal = true
		r := n.start(n.alloc("service", `shutdown_delay = "10s"`, block("restart", "attempts = 0", `mode = "fail"`),
			task("proxy", lifecycle("prestart", true)),
			task("main", `shutdown_delay = "3s"`, `kill_signal = "SIGHUP"`, `kill_timeout = "20s"`),
			task("cleanup", lifecycle("poststop", false)),
		))

		stopped := shutDown(r)
		n.advance(13*time.Second - 1)
		n.wantCalls("stop")
		n.advance(1)
		n.wantCalls("stop", "main signal=1 timeout=20s")
		n.advance(20 * time.Second)
		n.wantCalls("stop", "main signal=1 timeout=20s", "proxy signal=2 timeout=5s")
		n.advance(5 * time.Second)
		<-stopped
		r.wantState(pb.Status_pending, shutdownCause)
		n.wantCalls("start", "proxy#1", "main#1")

		r.boot().wantState(pb.Status_running)
		n.wantCalls("start", "proxy#1", "main#1", "proxy#2", "main#2")
	})
}

func TestACleanExitAtAShutdownIsNoSuccessForTheNextAgent(t *testing.T) {
	test(t, func(n *node) {
		shutDown := n.prepareShutdown()
		n.driver.IgnoreStopSignal = true
		r := n.start(n.alloc("batch", task("main")))
		shutDown(r)

		next := r.restored()
		n.config.Shutdown = nil
		n.driver.Exit(r.key("main"), &pb.Exit{How: &pb.Exit_Code{}})
		n.run(next).wantState(pb.Status_lost, shutdownCause)
		n.wantCalls("start", "main#1")
	})
}

func TestAFailureDuringAShutdownIsPutDownToIt(t *testing.T) {
	for jobType, want := range map[string]pb.Status_State{"service": pb.Status_pending, "batch": pb.Status_lost} {
		test(t, func(n *node) {
			shutDown := n.prepareShutdown()
			r := n.start(n.alloc(jobType, block("restart", "attempts = 0", `mode = "fail"`), task("main", `shutdown_delay = "1m"`)))
			stopped := shutDown(r)
			r.exit("main", 1)
			<-stopped
			r.wantState(want, shutdownCause)
		})
	}
}

func TestAnAllocThatComesDuringAShutdownIsNeitherClaimedNorStarted(t *testing.T) {
	test(t, func(n *node) {
		shutdown := make(chan struct{})
		close(shutdown)
		n.config.Shutdown = shutdown
		alloc := n.alloc("batch", task("main"))
		alloc.Placed.Claim, alloc.Claimed = true, false
		if r := n.start(alloc); r.status().GetClaimed() {
			n.t.Error("it was claimed")
		}
		n.wantCalls("start")
	})
}
