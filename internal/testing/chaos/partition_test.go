package chaos

import (
	"fmt"
	"regexp"
	"slices"
	"syscall"
	"testing"
	"time"

	"muster/internal/testing/expect"
	"muster/internal/testing/rig"
	"muster/pb"
)

func TestOneCopyIsLeftWhenAPartitionHeals(t *testing.T) {
	s := newScenario(t, 3)
	prefers := func(weight int) string {
		return fmt.Sprintf("affinity {\nattribute = \"${node.unique.name}\"\nvalue = %q\nweight = %d\n}", s.victim.Name, weight)
	}
	contests := []struct {
		job
		winner int // 1 for the original, and 2 for the replacement
		why    string
	}{
		{job{name: "original", disconnect: lostAfterAnHour("keep_original")}, 1, "reconcile is keep_original"},
		{job{name: "replacement", disconnect: lostAfterAnHour("keep_replacement")}, 2, "reconcile is keep_replacement"},
		{job{name: "longest", disconnect: lostAfterAnHour("longest_running")}, 1, "reconcile is longest_running"},
		{job{name: "well-placed", disconnect: lostAfterAnHour("best_score"), group: prefers(100)}, 1, "reconcile is best_score"},
		{job{name: "ill-placed", disconnect: lostAfterAnHour("best_score"), group: prefers(-100)}, 2, "reconcile is best_score"},
	}
	updated := job{name: "updated", disconnect: lostAfterAnHour("keep_original")}
	specs := []job{
		updated,
		{name: "stopped", disconnect: lostAfterAnHour("keep_original")},
		{name: "pinned", disconnect: lostAfterAnHour("keep_replacement"), group: pinnedTo(s.victim)},
		{name: "single", disconnect: neverReplaced},
		{name: "released", disconnect: neverReplaced},
		{name: "died", disconnect: lostAfterAnHour("keep_original"), restart: "attempts = 0"},
		{name: "relay", disconnect: lostAfterAnHour("keep_replacement"), restart: "attempts = 0", group: quickReschedule},
		{
			name:       "backing-off",
			disconnect: lostAfterAnHour("keep_replacement"),
			restart:    "attempts = 0",
			group:      "reschedule {\ndelay = \"30m\"\n}",
		},
		{
			name:       "restarting",
			disconnect: lostAfterAnHour("keep_replacement"),
			scripts:    []string{idle},
			restart:    "attempts = 0\nmode = \"delay\"\ninterval = \"1h\"",
		},
	}
	for _, c := range contests {
		specs = append(specs, c.job)
	}
	originals := s.placeOnVictim(specs...)

	// The victim is cut off, and the jobs that allow it get a replacement.
	heal := s.Isolate(s.victim)
	s.awaitNode(s.victim, pb.NodeRecord_disconnected)
	s.run([]string{"node", "list"}, "disconnected")
	for _, original := range originals {
		s.awaitAlloc(original, pb.Alloc_unknown)
	}
	replacements := map[string]taskStart{}
	for name := range originals {
		if !slices.Contains([]string{"pinned", "single", "released"}, name) {
			replacements[name] = s.awaitStart(name, 2)
			s.awaitAlloc(replacements[name], pb.Alloc_running)
			s.awaitOnly(name, originals[name], replacements[name])
		}
	}

	// During the partition, copies die on both sides, and jobs change.
	for _, process := range []taskStart{
		originals["died"], replacements["relay"], replacements["backing-off"], replacements["restarting"],
	} {
		expect.NoError(t, syscall.Kill(process.pid, syscall.SIGKILL))
	}
	updated.edition++
	s.submit(updated)
	s.run([]string{"stop", "stopped", "--detach"})
	s.run([]string{"why", "single"}, "silent")
	s.wantStarts("released", 1)
	s.run([]string{"alloc", "stop", originals["released"].alloc})
	for name, n := range map[string]int{"updated": 3, "relay": 3, "released": 2} {
		replacements[name] = s.awaitStart(name, n)
		s.awaitAlloc(replacements[name], pb.Alloc_running)
	}
	s.awaitAlloc(replacements["backing-off"], pb.Alloc_failed)
	s.awaitAlloc(replacements["restarting"], pb.Alloc_pending)
	s.awaitOnly("stopped", originals["stopped"])
	if d := s.status("updated").Deployment; d.State != pb.Deployment_running {
		t.Errorf("with an old copy out of reach, the deployment is %s", d)
	}

	// The victim comes back, and each job is left with one copy, or none.
	heal()
	s.awaitNode(s.victim, pb.NodeRecord_ready)
	wantKept := func(name string, winner taskStart, why string) {
		t.Helper()
		s.awaitSurvivor(name, winner)
		s.run([]string{"alloc", "status", winner.alloc}, why)
		s.run([]string{"events", name}, why)
	}
	for _, c := range contests {
		wantKept(c.name, s.awaitStart(c.name, c.winner), c.why)
		s.run([]string{"alloc", "status", s.awaitStart(c.name, 3-c.winner).alloc}, "another copy was kept", c.why)
		s.wantStarts(c.name, 2)
	}
	wantKept("updated", replacements["updated"], "it runs the current version")
	s.awaitDeployed("updated")
	wantKept("relay", replacements["relay"], "reconcile is keep_replacement")
	wantKept("restarting", originals["restarting"], "it is running, and the other is not")
	s.awaitOnly("stopped")
	s.awaitAlloc(originals["stopped"], pb.Alloc_stopped)
	for _, name := range []string{"died", "released"} {
		s.awaitSurvivor(name, replacements[name])
		s.wantStarts(name, 2)
	}
	for name, starts := range map[string]int{"pinned": 1, "single": 1, "backing-off": 2} {
		s.awaitSurvivor(name, originals[name])
		s.awaitJob(name, "no replacement that waits", func(j *pb.JobStatus) bool { return len(j.Waiting) == 0 })
		s.wantStarts(name, starts)
	}

	// A copy that has come back is rolled like any other.
	next := contests[0].job
	next.edition++
	s.submit(next)
	s.awaitSurvivor(next.name, s.awaitStart(next.name, 3))
	s.awaitDeployed(next.name)
}

