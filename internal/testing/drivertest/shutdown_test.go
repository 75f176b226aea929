package drivertest

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"muster/internal/testing/expect"
	"muster/internal/testing/rig"
	"muster/pb"
)

// cleanExit is a task that exits with 0 at its kill_signal, as if it had done its work.
func cleanExit(driver string) task {
	return task{
		driver: driver, settings: `kill_signal = "SIGUSR2"`,
		script: `trap 'echo signalled; exit 0' USR2; echo up; sleep 900 & wait`,
	}
}

func TestAShutdownStopsTasksAndCountsAgainstNoPolicy(t *testing.T) {
	t.Parallel()
	for _, lacking := range []string{"nothing", "an agent", "a leader"} {
		parallel(t, "lacking "+lacking, func(t *testing.T) {
			c := rig.StartWithEngine(t, 1)
			leader, n := c.Nodes[0], c.Nodes[0]
			if lacking == "a leader" {
				c.Run("node", "cordon", leader.Name).Exits(0)
				n = c.Add("--join", c.Token("--role", "worker"), "--node-timeout", "10m")
			}

			var services, runs []*job
			for _, driver := range drivers {
				stubborn := task{
					name: "stubborn", driver: driver.name, settings: `kill_timeout = "200ms"`,
					script: `trap : TERM; while :; do sleep 900 & wait; done`,
				}
				services = append(services, newJob(t, c, "service", noSecondChance, cleanExit(driver.name), stubborn).submitDetached())
				runs = append(runs, newJob(t, c, "batch", "restart {\nattempts = 3\ndelay = \"0s\"\n}", cleanExit(driver.name)).submitDetached())
			}
			before := map[*job]*pb.Alloc{}
			for _, j := range append(services, runs...) {
				j.awaitLog("up")
				before[j] = j.awaitAlloc("all tasks to run", allTasksRun)
			}

			if lacking != "nothing" {
				leader.Stop()
			}
			n.Run("shutdown", "--allow", "raw_exec").Exits(0)
			n.Agent.Wait().Exits(0)
			for j, alloc := range before {
				for _, task := range alloc.Tasks {
					if rig.Alive(int(task.Pid)) {
						t.Errorf("task %s of %s outlived the shutdown", task.Name, j.name)
					}
				}
			}

			if leader != n {
				leader.Start()
			}
			n.Reboot()
			for _, j := range services {
				j.awaitAlloc("the same alloc to run again", func(a *pb.Alloc) bool {
					return a.Id == before[j].Id && allTasksRun(a) && pid(a) != pid(before[j])
				})
				j.awaitLog("signalled")
			}
			for _, j := range runs {
				if a := j.awaitCause("its host was shut down"); a.State != pb.Alloc_lost {
					t.Errorf("%s is %s", j.name, a.State)
				}
				if logs := j.logs(); logs != "up\nsignalled\n" {
					t.Errorf("%s has written %q", j.name, logs)
				}
			}
		})
	}
}

func allTasksRun(a *pb.Alloc) bool {
	for _, task := range a.Tasks {
		if task.State != pb.TaskStatus_running {
			return false
		}
	}
	return len(a.Tasks) > 0
}

func TestAShutdownWithdrawsServicesBeforeTheDelay(t *testing.T) {
	t.Parallel()
	needRoot(t)
	c := rig.Start(t, 1)
	release := filepath.Join(rig.TempDir(t), "release")
	untilReleased := task{
		driver: rawExec, settings: `shutdown_delay = "10m"`,
		script: fmt.Sprintf(`trap 'echo signalled' TERM; echo up; until [ -e %s ]; do sleep 0.05; done`, release),
	}
	service := runService(t, c, "network {\nport \"http\" {}\n}\nservice {\nname = \"draining\"\nport = \"http\"\n}", untilReleased)
	run := newJob(t, c, "batch", "", untilReleased).submitDetached()
	run.awaitLog("up")
	listed := func() bool { return strings.Contains(c.Run("service", "list").Exits(0).Stdout, "1 of 1") }
	expect.Eventually(t, "the service to be listed", listed)

	n := c.Nodes[0]
	n.Agent.Signal(syscall.SIGUSR1)
	expect.Eventually(t, "the service to be withdrawn", func() bool { return !listed() })
	expect.NoError(t, os.WriteFile(release, nil, 0o644))
	n.Agent.Wait().Exits(0)

	// The run has come to its own end within the delay, so it keeps its result.
	n.Start()
	run.awaitAlloc("the run's success", func(a *pb.Alloc) bool { return a.State == pb.Alloc_complete })
	if logs := service.logs() + run.logs(); strings.Contains(logs, "signalled") {
		t.Errorf("a task was signalled within its shutdown_delay:\n%s", logs)
	}
}
