package e2e

import (
	"strings"
	"testing"

	"muster/internal/testing/expect"
	"muster/internal/testing/rig"
	"muster/pb"
)

func TestAStoppedJobIsKeptAndStartsAgain(t *testing.T) {
	t.Parallel()
	c := rig.Start(t, 1)
	web := job{name: "web", script: "echo up; " + sleep, count: 2}.String()
	c.Submit(web).Exits(0, "version 0 submitted")
	pids := rig.Pids(c.AwaitRunning("web", 2))
	c.Submit(web).Exits(0, "unchanged")
	samePids(t, pids, rig.Pids(c.AwaitRunning("web", 2)))
	expect.Eventually(t, "output", func() bool { return strings.Count(c.Run("logs", "web").Stdout, "| up") == 2 })

	c.Run("stop", "web").Exits(0, "stopped")
	allGone(t, pids)
	if state := c.Job("web").Job.State; state != pb.Job_stopped {
		t.Errorf("the job is %s", state)
	}
	c.Run("logs", "web").Exits(0, "web[0] a | up", "web[1] a | up")

	c.Run("start", "web").Exits(0, "2 allocs healthy")
	c.Run("stop", "web").Exits(0)
	c.Submit(web).Exits(0, "started, unchanged, at version 0")
	pids = rig.Pids(c.AwaitRunning("web", 2))
	c.Run("restart", "web").Exits(0)
	allGone(t, pids)

	c.Run("history", "web").Exits(0, "stopped", "started", "restarted", "tester@a", "current stable")
	c.Run("events", "web").Exits(0, "version 0 submitted (by tester@a)", "placed web[0] on a, web[1] on a", "the job was stopped")
}

func TestAJobWhoseNameBeginsTheSameIsUntouched(t *testing.T) {
	t.Parallel()
	c := rig.Start(t, 1)
	others := map[string]map[string]int{"web2": nil, "web/2": nil}
	for name := range others {
		c.Submit(job{name: name, script: sleep}.String()).Exits(0)
		others[name] = rig.Pids(c.AwaitRunning(name, 1))
	}
	c.Submit(job{name: "web", script: sleep}.String()).Exits(0)
	c.Run("scale", "web", "2").Exits(0)
	c.Run("stop", "web").Exits(0)
	c.Run("inspect", "web").Exits(0, `job "web" {`)
	c.Run("revert", "web", "0").Exits(0)
	pids := rig.Pids(c.AwaitRunning("web", 1))
	c.Run("stop", "web", "--purge").Exits(0, "purged")

	allGone(t, pids)
	c.Run("status", "web").Exits(1, `there is no job "web"; did you mean "web2"?`)
	for name, pids := range others {
		samePids(t, pids, rig.Pids(c.AwaitRunning(name, 1)))
		c.Run("history", name).Exits(0, "current stable")
	}
}
