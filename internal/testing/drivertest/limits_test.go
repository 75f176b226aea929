package drivertest

import (
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"muster/internal/testing/expect"
	"muster/internal/testing/rig"
	"muster/pb"
)

// readNumber returns the number in the first of the files that exists in dir.
func readNumber(t *testing.T, dir string, files ...string) int {
	t.Helper()
	for _, file := range files {
		if text, err := os.ReadFile(filepath.Join(dir, file)); err == nil {
			n, err := strconv.Atoi(strings.TrimSpace(string(text)))
			expect.NoError(t, err)
			return n
		}
	}
	t.Fatalf("%s has none of %v", dir, files)
	return 0
}

func oomScore(t *testing.T, pid int) int {
	return readNumber(t, fmt.Sprint("/proc/", pid), "oom_score_adj")
}

func testShares(t *testing.T, c *rig.Cluster, driver string) {
	j := runService(t, c, "",
		task{name: "light", driver: driver, settings: "resources {\ncpu = 500\n}", script: idleScript},
		task{name: "heavy", driver: driver, settings: "resources {\ncpu = 4000\n}", script: idleScript},
	)
	weights := map[string]int{}
	for _, task := range j.awaitRunning().Tasks {
		pid := int(task.Pid)
		weights[task.Name] = readNumber(t, rig.Cgroup(t, pid, "cpu"), "cpu.shares", "cpu.weight")

		limit := readNumber(t, rig.Cgroup(t, pid, "pids"), "pids.max")
		if table := readNumber(t, "/proc/sys/kernel", "pid_max"); limit < 500 || limit > table/4 {
			t.Errorf("a task may have %d of the host's %d processes", limit, table)
		}
	}
	if ratio := weights["heavy"] / weights["light"]; ratio < 4 {
		t.Errorf("the weights are %v", weights)
	}
	j.stop()
}

// The first child is forked at once, before anything could change its parent.
func testOOMScore(t *testing.T, c *rig.Cluster, driver string) {
	j := runService(t, c, "", task{driver: driver, script: "echo score $(cat /proc/self/oom_score_adj); " + idleScript})
	j.awaitLog("score 900")
	j.sh("cat /proc/self/oom_score_adj").Exits(0, "900")
	j.stop()
}

// startInCgroup starts a cluster of one node whose agent is in the group at dir.
func startInCgroup(t *testing.T, dir string, flags ...string) *rig.Cluster {
	c := rig.Empty(t)
	n := c.Next(flags...)
	n.StartThrough(fmt.Sprintf("echo $$ > %s/cgroup.procs; exec", dir))
	c.AwaitConnected(n)
	return c
}

func memoryCapacity(c *rig.Cluster) (mib uint32) {
	c.AwaitNodes("a node", func(nodes []*pb.Node) bool {
		mib = nodes[0].Info.GetCapacity().GetMemory()
		return true
	})
	return mib
}

// A cgroup stands in for a small host. Each task stays smaller than the agent.
func TestTasksAreKilledBeforeTheAgentWhenMemoryRunsOut(t *testing.T) {
	t.Parallel()
	host := rig.NewCgroup(t, "memory")
	rig.LimitMemory(t, host, 600)
	c := startInCgroup(t, host, "--memory", "")
	n := c.Nodes[0]
	if got := memoryCapacity(c); got != 400 {
		t.Errorf("of 600 MiB, the node offers %d", got)
	}

	keeper := n.Keeper()
	j := newJob(t, c, "service", "count = 60\nrestart {\ndelay = \"1h\"\n}", task{
		driver: rawExec, settings: "resources {\nmemory = 6\nmemory_max = 32\n}",
		script: awaitGo + "dd if=/dev/zero count=1 bs=12M | sleep 900",
	})
	j.submitDetached()
	allocs := c.AwaitRunning(j.name, 60)
	expect.Eventually(t, "all tasks to be ready", func() bool { return strings.Count(j.logs(), "ready") == len(allocs) })
	expect.Eventually(t, "the keeper's own score", func() bool { return oomScore(t, keeper) <= 0 })
	for _, a := range allocs {
		expect.NoError(t, syscall.Kill(pid(a), syscall.SIGUSR1))
	}

	// Before it kills, the kernel takes back the pages of the agent's program, which may then be too slow to answer.
	expect.Eventually(t, "a task to be killed", func() bool {
		return strings.Contains(c.Run("status", j.name, "--json").Stdout, killedByHost)
	})
	expect.Eventually(t, "the job to stop", func() bool { return c.Run("stop", j.name).Code == 0 })
	if !n.Agent.Running() || n.Keeper() != keeper {
		t.Error("the agent or its keeper has died")
	}
}

