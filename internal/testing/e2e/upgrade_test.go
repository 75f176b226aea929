package e2e

import (
	"fmt"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"muster/internal/testing/expect"
	"muster/internal/testing/rig"
	"muster/pb"
)

// These tests start nodes of the last release, built from the git history, beside nodes of this build.

// readsAVariable is a block for a task whose environment comes from the variable nomad/jobs/<job>.
const readsAVariable = `template {
destination = "local/env"
env = true
data = "{{ with nomadVar (print \"nomad/jobs/\" (env \"NOMAD_JOB_NAME\")) }}PASSWORD={{ .password }}{{ end }}"
}`

// storedKeys returns all that a node's etcd holds, as etcdctl prints it.
func storedKeys(t *testing.T, n *rig.Node) map[string]string {
	t.Helper()
	const script = `eval "$("$0" etcd-env)" && exec "$1" get --prefix /muster/`
	cmd := exec.Command("sh", "-c", script, rig.Binary(t), etcdctlProgram(t))
	cmd.Env = n.Command().Env
	lines := strings.Split(strings.TrimSpace(rig.Spawn(t, cmd).Wait().Exits(0).Stdout), "\n")
	stored := map[string]string{}
	for pair := range slices.Chunk(lines, 2) {
		stored[pair[0]] = pair[1]
	}
	return stored
}

// passLead restarts the leader, and returns the node that has taken over.
func passLead(c *rig.Cluster) *rig.Node {
	leader := c.Leader()
	leader.Stop()
	leader.Start()
	c.AwaitConnected(c.Nodes...)
	c.AwaitVoters(3)
	return c.Leader()
}

// upgrade follows the steps of the manual for one node.
func upgrade(t *testing.T, c *rig.Cluster, n *rig.Node) {
	t.Helper()
	keeper := n.Keeper()
	n.Upgrade()
	c.AwaitConnected(c.Nodes...)
	c.AwaitVoters(3)
	if program, _ := os.Readlink(fmt.Sprintf("/proc/%d/exe", keeper)); keeper != 0 && program != rig.Binary(t) {
		t.Errorf("the keeper of %s runs %q", n.Name, program)
	}
}

// livePids returns the pid of each running alloc of the jobs, by alloc.
func livePids(c *rig.Cluster, jobs ...string) map[string]int {
	pids := map[string]int{}
	for _, name := range jobs {
		for _, a := range rig.Running(c.Job(name)) {
			pids[a.Slot+" "+a.Id] = int(a.Tasks[0].Pid)
		}
	}
	return pids
}