func TestAllocsAreLostAtTheirDeadlineAcrossAnElection(t *testing.T) {
	s := newScenario(t, 4)
	const brief = "lost_after = \"15s\"\n"
	originals := s.placeOnVictim(
		job{name: "web", disconnect: brief + `reconcile = "keep_original"`},
		job{name: "single", disconnect: brief + "replace = false"},
		job{name: "work", kind: "batch", disconnect: brief, scripts: []string{waitForFile("finish")}},
	)
	leader := s.Leader()
	s.observer = s.Others(leader, s.victim)[0]
	// The replacement must not go to the leader, which is about to be killed. If that restarted slowly,
	// it would count as a node that came back, and the cluster would choose between the copies then.
	s.run([]string{"node", "cordon", leader.Name})

	heal := s.Isolate(s.victim)
	cause := s.awaitAlloc(originals["web"], pb.Alloc_unknown).Cause
	deadline, err := time.Parse(time.RFC3339, regexp.MustCompile(`\d{4}-\S+`).FindString(cause))
	expect.NoError(t, err)
	replacement := s.awaitStart("web", 2)
	leader.Agent.Kill()
	await(t, "another leader", func() *pb.Node { return s.node(leader) }, func(n *pb.Node) bool { return !n.Leader })
	leader.Start()
	await(t, "the alloc to be lost", func() *pb.Alloc { return s.alloc(originals["web"]) }, func(a *pb.Alloc) bool {
		if a.State == pb.Alloc_unknown && a.Cause != cause {
			t.Fatalf("%q has become %q", cause, a.Cause)
		}
		return a.State == pb.Alloc_lost
	})
	if time.Now().Before(deadline) {
		t.Errorf("the alloc was lost before its deadline of %s", deadline)
	}
	s.awaitNode(s.victim, pb.NodeRecord_down)
	s.awaitAlloc(originals["single"], pb.Alloc_lost)
	s.awaitRun("work", pb.Run_lost)
	s.run([]string{"why", "single"}, "silent")
	s.awaitOnly("single", originals["single"])
	s.createFile("finish")
	s.awaitOnly("work")

	// A lost alloc stays lost, whatever the reconcile policy. Only a run's result still counts, however late it comes.
	heal()
	s.awaitNode(s.victim, pb.NodeRecord_ready)
	s.awaitSurvivor("web", replacement)
	s.awaitSurvivor("single", s.awaitStart("single", 2))
	s.wantNoOverlap("single")
	if run := s.awaitRun("work", pb.Run_succeeded); !run.Corrected {
		t.Errorf("the run does not say that it was corrected: %s", run)
	}
	s.wantStarts("work", 1)
}

