package e2e

import (
	"fmt"
	"io"
	"net/http"
	"os"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"muster/internal/testing/expect"
	"muster/internal/testing/rig"
	"muster/pb"
)

const checked = `network {
  port "http" {}
}
service {
  port = "http"
  check {
    type     = "http"
    path     = "/"
    interval = "200ms"
    timeout  = "10s"
  }
}
`

// server returns an HTTP service that gives the answer, and is checked.
func server(t *testing.T, j job, answer string) string {
	t.Helper()
	j.group += "\n" + checked
	j.task += fmt.Sprintf("\nenv { ANSWER = %q }", answer)
	return j.with(rig.ServerConfig(t))
}

var client = http.Client{Timeout: expect.Patience, Transport: &http.Transport{DisableKeepAlives: true}}

// get returns a server's answer, or "" if it gives no good one.
func get(address string) string {
	response, err := client.Get("http://" + address)
	if err != nil {
		return ""
	}
	defer response.Body.Close()
	if body, err := io.ReadAll(response.Body); err == nil && response.StatusCode == http.StatusOK {
		return string(body)
	}
	return ""
}

func TestAVersionThatNeverTurnsHealthyIsRolledBack(t *testing.T) {
	t.Parallel()
	c := rig.Start(t, 2)
	web := job{name: "web", count: 4, update: "auto_revert = true"}
	c.Submit(server(t, web, "v0")).Exits(0)
	c.Submit(server(t, web, "v1")).Exits(0)
	before := rig.Pids(c.AwaitRunning("web", 4))

	web.update += "\nhealthy_deadline = \"2s\""
	c.Submit(server(t, web, "broken")).Exits(1, "version 2 of web failed", "500 Internal Server Error", "now runs as version 3")
	allocs := c.AwaitRunning("web", 4)
	for _, a := range allocs {
		if answer := get(a.Ports["http"]); answer != "v1" || a.Version != 3 {
			t.Errorf("%s runs version %d and answers %q", a.Slot, a.Version, answer)
		}
	}
	after := rig.Pids(allocs)
	delete(before, "web[0]")
	delete(after, "web[0]")
	samePids(t, before, after)

	var history pb.History
	c.Read(&history, "history", "web")
	var stable []bool
	for _, v := range history.Versions {
		stable = append(stable, v.Stable)
	}
	if !slices.Equal(stable, []bool{true, false, true, true}) {
		t.Errorf("newest first, the versions are stable: %v", stable)
	}
}

// census counts the replicas that answer real requests, again and again, until
// stop is called. Each replica adds its address to the file as it starts.
func census(addresses string) (stop func() (fewest int)) {
	done, least := make(chan struct{}), 1<<30
	var counter sync.WaitGroup
	counter.Go(func() {
		for {
			// Oldest first, and on to any that started meanwhile. So a replica that is
			// found gone has its successor asked later, and never the other way round.
			answering := 0
			for i := 0; i < len(linesIn(addresses)); i++ {
				if get(linesIn(addresses)[i]) != "" {
					answering++
				}
			}
			least = min(least, answering)
			select {
			case <-done:
				return
			case <-time.After(5 * time.Millisecond):
			}
		}
	})
	return func() int {
		close(done)
		counter.Wait()
		return least
	}
}

// announced is server, with each replica adding its address to a file first.
func announced(t *testing.T, j job, answer, addresses string) string {
	t.Helper()
	self, err := os.Executable()
	expect.NoError(t, err)
	j.script = fmt.Sprintf("echo $NOMAD_ADDR_http >> %s; ANSWER=%s exec '%s' %s", addresses, answer, self, rig.ServeArgument)
	j.group += "\n" + checked
	return j.String()
}

func TestARolloutKeepsItsPaceWhenTheLeaderIsKilled(t *testing.T) {
	t.Parallel()
	// The leader's tasks live on, and its node has long enough to come back.
	c := rig.Start(t, 3, "--node-timeout", "1m")
	addresses := rig.TempDir(t) + "/addresses"
	web := job{name: "web", count: 6, update: "max_parallel = 2\nmin_healthy_time = \"1s\""}
	c.Submit(announced(t, web, "old", addresses)).Exits(0)

	stop := census(addresses)
	leader := c.Leader()
	follower := c.Nodes[(slices.Index(c.Nodes, leader)+1)%3]
	run := rig.Spawn(t, follower.Command("run", rig.File(t, "web.hcl", announced(t, web, "new", addresses))))
	expect.Eventually(t, "the second batch", func() bool { return len(linesIn(addresses)) > 8 })
	leader.Agent.Kill()
	c.Leader()
	leader.Start()
	run.Wait().Exits(0, "version 1 is running, 6 allocs healthy")

	if fewest := stop(); fewest < 4 {
		t.Errorf("at one time only %d replicas answered; max_parallel allows no fewer than 4", fewest)
	}
	for _, a := range c.AwaitRunning("web", 6) {
		if answer := get(a.Ports["http"]); answer != "new" {
			t.Errorf("%s answers %q", a.Slot, answer)
		}
	}
	if started := linesIn(addresses); len(started) != 12 {
		t.Errorf("want 6 old and 6 new starts, got %q", started)
	}
}

func TestCanariesWaitForAPerson(t *testing.T) {
	t.Parallel()
	c := rig.Start(t, 1)
	web := job{name: "web", count: 3, update: "canary = 1"}
	c.Submit(server(t, web, "old")).Exits(0)
	old := rig.Pids(c.AwaitRunning("web", 3))

	c.Submit(server(t, web, "new")).Exits(4, "muster promote web")
	allocs := c.AwaitRunning("web", 4)
	canary := allocs[slices.IndexFunc(allocs, (*pb.Alloc).GetCanary)]
	samePids(t, old, rig.Pids(slices.DeleteFunc(allocs, (*pb.Alloc).GetCanary)))

	c.Run("promote", "web").Exits(0, "3 allocs healthy")
	allGone(t, old)
	if !slices.ContainsFunc(c.AwaitRunning("web", 3), func(a *pb.Alloc) bool { return a.Id == canary.Id }) {
		t.Error("the canary was replaced")
	}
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
	c.Submit(server(t, job{name: "web", task: `shutdown_delay = "1h"`}, "still here")).Exits(0)
	c.Run("stop", "web", "--timeout", "500ms").Exits(124, "goes on")
	if a := c.Job("web").Allocs[0]; !a.Stopping || get(a.Ports["http"]) != "still here" {
		t.Errorf("want it stopping and serving, got %v", a)
	}
}
