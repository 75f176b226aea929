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
	for name, fault := range map[string]func(*scene) (heal func()){
		"cut off": func(s *scene) func() { return s.Isolate(s.victim) },
		"unheard": func(s *scene) func() { return s.Drop([]*rig.Node{s.victim}, s.Others(s.victim)) },
		"frozen": func(s *scene) func() {
			s.victim.Agent.Signal(syscall.SIGSTOP)
			return func() { s.victim.Agent.Signal(syscall.SIGCONT) }
		},
		"killed": func(s *scene) func() {
			s.victim.Agent.Kill()
			return s.victim.Start
		},
	} {
		t.Run(name, func(t *testing.T) {
			s := newScene(t, 2)
			s.witness = s.Nodes[0]
			// The limit is past the node's timeout, so a leader that did not wait would be caught.
			scripts := []string{idle, "trap '' TERM INT; " + idle, "sleep 3600 & wait"}
			original := s.place(job{name: "db", disconnect: `stop_on_client_after = "8s"`, scripts: scripts})["db"]

			heal := fault(s)
			s.awaitStart("db", 2*len(scripts))
			s.neverOverlapped("db")
			replacements := s.starts("db")[len(scripts):]
			s.awaitOnly("db", replacements...)

			heal()
			s.awaitNode(s.victim, pb.NodeRecord_ready)
			expect.Contains(t, s.awaitAlloc(original, pb.Alloc_stopped).Cause, "stop_on_client_after")
			s.awaitOnly("db", replacements...)
			s.startedTimes("db", 2*len(scripts))
		})
	}
}

func TestATaskThatDiedWhileItsAgentWasFrozenDoesNotWin(t *testing.T) {
	s := newScene(t, 2)
	s.witness = s.Nodes[0]
	original := s.place(job{name: "web", disconnect: patient("keep_original"), restart: "attempts = 0"})["web"]

	s.victim.Agent.Signal(syscall.SIGSTOP)
	expect.NoError(t, syscall.Kill(original.pid, syscall.SIGKILL))
	replacement := s.awaitStart("web", 2)
	s.awaitAlloc(replacement, pb.Alloc_running)
	s.victim.Agent.Signal(syscall.SIGCONT)

	s.awaitAlloc(original, pb.Alloc_failed)
	s.awaitSurvivor("web", replacement)
}

func TestACutOffNodeLooksAfterItself(t *testing.T) {
	s := newScene(t, 3)
	originals := s.place(
		job{name: "web", disconnect: irreplaceable},
		job{name: "tethered", disconnect: `stop_on_client_after = "1h"`},
		job{name: "good", kind: "batch", disconnect: irreplaceable, scripts: []string{until("finish") + "; echo all done"}},
		job{name: "bad", kind: "batch", disconnect: irreplaceable, scripts: []string{until("finish") + "; exit 7"}, restart: "attempts = 1", group: noRetry},
		job{name: "interrupted", kind: "batch", disconnect: irreplaceable, restart: "attempts = 3"},
	)

	heal := s.Isolate(s.victim)
	s.awaitAlloc(originals["good"], pb.Alloc_unknown)
	s.signal("finish")
	s.awaitStart("bad", 2)
	s.awaitOnly("good")
	s.awaitOnly("bad")
	expect.NoError(t, syscall.Kill(originals["web"].pid, syscall.SIGKILL))
	s.awaitStart("web", 2)
	s.awaitRun("good", pb.Run_running)

	rebooted := time.Now()
	s.victim.Reboot()
	revived := s.awaitStart("web", 3)
	if waited := time.Since(rebooted); waited < grace {
		t.Errorf("the node waited only %s for a leader", waited)
	}

	heal()
	s.awaitSurvivor("web", revived)
	if revived.alloc != originals["web"].alloc {
		t.Errorf("%+v is not of the original alloc", revived)
	}
	expect.Contains(t, s.awaitRun("good", pb.Run_succeeded).Results[0].Output, "all done")
	if result := s.awaitRun("bad", pb.Run_failed).Results[0]; result.GetExitCode() != 7 || result.Attempts != 2 {
		t.Errorf("want exit code 7 after 2 attempts, got %s", result)
	}
	s.awaitRun("interrupted", pb.Run_lost)
	s.startedTimes("good", 1)
	s.startedTimes("interrupted", 1)
	if next := s.awaitStart("tethered", 2); next.alloc == originals["tethered"].alloc {
		t.Errorf("the node started a tethered task without the leader: %+v", next)
	}
}

func TestANodeThatShutsDownCleanlyGetsALongerGrace(t *testing.T) {
	s := newScene(t, 3)
	original := s.place(job{name: "web", disconnect: patient("keep_original")})["web"]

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
