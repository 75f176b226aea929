package e2e

import (
	"maps"
	"path/filepath"
	"slices"
	"syscall"
	"testing"

	"github.com/google/go-cmp/cmp"

	"muster/internal/testing/expect"
	"muster/internal/testing/rig"
	"muster/pb"
)

func TestAServiceOutlivesItsTasksItsLeaderAndItsCluster(t *testing.T) {
	t.Parallel()
	c := rig.Start(t, 3)
	web := rig.File(t, "web.hcl", job{name: "web", script: sleep, count: 6}.String())
	c.Nodes[2].Run("run", web).Exits(0, "6 allocs healthy")
	allocs := c.AwaitRunning("web", 6)
	perNode := map[string]int{}
	for _, a := range allocs {
		perNode[a.NodeName]++
	}
	if diff := cmp.Diff(map[string]int{"a": 2, "b": 2, "c": 2}, perNode); diff != "" {
		t.Errorf("the replicas are not spread (-want +got):\n%s", diff)
	}

	t.Log("a task that is killed restarts")
	victim := allocs[0]
	expect.NoError(t, syscall.Kill(int(victim.Tasks[0].Pid), syscall.SIGKILL))
	allocs = rig.Running(c.AwaitJob("web", "the restart", func(s *pb.JobStatus) bool {
		return len(rig.Running(s)) == 6 && s.Allocs[0].Id == victim.Id && s.Allocs[0].Tasks[0].Restarts == 1
	}))
	c.Run("alloc", "status", victim.Id[:8]).Exits(0, "killed by signal SIGKILL", victim.NodeName)

	t.Log("the leader dies with its tasks")
	leader := c.Leader()
	survivors := rig.Pids(slices.DeleteFunc(allocs, func(a *pb.Alloc) bool { return a.NodeName == leader.Name }))
	leader.Crash()
	c.Submit(job{name: "late", script: sleep, count: 6}.String()).Exits(0, "6 allocs healthy")
	after := rig.Pids(rig.Running(c.AwaitJob("web", "the replacements", func(s *pb.JobStatus) bool {
		running := rig.Running(s)
		return len(running) == 6 && !slices.ContainsFunc(running, func(a *pb.Alloc) bool { return a.NodeName == leader.Name })
	})))
	maps.DeleteFunc(after, func(slot string, _ int) bool { return survivors[slot] == 0 })
	samePids(t, survivors, after)
	c.Run("status", "web").Exits(0, "2 unknown", "node "+leader.Name+" is silent")

	t.Log("the whole cluster restarts")
	for _, n := range c.Nodes {
		n.Crash()
	}
	for _, n := range c.Nodes {
		n.Start()
	}
	c.AwaitConnected(c.Nodes...)
	for _, name := range []string{"web", "late"} {
		c.AwaitJob(name, "six live processes", func(s *pb.JobStatus) bool {
			running := rig.Running(s)
			return len(running) == 6 && !slices.ContainsFunc(running, func(a *pb.Alloc) bool {
				return !rig.Alive(int(a.Tasks[0].Pid))
			})
		})
	}
}

func TestWithoutQuorumCommandsFailAndTasksRun(t *testing.T) {
	t.Parallel()
	c := rig.Start(t, 3)
	c.Submit(job{name: "web", script: sleep, count: 3}.String()).Exits(0)
	pids := rig.Pids(c.AwaitRunning("web", 3))

	c.Nodes[1].Agent.Kill()
	c.Nodes[2].Agent.Kill()
	c.Run("status").Exits(1, "no quorum", "Tasks keep running")
	c.Submit(job{name: "other", script: sleep}.String()).Exits(1, "no quorum")

	c.Nodes[1].Start()
	c.Nodes[2].Start()
	c.AwaitConnected(c.Nodes...)
	samePids(t, pids, rig.Pids(c.AwaitRunning("web", 3)))
	c.Run("status", "other").Exits(1, `there is no job "other"`)
}

func TestWorkIsDeliveredWhileLeadershipFlaps(t *testing.T) {
	t.Parallel()
	c := rig.Start(t, 3)
	starts := filepath.Join(rig.TempDir(t), "starts")
	names := []string{"one", "two", "three", "four"}
	for _, name := range names {
		leader := c.Leader()
		c.Submit(job{
			name:   name,
			script: "echo $NOMAD_ALLOC_NAME >> " + starts + "; " + sleep,
			count:  3,
		}.String(), "--detach").Exits(0)
		leader.Stop()
		leader.Start()
		c.AwaitConnected(c.Nodes...)
	}
	for _, name := range names {
		c.AwaitRunning(name, 3)
	}
	expect.Eventually(t, "twelve starts", func() bool { return len(linesIn(starts)) >= 12 })
	if lines := linesIn(starts); len(lines) != 12 {
		t.Errorf("want each task started once, got %q", lines)
	}
}

func TestARebootedNodeStartsNothingThatHasBeenReplaced(t *testing.T) {
	t.Parallel()
	c := rig.Start(t, 1)
	worker := c.Add("--join", c.Token("--role", "worker"), "--node-timeout", "1s")
	journal := filepath.Join(rig.TempDir(t), "journal")
	c.Run("node", "cordon", c.Nodes[0].Name).Exits(0)
	c.Submit(job{
		name:   "web",
		count:  8,
		script: "echo $NODE >> " + journal + "; " + sleep,
		task:   `env { NODE = "${node.unique.name}" }`,
	}.String()).Exits(0)
	c.Run("node", "undrain", c.Nodes[0].Name).Exits(0)
	expect.Eventually(t, "the first starts", func() bool { return len(linesIn(journal)) == 8 })

	worker.Crash()
	c.AwaitJob("web", "the replacements", func(s *pb.JobStatus) bool {
		return s.Job.AllocsRunning == 8 && s.Job.AllocsUnknown == 8
	})
	worker.Start()
	c.AwaitJob("web", "the originals to have ended", func(s *pb.JobStatus) bool { return s.Job.AllocsLive == 8 })
	for _, a := range c.Job("web").Allocs {
		if a.NodeName != worker.Name {
			continue
		}
		if a.State != pb.Alloc_stopped || a.Tasks[0].Restarts > 0 {
			t.Errorf("%s on the rebooted node is %s, after %d restarts", a.Slot, a.State, a.Tasks[0].Restarts)
		}
	}
	if slices.Contains(linesIn(journal)[8:], worker.Name) {
		t.Errorf("the tasks started on %q", linesIn(journal))
	}
}