func TestAnUpgradeKeepsAllocsThatNoLongerFit(t *testing.T) {
	t.Parallel()
	c := rig.StartReleased(t, 1, "--memory", "")
	all := memoryCapacity(c)
	j := runService(t, c, "", task{driver: rawExec, settings: fmt.Sprintf("resources {\nmemory = %d\n}", all), script: idleScript})
	before := j.awaitRunning()

	c.Nodes[0].Upgrade()
	expect.Eventually(t, "memory to be kept back", func() bool { return memoryCapacity(c) <= all-256 })
	// Once the planner has found no room for this, it has seen the node as it is now.
	other := newJob(t, c, "service", "", task{driver: rawExec, script: idleScript}).submitDetached()
	expect.Eventually(t, "a wait for memory", func() bool { return strings.Contains(c.Run("why", other.name).Stdout, "MiB") })

	j.sh("true").Exits(0)
	if after := j.awaitRunning(); after.Id != before.Id || pid(after) != pid(before) {
		t.Errorf("%v has become %v", before, after)
	}
}

// A cgroup stands in for a host with a small process table.
func TestTasksCannotFillTheProcessTable(t *testing.T) {
	t.Parallel()
	const table = 800
	host := rig.NewCgroup(t, "pids")
	expect.NoError(t, os.WriteFile(filepath.Join(host, "pids.max"), []byte(strconv.Itoa(table)), 0))
	c := startInCgroup(t, host)

	// The inner shell ends at the first fork that fails.
	greedy := task{
		driver: rawExec,
		script: awaitGo + `sh -c 'for i in $(seq 200); do sleep 900 & done'; echo full; exec sleep 900`,
	}
	j := newJob(t, c, "service", "count = 9", greedy).submitDetached()
	allocs := c.AwaitRunning(j.name, 9)
	expect.Eventually(t, "all tasks to be ready", func() bool { return strings.Count(j.logs(), "ready") == len(allocs) })

	expect.NoError(t, syscall.Kill(pid(allocs[0]), syscall.SIGUSR1))
	j.awaitLog("full")
	first := rig.Cgroup(t, pid(allocs[0]), "pids")
	if used := readNumber(t, first, "pids.current"); used > table/8 {
		t.Errorf("one task has %d processes", used)
	}
	runBatch(t, c, "", task{driver: rawExec, script: "true | true"}).Exits(0)

	for _, a := range allocs[1:] {
		expect.NoError(t, syscall.Kill(pid(a), syscall.SIGUSR1))
	}
	expect.Eventually(t, "all tasks to meet a limit", func() bool { return strings.Count(j.logs(), "fork") >= len(allocs) })
	if used := readNumber(t, filepath.Dir(first), "pids.current"); used > table/2 {
		t.Errorf("all tasks have %d processes", used)
	}
	j.stop()
}

// The engine's containers are not in the agent's cgroup, whose limit may be as low as systemd's default for a unit.
func TestALimitOnTheAgentsProcessesDoesNotReachContainers(t *testing.T) {
	t.Parallel()
	unit := rig.NewCgroup(t, "pids")
	expect.NoError(t, os.WriteFile(filepath.Join(unit, "pids.max"), []byte("512"), 0))
	e := rig.NewEngine(t)
	e.Start()
	c := e.Cluster(0)
	n := c.Next()
	n.StartThrough(fmt.Sprintf("echo $$ > %s/cgroup.procs; exec", unit))
	c.AwaitConnected(n)

	runBatch(t, c, "", task{driver: docker, script: "for i in $(seq 100); do sleep 900 & done; echo $(echo forked)"}).Exits(0, "forked")
}
