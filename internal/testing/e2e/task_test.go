package e2e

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

// family is a script whose children try to get away: one leaves the session,
// one is orphaned, and all ignore the signal to stop. Each adds its pid to a file.
func family(pidFile string) string {
	child := fmt.Sprintf(`sh -c 'echo $$ >> %s; exec sleep 900'`, pidFile)
	return fmt.Sprintf("trap '' INT; %s & setsid %[1]s & (setsid %[1]s &); ", child)
}

func awaitFamily(t *testing.T, pidFile string) map[string]int {
	t.Helper()
	expect.Eventually(t, "three children", func() bool { return len(linesIn(pidFile)) == 3 })
	pids := map[string]int{}
	for i, line := range linesIn(pidFile) {
		pids[fmt.Sprint("child ", i)], _ = strconv.Atoi(line)
	}
	return pids
}

// countsUp checks that a job's output is 1, 2, 3 and so on, to at least n.
func countsUp(t *testing.T, c *rig.Cluster, name string, n int) {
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

// counter prints numbers, and also adds them to a file to show how far it is.
func counter(file string) string {
	return "for i in $(seq 50000); do echo $i; echo $i >> " + file + "; sleep 0.01; done"
}

func awaitMore(t *testing.T, file string) int {
	t.Helper()
	n := len(linesIn(file)) + 20
	expect.Eventually(t, "the task to go on", func() bool { return len(linesIn(file)) >= n })
	return n
}

func TestARestartedAgentAdoptsItsTasks(t *testing.T) {
	t.Parallel()
	c := rig.Start(t, 1)
	dir := rig.TempDir(t)
	c.Submit(job{name: "web", script: family(dir+"/pids") + counter(dir+"/count"), task: `kill_timeout = "200ms"`}.String()).Exits(0)
	pids, children := rig.Pids(c.AwaitRunning("web", 1)), awaitFamily(t, dir+"/pids")

	node := c.Nodes[0]
	node.Agent.Kill()
	n := awaitMore(t, dir+"/count")
	node.Start()
	c.AwaitConnected(node)
	samePids(t, pids, rig.Pids(c.AwaitRunning("web", 1)))
	countsUp(t, c, "web", n)

	c.Run("stop", "web").Exits(0, "stopped")
	allGone(t, pids)
	allGone(t, children)
}

func TestANewKeeperAdoptsATaskThatHoldsAPort(t *testing.T) {
	t.Parallel()
	c := rig.Start(t, 1)
	node, count := c.Nodes[0], rig.TempDir(t)+"/count"
	web := job{name: "web", group: "network {\nport \"http\" { static = 8080 }\n}", task: `env { ANSWER = "first" }`}
	c.Submit(web.with(rig.ServerConfig(t))).Exits(0)
	c.Submit(job{name: "count", script: counter(count)}.String()).Exits(0)
	pids := rig.Pids(c.AwaitRunning("web", 1))

	for _, withAgent := range []bool{false, true} {
		old := node.Keeper()
		if withAgent {
			node.Agent.Kill()
		}
		expect.NoError(t, syscall.Kill(old, syscall.SIGKILL))
		n := awaitMore(t, count)
		if withAgent {
			node.Start()
		}
		expect.Eventually(t, "a new keeper", func() bool { return node.Keeper() != 0 && node.Keeper() != old })
		c.AwaitConnected(node)
		countsUp(t, c, "count", n)
		samePids(t, pids, rig.Pids(c.AwaitRunning("web", 1)))
	}

	// The next copy can have the port only if the adopted one has been ended first.
	web.task = `env { ANSWER = "second" }`
	c.Submit(web.with(rig.ServerConfig(t))).Exits(0)
	allGone(t, pids)
	expect.Eventually(t, "the second copy's answer", func() bool { return get(node.Host+":8080") == "second" })
	if task := c.AwaitRunning("web", 1)[0].Tasks[0]; task.Restarts > 0 {
		t.Errorf("the second copy failed at first: %s", task.Cause)
	}
}

func TestTasksOfAGroupGetTheirEnvironmentAndTheirSignal(t *testing.T) {
	t.Parallel()
	c := rig.Start(t, 1, "--label", "rack=r7", "--datacenter", "oslo")
	c.Submit(`job "pair" {
  meta { team = "blue" }
  group "both" {
    update { min_healthy_time = "0s" }
    task "one" {
      driver      = "raw_exec"
      kill_signal = "SIGUSR1"
      env { WHERE = "${node.datacenter}/${meta.rack}/${attr.kernel.name}" }
      config {
        command = "sh"
        args = ["-c", <<-SH
          trap 'echo got USR1; exit' USR1
          echo "$WHERE $NOMAD_META_team $MUSTER_TASK_NAME ${NOMAD_ALLOC_INDEX} [$MUSTER_DATA_DIR]"
          echo shared > $NOMAD_ALLOC_DIR/data/note
          sleep 900 & wait
        SH
        ]
      }
    }
    task "two" {
      driver = "raw_exec"
      config {
        command = "sh"
        args    = ["-c", "until cat $NOMAD_ALLOC_DIR/data/note 2>/dev/null | grep . >&2; do sleep 0.01; done; exec sleep 900"]
      }
    }
  }
}`).Exits(0)
	follower := rig.Spawn(t, c.Any().Command("logs", "pair", "-f"))
	expect.Eventually(t, "the output of both", func() bool { return strings.Count(follower.Stdout(), "\n") == 2 })
	expect.Contains(t, follower.Stdout(), "pair[0] one a | oslo/r7/linux blue one 0 []\n", "pair[0] two a | shared\n")
	c.Run("stop", "pair").Exits(0)
	c.Run("logs", "pair", "--task", "one", "--tail", "1", "--raw").Exits(0, "got USR1\n")
}

func TestTheCauseOfAFailureIsShownInPlace(t *testing.T) {
	t.Parallel()
	c := rig.Start(t, 1)
	c.Run("run", "--name", "typo", "--", "no-such-program").Exits(1, `the program "no-such-program" was not found`)
	c.Run("status", "typo").Exits(0, "failed", `the program "no-such-program" was not found`)

	once := "restart {\nattempts = 0\n}\nreschedule {\nattempts = 0\n}"
	c.Submit(job{name: "quits", script: "echo last words; exit 7", group: once, update: `min_healthy_time = "1m"`}.String()).Exits(1, "exited with code 7")
	failed := c.AwaitJob("quits", "its failure", func(s *pb.JobStatus) bool { return s.Job.State == pb.Job_failed })
	c.Run("alloc", "status", failed.Allocs[0].Id).Exits(0, "exited with code 7")
	c.Run("logs", "quits").Exits(0, "quits[0] a | last words")

	c.Submit(job{name: "huge", script: sleep, task: "resources { memory = 200000 }"}.String()).Exits(3, "fits nowhere", "needs 200000 MiB", "on a")
}

func TestATaskOverItsMemoryLimitIsKilled(t *testing.T) {
	t.Parallel()
	c := rig.Start(t, 1)
	var node pb.NodeStatus
	c.Read(&node, "node", "status", "a")
	expect.Machine(t, len(node.Node.Info.Warnings) == 0, "the right to make memory cgroups")
	c.Submit(job{
		name: "greedy", script: `x=0123456789abcdef; for i in $(seq 24); do x=$x$x; done; ` + sleep,
		group: "restart {\nattempts = 0\n}", update: "min_healthy_time = \"1m\"\nprogress_deadline = \"0s\"", task: "resources { memory = 16 }",
	}.String()).Exits(1, "out of memory: killed at its limit of 16 MiB")
}

func TestAnOrdinaryUserCanRunANode(t *testing.T) {
	t.Parallel()
	node, dir := rig.NewNode(t, "a"), rig.TempDir(t)
	if os.Geteuid() == 0 {
		const nobody = 65534
		node.User = &syscall.Credential{Uid: nobody, Gid: nobody}
		expect.NoError(t, os.Chown(node.Dir, nobody, nobody))
		expect.NoError(t, os.Chown(dir, nobody, nobody))
	}
	node.Start()
	node.Run("run", rig.File(t, "job.hcl", job{name: "web", script: family(dir+"/pids") + sleep, task: `kill_timeout = "200ms"`}.String())).Exits(0)
	children := awaitFamily(t, dir+"/pids")
	if node.User != nil {
		node.Run("node", "status", "a").Exits(0, "memory limits are not enforced")
	}
	node.Run("stop", "web").Exits(0)
	allGone(t, children)
}

func TestFollowedLogsStayInOrderAcrossRotations(t *testing.T) {
	t.Parallel()
	c := rig.Start(t, 2)
	const lines = 600_000 // about four files
	gate := rig.TempDir(t) + "/go"
	script := fmt.Sprintf("echo 0; until [ -e %s ]; do sleep 0.01; done; for i in $(seq 0 %d); do seq $((i*10000+1)) $((i*10000+10000)); sleep 0.01; done; %s",
		gate, lines/10_000-1, sleep)
	c.Submit(job{name: "chatty", script: script, task: "logs {\nmax_files = 1\nmax_file_size = 1\n}"}.String()).Exits(0)
	alloc := c.AwaitRunning("chatty", 1)[0]

	follower := rig.Spawn(t, c.Nodes[1].Command("logs", "chatty", "-f", "--raw"))
	expect.Eventually(t, "the first line", func() bool { return follower.Stdout() == "0\n" })
	expect.NoError(t, os.WriteFile(gate, nil, 0o644))
	expect.Eventually(t, "the last line", func() bool { return strings.HasSuffix(follower.Stdout(), fmt.Sprintf("\n%d\n", lines)) })
	follower.Signal(syscall.SIGINT)
	result := follower.Wait().Exits(0)

	gaps, last := 0, -1
	for line := range strings.FieldsSeq(result.Stdout) {
		n, _ := strconv.Atoi(line)
		if n <= last {
			t.Fatalf("line %q follows line %d", line, last)
		} else if n != last+1 {
			gaps++
		}
		last = n
	}
	if flagged := strings.Count(result.Stderr, "there is a gap"); flagged != gaps {
		t.Errorf("the output has %d gaps, and %d were flagged", gaps, flagged)
	}
	files, _ := filepath.Glob(filepath.Join(c.Node(alloc.NodeName).Dir, "allocs", alloc.Id, "alloc", "logs", "main.stdout.*"))
	if len(files) != 1 || filepath.Base(files[0]) == "main.stdout.0" {
		t.Errorf("want one late file, got %q", files)
	}
	c.Run("logs", "chatty", "--raw").Exits(0, "there is a gap")
}
