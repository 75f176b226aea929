package chaos

import (
	"syscall"
	"testing"
	"time"

	"muster/internal/testing/expect"
	"muster/internal/testing/rig"
	"muster/pb"
)

// grace is how long a node waits for a leader after a reboot, and the leader for a node that said goodbye.
const grace = 30 * time.Second

func TestTetheredTasksAreDeadBeforeTheirReplacementsStart(t *testing.T) {
	for name, fault := range map[string]func(*scenario) (heal func()){
		"cut off":                 func(s *scenario) func() { return s.Isolate(s.victim) },
		"its packets are dropped": func(s *scenario) func() { return s.Drop([]*rig.Node{s.victim}, s.Others(s.victim)) },
		"frozen": func(s *scenario) func() {
			s.victim.Agent.Signal(syscall.SIGSTOP)
			return func() { s.victim.Agent.Signal(syscall.SIGCONT) }
		},
		"killed": func(s *scenario) func() {
			s.victim.Agent.Kill()
			return s.victim.Start
		},
	} {
		t.Run(name, func(t *testing.T) {
			s := newScenario(t, 2)
			s.observer = s.Nodes[0]
			// The limit is past the node's timeout, so a leader that did not wait would be caught.
			scripts := []string{idle, "trap '' TERM INT; " + idle, "sleep 3600 & wait"}
			original := s.placeOnVictim(job{name: "db", disconnect: `stop_on_client_after = "8s"`, scripts: scripts})["db"]

			heal := fault(s)
			s.awaitStart("db", 2*len(scripts))
			s.wantNoOverlap("db")
			replacements := s.starts("db")[len(scripts):]
			s.awaitOnly("db", replacements...)

			heal()
			s.awaitNode(s.victim, pb.NodeRecord_ready)
			expect.Contains(t, s.awaitAlloc(original, pb.Alloc_stopped).Cause, "stop_on_client_after")
			s.awaitOnly("db", replacements...)
			s.wantStarts("db", 2*len(scripts))
		})
	}
}

func TestATaskThatDiedWhileItsAgentWasFrozenDoesNotWin(t *testing.T) {
	s := newScenario(t, 2)
	s.observer = s.Nodes[0]
	original := s.placeOnVictim(job{name: "web", disconnect: lostAfterAnHour("keep_original"), restart: "attempts = 0"})["web"]

	s.victim.Agent.Signal(syscall.SIGSTOP)
	expect.NoError(t, syscall.Kill(original.pid, syscall.SIGKILL))
	replacement := s.awaitStart("web", 2)
	s.awaitAlloc(replacement, pb.Alloc_running)
	s.victim.Agent.Signal(syscall.SIGCONT)

	s.awaitAlloc(original, pb.Alloc_failed)
	s.awaitSurvivor("web", replacement)
}

func TestACutOffNodeRestartsTasksAndKeepsResults(t *testing.T) {
	s := newScenario(t, 3)
	originals := s.placeOnVictim(
		job{name: "web", disconnect: neverReplaced},
		job{name: "tethered", disconnect: `stop_on_client_after = "1h"`},
		job{name: "good", kind: "batch", disconnect: neverReplaced, scripts: []string{waitForFile("finish") + "; echo all done"}},
		job{
			name:       "bad",
			kind:       "batch",
			disconnect: neverReplaced,
			scripts:    []string{waitForFile("finish") + "; exit 7"},
			restart:    "attempts = 1",
			group:      noRetry,
		},
		job{name: "interrupted", kind: "batch", disconnect: neverReplaced, restart: "attempts = 3"},
	)

	heal := s.Isolate(s.victim)
	s.awaitAlloc(originals["good"], pb.Alloc_unknown)
	s.createFile("finish")
	s.awaitStart("bad", 2)
	s.awaitOnly("good")
	s.awaitOnly("bad")
	expect.NoError(t, syscall.Kill(originals["web"].pid, syscall.SIGKILL))
	s.awaitStart("web", 2)
	s.awaitRun("good", pb.Run_running)

	rebooted := time.Now()
	s.victim.Reboot()
	restarted := s.awaitStart("web", 3)
	if waited := time.Since(rebooted); waited < grace {
		t.Errorf("the node waited only %s for a leader", waited)
	}

	heal()
	s.awaitSurvivor("web", restarted)
	if restarted.alloc != originals["web"].alloc {
		t.Errorf("%+v is not of the original alloc", restarted)
	}
	expect.Contains(t, s.awaitRun("good", pb.Run_succeeded).Results[0].Output, "all done")
	if result := s.awaitRun("bad", pb.Run_failed).Results[0]; result.GetExitCode() != 7 || result.Attempts != 2 {
		t.Errorf("want exit code 7 after 2 attempts, got %s", result)
	}
	s.awaitRun("interrupted", pb.Run_lost)
	s.wantStarts("good", 1)
	s.wantStarts("interrupted", 1)
	if next := s.awaitStart("tethered", 2); next.alloc == originals["tethered"].alloc {
		t.Errorf("the node started a tethered task without the leader: %+v", next)
	}
}

func TestANodeThatShutsDownCleanlyGetsALongerGrace(t *testing.T) {
	s := newScenario(t, 3)
	original := s.placeOnVictim(job{name: "web", disconnect: lostAfterAnHour("keep_original")})["web"]

	left := time.Now()
	s.victim.Stop()
	expect.Contains(t, s.node(s.victim).Cause, "expected back")
	s.awaitStart("web", 2)
	if waited := time.Since(left); waited < grace {
		t.Errorf("the leader waited only %s for the node", waited)
	}
	expect.Contains(t, s.awaitNode(s.victim, pb.NodeRecord_disconnected).Cause, "did not come back")

	s.victim.Start()
	s.awaitSurvivor("web", original)
}
