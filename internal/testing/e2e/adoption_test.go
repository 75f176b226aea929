package e2e

import (
	"errors"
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

// wantCounterOutput checks that a job's output is 1, 2, 3 and so on, to at least n.
func wantCounterOutput(t *testing.T, c *rig.Cluster, name string, n int) {
	t.Helper()
	var lines []string
	expect.Eventually(t, fmt.Sprint("line ", n), func() bool {
		lines = strings.Fields(c.Run("logs", name, "--raw").Exits(0).Stdout)
		return len(lines) >= n
	})
	for i, line := range lines {
		if line != strconv.Itoa(i+1) {
			t.Fatalf("line %d of the output is %q", i+1, line)
		}
	}
}

// counterScript returns a script that prints numbers, and also adds them to a file to show how far it has got.
func counterScript(file string) string {
	return "for i in $(seq 50000); do echo $i; echo $i >> " + file + "; sleep 0.01; done"
}

// awaitMoreLines waits until a file has grown by 20 lines, and returns the number of lines that it waited for.
func awaitMoreLines(t *testing.T, file string) int {
	t.Helper()
	n := len(linesIn(file)) + 20
	expect.Eventually(t, "the task to go on", func() bool { return len(linesIn(file)) >= n })
	return n
}

func TestARestartedAgentAdoptsItsTasks(t *testing.T) {
	t.Parallel()
	c := rig.Start(t, 1)
	dir := rig.TempDir(t)
	c.Submit(job{
		name:   "web",
		script: escapingChildren(dir+"/pids") + counterScript(dir+"/count"),
		task:   `kill_timeout = "200ms"`,
	}.String()).Exits(0)
	pids := rig.Pids(c.AwaitRunning("web", 1))
	children := awaitChildren(t, dir+"/pids")

	node := c.Nodes[0]
	node.Agent.Kill()
	n := awaitMoreLines(t, dir+"/count")
	node.Start()
	c.AwaitConnected(node)
	samePids(t, pids, rig.Pids(c.AwaitRunning("web", 1)))
	wantCounterOutput(t, c, "web", n)

	c.Run("stop", "web").Exits(0, "stopped")
	allGone(t, pids)
	allGone(t, children)
}

func TestANewKeeperAdoptsATaskThatHoldsAPort(t *testing.T) {
	t.Parallel()
	c := rig.Start(t, 1)
	node := c.Nodes[0]
	count := rig.TempDir(t) + "/count"
	web := job{name: "web", group: "network {\nport \"http\" { static = 8080 }\n}", task: `env { ANSWER = "first" }`}
	c.Submit(web.with(rig.ServerConfig(t))).Exits(0)
	c.Submit(job{name: "count", script: counterScript(count)}.String()).Exits(0)
	pids := rig.Pids(c.AwaitRunning("web", 1))

	for _, withAgent := range []bool{false, true} {
		old := node.Keeper()
		if withAgent {
			node.Agent.Kill()
		}
		expect.NoError(t, syscall.Kill(old, syscall.SIGKILL))
		n := awaitMoreLines(t, count)
		if withAgent {
			node.Start()
		}
		expect.Eventually(t, "a new keeper", func() bool { return node.Keeper() != 0 && node.Keeper() != old })
		c.AwaitConnected(node)
		wantCounterOutput(t, c, "count", n)
		samePids(t, pids, rig.Pids(c.AwaitRunning("web", 1)))
	}

	// The next copy can have the port only if the adopted one has been ended first.
	web.task = `env { ANSWER = "second" }`
	c.Submit(web.with(rig.ServerConfig(t))).Exits(0)
	allGone(t, pids)
	expect.Eventually(t, "the second copy's answer", func() bool { return answerAt(node.Host+":8080") == "second" })
	if task := c.AwaitRunning("web", 1)[0].Tasks[0]; task.Restarts > 0 {
		t.Errorf("the second copy failed at first: %s", task.Cause)
	}
}

func TestReplacingTheBinaryNodeByNodeRestartsNoTask(t *testing.T) {
	t.Parallel()
	c := rig.Start(t, 3)
	wait, open := gate(t)
	pids := runOnEveryNode(c, 3)
	c.Submit(batch{name: "slow", script: "echo before; " + wait + "; echo after; exit 7"}.String(), "--detach").Exits(0)
	run := awaitRuns(t, c, "slow", 1, pb.Run_running)[0]
	c.AwaitRunning("slow", 1)

	next := filepath.Join(rig.TempDir(t), "muster")
	program, err := os.ReadFile(rig.Binary(t))
	expect.NoError(t, errors.Join(err, os.WriteFile(next, program, 0o755)))
	for _, n := range c.Nodes {
		keeper := n.Keeper()
		n.Stop()
		n.Program = next
		expect.Eventually(t, "the new program to be closed", func() bool { return canExec(next) })
		n.Start()
		c.AwaitConnected(n)
		c.AwaitVoters(3)
		if runs, _ := os.Readlink(fmt.Sprintf("/proc/%d/exe", keeper)); runs != next {
			t.Errorf("the keeper of %s runs %q", n.Name, runs)
		}
	}
	samePids(t, pids, rig.Pids(c.AwaitRunning("everywhere", 3)))
	open()
	if result := awaitRuns(t, c, "slow", 1, pb.Run_failed)[0].Results[0]; result.GetExitCode() != 7 {
		t.Errorf("the run ended with %v", result)
	}
	c.Run("logs", run.Id, "--raw").Exits(0, "before\nafter\n")
	for _, n := range c.Nodes {
		if log := n.Log(); strings.Contains(log, "level=WARN") || strings.Contains(log, "level=ERROR") {
			t.Errorf("all was well, and node %s said:\n%s", n.Name, log)
		}
	}
}

// canExec reports whether a program can be started. It cannot while a fork of another test still holds the
// file open for writing.
func canExec(program string) bool {
	p, err := os.StartProcess(program, []string{program, "version"}, &os.ProcAttr{})
	if err == nil {
		_, _ = p.Wait()
	}
	return err == nil
}