func TestADrainWaitsForANodeThatReceivesNoPackets(t *testing.T) {
	s := newScenario(t, 3)
	web := job{name: "web", disconnect: lostAfterAnHour("keep_original")}
	originals := s.placeOnVictim(web, job{name: "moved", disconnect: lostAfterAnHour("keep_original")})

	heal := s.Drop(s.Others(s.victim), []*rig.Node{s.victim})
	s.awaitAlloc(originals["web"], pb.Alloc_unknown)
	s.awaitStart("web", 2)
	moved := s.awaitStart("moved", 2)
	s.awaitAlloc(moved, pb.Alloc_running)
	drain := rig.Spawn(t, s.observer.Command("node", "drain", s.victim.Name))
	await(t, "the drain", func() *pb.Node { return s.node(s.victim) }, func(n *pb.Node) bool { return n.Drain != nil })
	s.run([]string{"stop", "web", "--purge", "--detach"})
	s.submit(web)
	resubmitted := s.awaitStart("web", 3)
	s.awaitAlloc(resubmitted, pb.Alloc_running)
	s.awaitOnly("web", originals["web"], resubmitted)
	if j := s.status("web"); j.Job.AllocsLive != 1 || j.Job.AllocsUnknown != 0 {
		t.Errorf("the new job counts the allocs of the one that was purged: %s", j)
	}
	s.run([]string{"node", "status", s.victim.Name}, "disconnected", "silent")
	if !drain.Running() {
		t.Errorf("the drain did not wait for the node: %s", drain.Stdout())
	}

	heal()
	drain.Wait().Exits(0, "drained")
	s.awaitSurvivor("web", resubmitted)
	s.awaitSurvivor("moved", moved)
	s.run([]string{"alloc", "status", moved.alloc}, "its node is not being drained")
}

func TestNothingRestartsWhenOnlyTheLeadersPortIsBlocked(t *testing.T) {
	s := newScenario(t, 4)
	s.observer = s.Leader()
	const count = 8
	s.submit(job{name: "web", count: count, group: "spread {\nattribute = \"${node.unique.name}\"\n}"})
	s.awaitDeployed("web")
	s.awaitStart("web", count)
	before := s.starts("web")
	wantAllReady := func() {
		for _, n := range callUntilAnswered(s, "the nodes", listNodes).Nodes {
			if n.State != pb.NodeRecord_ready {
				t.Errorf("node %s is %s: %s", n.Name, n.State, n.Cause)
			}
		}
	}

	// One node is blocked later. If agents waited for TCP to retry, it would be back long after the others.
	others := s.Others(s.observer)
	healMost := s.BlockCalls(others[1:], s.observer)
	checkThroughout(t, 9*time.Second, wantAllReady)
	healLast := s.BlockCalls(others[:1], s.observer)
	checkThroughout(t, 16*time.Second, wantAllReady)
	healLast()
	healMost()
	// Work for every node shows that each has a session that works.
	s.submit(job{name: "everywhere", kind: "system"})
	expect.Eventually(t, "work on every node", func() bool {
		wantAllReady()
		return len(s.starts("everywhere")) == len(s.Nodes) || t.Failed()
	})
	s.awaitOnly("web", before...)
	s.wantStarts("web", count)
	expect.Contains(t, s.observer.Agent.Stderr(), "most nodes have fallen silent at once")
}
