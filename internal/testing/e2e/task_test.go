package e2e

import (
	"fmt"
	"os"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"muster/internal/testing/expect"
	"muster/internal/testing/rig"
	"muster/pb"
)

// escapingChildren returns a script that starts three children that are hard to stop: one leaves the
// session, one is orphaned too, and all ignore the stop signal. Each adds its pid to a file.
func escapingChildren(pidFile string) string {
	child := fmt.Sprintf(`sh -c 'echo $$ >> %s; exec sleep 900'`, pidFile)
	return fmt.Sprintf("trap '' INT; %s & setsid %[1]s & (setsid %[1]s &); ", child)
}

// awaitChildren returns the pids of the children that escapingChildren starts.
func awaitChildren(t *testing.T, pidFile string) map[string]int {
	t.Helper()
	expect.Eventually(t, "three children", func() bool { return len(linesIn(pidFile)) == 3 })
	pids := map[string]int{}
	for i, line := range linesIn(pidFile) {
		pids[fmt.Sprint("child ", i)], _ = strconv.Atoi(line)
	}
	return pids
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
	c.Submit(job{name: "quits", script: "echo last words; exit 7", group: once, update: `min_healthy_time = "1m"`}.String()).
		Exits(1, "exited with code 7")
	failed := c.AwaitJob("quits", "its failure", func(s *pb.JobStatus) bool { return s.Job.State == pb.Job_failed })
	c.Run("alloc", "status", failed.Allocs[0].Id).Exits(0, "exited with code 7")
	c.Run("logs", "quits").Exits(0, "quits[0] a | last words")

	c.Submit(job{name: "huge", script: sleep, task: "resources { memory = 200000 }"}.String()).
		Exits(3, "fits nowhere", "needs 200000 MiB", "on a")
}

func TestATaskOverItsMemoryLimitIsKilled(t *testing.T) {
	t.Parallel()
	c := rig.Start(t, 1)
	var node pb.NodeStatus
	c.Read(&node, "node", "status", "a")
	expect.SkipUnless(t, len(node.Node.Info.Warnings) == 0, "the right to make memory cgroups")
	c.Submit(job{
		name: "greedy", script: `x=0123456789abcdef; for i in $(seq 24); do x=$x$x; done; ` + sleep,
		group:  "restart {\nattempts = 0\n}",
		update: "min_healthy_time = \"1m\"\nprogress_deadline = \"0s\"",
		task:   "resources { memory = 16 }",
	}.String()).Exits(1, "out of memory: killed at its limit of 16 MiB")
}

func TestAnOrdinaryUserCanRunANode(t *testing.T) {
	t.Parallel()
	node := rig.NewNode(t, "a")
	dir := rig.TempDir(t)
	if os.Geteuid() == 0 {
		const nobody = 65534
		node.User = &syscall.Credential{Uid: nobody, Gid: nobody}
		expect.NoError(t, os.Chown(node.Dir, nobody, nobody))
		expect.NoError(t, os.Chown(dir, nobody, nobody))
	}
	node.Start()
	web := job{name: "web", script: escapingChildren(dir+"/pids") + sleep, task: `kill_timeout = "200ms"`}
	node.Run("run", rig.File(t, "job.hcl", web.String())).Exits(0)
	children := awaitChildren(t, dir+"/pids")
	if node.User != nil {
		node.Run("node", "status", "a").Exits(0, "memory limits are not enforced")
	}
	node.Run("stop", "web").Exits(0)
	allGone(t, children)
}

func TestAFailingCheckRestartsItsTask(t *testing.T) {
	t.Parallel()
	c := rig.Start(t, 1)
	sick := rig.TempDir(t) + "/sick"
	c.Submit(job{name: "web", script: "rm -f " + sick + "; " + sleep, task: fmt.Sprintf(`service {
  check {
    name     = "well"
    type     = "script"
    command  = "sh"
    args     = ["-c", "! cat %s"]
    interval = "50ms"
    timeout  = "1m"
    check_restart {
      limit = 2
      grace = "0s"
    }
  }
}`, sick)}.String()).Exits(0)
	expect.Eventually(t, "the script to be past its rm", func() bool {
		name, _ := os.ReadFile(fmt.Sprintf("/proc/%d/comm", c.AwaitRunning("web", 1)[0].Tasks[0].Pid))
		return string(name) == "sleep\n"
	})
	expect.NoError(t, os.WriteFile(sick, []byte("feverish"), 0o644))
	c.AwaitJob("web", "the restart", func(s *pb.JobStatus) bool {
		task := s.Allocs[0].Tasks[0]
		return task.Restarts > 0 && strings.Contains(task.Cause, `check "well" failed: exit status 1: feverish`)
	})
}

func TestATaskServesThroughItsShutdownDelay(t *testing.T) {
	t.Parallel()
	c := rig.Start(t, 1)
	c.Submit(serverJob(t, job{name: "web", task: `shutdown_delay = "1h"`}, "still here")).Exits(0)
	c.Run("stop", "web", "--timeout", "500ms").Exits(124, "goes on")
	if a := c.Job("web").Allocs[0]; !a.Stopping || answerAt(a.Ports["http"]) != "still here" {
		t.Errorf("want it stopping and serving, got %v", a)
	}
}
