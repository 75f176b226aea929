package e2e

import (
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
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
	c.Nodes[2].Run("run", rig.File(t, "web.hcl", job{name: "web", script: sleep, count: 6}.String())).Exits(0, "6 allocs healthy")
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
			return len(running) == 6 && !slices.ContainsFunc(running, func(a *pb.Alloc) bool { return !rig.Alive(int(a.Tasks[0].Pid)) })
		})
	}
}

func TestVotersAreOneThreeOrFive(t *testing.T) {
	t.Parallel()
	c := rig.Start(t, 1)
	for _, want := range []string{
		"learner voter", "voter voter voter", "learner voter voter voter",
		"voter voter voter voter voter", "standby voter voter voter voter voter",
	} {
		c.Add()
		c.AwaitNodes(want, func(nodes []*pb.Node) bool {
			var roles []string
			for _, n := range nodes {
				roles = append(roles, n.Role.String())
			}
			slices.Sort(roles)
			return strings.Join(roles, " ") == want
		})
	}
	// Even a standby takes commands, and runs tasks.
	standby := c.Nodes[5]
	standby.Run("run", "--name", "each", "--type", "system", "--", "sh", "-c", "echo here; "+sleep).Exits(0, "6 allocs healthy")
	standby.Run("logs", "each").Exits(0, "each[a] a | here", "each[f] f | here")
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
		c.Submit(job{name: name, script: "echo $NOMAD_ALLOC_NAME >> " + starts + "; " + sleep, count: 3}.String(), "--detach").Exits(0)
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

func TestDevShowsAServiceAndLeavesNothingBehind(t *testing.T) {
	t.Parallel()
	temp := rig.TempDir(t)
	inTemp := func(args ...string) *rig.Process {
		cmd := rig.Command(t, args...)
		cmd.Env = append(cmd.Env, "TMPDIR="+temp)
		return rig.Spawn(t, cmd)
	}
	dev := inTemp("dev", "--nodes", "3", "../../../examples/hello.hcl")
	expect.Eventually(t, "output from three nodes", func() bool {
		out := dev.Stdout()
		return strings.Contains(out, "| hello from node-1") && strings.Contains(out, "| hello from node-2") && strings.Contains(out, "| hello from node-3")
	})
	left := rig.Descendants(dev.Pid())
	if len(left) < 6 {
		t.Errorf("want three keepers and three tasks, found the processes %v", left)
	}
	var cgroups []string
	for _, pid := range left {
		cgroups = append(cgroups, cgroupsOf(pid)...)
	}

	dev.Signal(syscall.SIGINT)
	dev.Wait().Exits(0)
	expect.Eventually(t, "the end of every process", func() bool { return !slices.ContainsFunc(left, rig.Alive) })
	if files, _ := os.ReadDir(temp); len(files) > 0 {
		t.Errorf("files are left: %v", files)
	}
	for _, dir := range cgroups {
		if _, err := os.Stat(filepath.Dir(dir)); err == nil {
			t.Errorf("the cgroup %s is left", filepath.Dir(dir))
		}
	}
}