func TestAClusterOfTheLastReleaseIsUpgradedNodeByNode(t *testing.T) {
	t.Parallel()
	c := rig.StartReleased(t, 3, "--host-volume", "data="+rig.TempDir(t))
	// Leaders offer the lead in a fixed order, so a node that has been handed it will be again.
	first := passLead(c)

	t.Log("the last release is given history, services, two rollouts, a long run and schedules")
	c.Run("var", "put", "nomad/jobs/web", "password=hunter2").Exits(0)
	tokenFor(c, "viewer", "--name", "dashboard")
	for _, edition := range []string{"1", "2"} {
		c.Submit(job{name: "web", script: "echo $PASSWORD; " + sleep + edition, count: 3, task: readsAVariable}.String()).Exits(0)
	}
	c.Run("tag", "web", "0", "first").Exits(0)
	c.Submit(job{name: "db", script: sleep, group: `volume "data" { source = "data" }`}.String()).Exits(0)
	c.Submit(job{name: "retired", script: sleep}.String()).Exits(0)
	c.Run("stop", "retired").Exits(0)
	runOnEveryNode(c, 3)

	// One rollout waits for its first new alloc to turn healthy, and the other for promotion.
	healthy := rig.TempDir(t)
	rolling := func(edition string) string {
		check := fmt.Sprintf("service {\ncheck {\ntype = \"script\"\ncommand = \"test\"\nargs = [\"-e\", %q]\ninterval = \"1s\"\ntimeout = \"1m\"\n}\n}",
			filepath.Join(healthy, edition))
		return job{name: "rolling", script: sleep + edition, count: 3, task: check}.String()
	}
	expect.NoError(t, os.WriteFile(filepath.Join(healthy, "1"), nil, 0o644))
	c.Submit(rolling("1")).Exits(0)
	c.Submit(rolling("2"), "--detach").Exits(0)
	c.AwaitJob("rolling", "its first new alloc", func(s *pb.JobStatus) bool {
		return slices.ContainsFunc(rig.Running(s), func(a *pb.Alloc) bool { return a.Version == 1 })
	})
	c.Submit(job{name: "canary", script: sleep + "1", count: 2, update: "canary = 1"}.String()).Exits(0)
	c.Submit(job{name: "canary", script: sleep + "2", count: 2, update: "canary = 1"}.String()).Exits(4)

	wait, open := gate(t)
	c.Submit(batch{name: "long", script: "echo before; " + wait + "; echo after; exit 7"}.String(), "--detach").Exits(0)
	long := awaitRuns(t, c, "long", 1, pb.Run_running)[0]
	c.AwaitRunning("long", 1)
	schedules := startEverySecondJobs(t, c)
	schedules.awaitNextRun()

	jobs := []string{"web", "db", "everywhere", "rolling", "canary", "long"}
	pids := livePids(c, jobs...)
	stored := storedKeys(t, first)
	undisturbed := func() {
		t.Helper()
		schedules.awaitNextRun()
		samePids(t, pids, livePids(c, jobs...))
	}

	t.Log("the lead passes to the first upgraded node, back to an old one, and on with the upgrade")
	upgrade(t, c, first)
	expect.Eventually(t, "the upgraded node to lead", func() bool { return c.Leader() == first || passLead(c) == first })
	undisturbed()
	expect.Eventually(t, "an old node to lead", func() bool { return passLead(c) != first })
	undisturbed()
	for _, n := range c.Nodes {
		if n != first {
			upgrade(t, c, n)
			undisturbed()
		}
	}

	t.Log("every key is still there, and those that nothing has had cause to write are as they were")
	var (
		passing = regexp.MustCompile(`^/muster/((allocs|slots|events/jobs)/default/(quick|slow)|events/nodes)/`)
		fixed   = regexp.MustCompile(`^/muster/(cluster|settings|(jobs|versions|vars|tokens|events)/.*|allocs/.*/placed)$`)
	)
	expect.Eventually(t, "the new format", func() bool { return storedKeys(t, first)["/muster/format"] == "2" })
	now := storedKeys(t, first)
	for _, key := range slices.Sorted(maps.Keys(stored)) {
		value, kept := now[key]
		switch {
		case passing.MatchString(key):
		case !kept:
			t.Errorf("%s is gone", key)
		case fixed.MatchString(key) && value != stored[key]:
			t.Errorf("%s was %s, and is %s", key, stored[key], value)
		}
	}
	c.Run("var", "get", "nomad/jobs/web").Exits(0, "hunter2")
	c.Run("logs", "web").Exits(0, "hunter2")

	t.Log("what was under way ends as it would have")
	for _, r := range schedules.checkRuns() {
		t.Errorf("no task was killed, and yet: %v", r)
	}
	open()
	if result := awaitRuns(t, c, "long", 1, pb.Run_failed)[0].Results[0]; result.GetExitCode() != 7 {
		t.Errorf("the run ended with %v", result)
	}
	c.Run("logs", long.Id, "--raw").Exits(0, "before\nafter\n")
	expect.NoError(t, os.WriteFile(filepath.Join(healthy, "2"), nil, 0o644))
	c.AwaitJob("rolling", "the end of its rollout", func(s *pb.JobStatus) bool {
		return s.Deployment.GetState() == pb.Deployment_succeeded
	})
	c.Run("promote", "canary").Exits(0)
	c.Run("revert", "web", "first").Exits(0)
	c.Run("start", "retired").Exits(0)
	c.Run("node", "remove", c.AwaitRunning("db", 1)[0].NodeName, "--force").Exits(1, "the host volume data")
}
