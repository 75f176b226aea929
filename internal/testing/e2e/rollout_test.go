package e2e

import (
	"fmt"
	"path/filepath"
	"slices"
	"testing"

	"muster/internal/testing/expect"
	"muster/internal/testing/rig"
	"muster/pb"
)

func TestAVersionThatNeverTurnsHealthyIsRolledBack(t *testing.T) {
	t.Parallel()
	c := rig.Start(t, 2)
	web := job{name: "web", count: 4, update: "auto_revert = true"}
	c.Submit(serverJob(t, web, "v0")).Exits(0)
	c.Submit(serverJob(t, web, "v1")).Exits(0)
	before := rig.Pids(c.AwaitRunning("web", 4))

	web.update += "\nhealthy_deadline = \"2s\""
	c.Submit(serverJob(t, web, "broken")).Exits(1, "version 2 of web failed", "500 Internal Server Error", "now runs as version 3")
	allocs := c.AwaitRunning("web", 4)
	for _, a := range allocs {
		if answer := answerAt(a.Ports["http"]); answer != "v1" || a.Version != 3 {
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

func TestARolloutKeepsItsPaceWhenTheLeaderIsKilled(t *testing.T) {
	t.Parallel()
	// The leader's tasks live on, and its node has long enough to come back.
	c := rig.Start(t, 3, "--node-timeout", "1m")
	addresses := rig.TempDir(t) + "/addresses"
	web := job{name: "web", count: 6, update: "max_parallel = 2\nmin_healthy_time = \"1s\""}
	c.Submit(announcingServerJob(t, web, "old", addresses)).Exits(0)

	stop := monitorReplicas(addresses)
	leader := c.Leader()
	follower := c.Nodes[(slices.Index(c.Nodes, leader)+1)%3]
	run := rig.Spawn(t, follower.Command("run", rig.File(t, "web.hcl", announcingServerJob(t, web, "new", addresses))))
	expect.Eventually(t, "the second batch", func() bool { return len(linesIn(addresses)) > 8 })
	leader.Agent.Kill()
	c.Leader() // This waits for the election.
	leader.Start()
	run.Wait().Exits(0, "version 1 is running, 6 allocs healthy")

	fewest := stop()
	if fewest < 4 {
		t.Errorf("at one time only %d replicas answered; max_parallel allows no fewer than 4", fewest)
	}
	for _, a := range c.AwaitRunning("web", 6) {
		if answer := answerAt(a.Ports["http"]); answer != "new" {
			t.Errorf("%s answers %q", a.Slot, answer)
		}
	}
	if started := linesIn(addresses); len(started) != 12 {
		t.Errorf("want 6 old and 6 new starts, got %q", started)
	}
}

func TestCanariesWaitToBePromoted(t *testing.T) {
	t.Parallel()
	c := rig.Start(t, 1)
	web := job{name: "web", count: 3, update: "canary = 1"}
	c.Submit(serverJob(t, web, "old")).Exits(0)
	old := rig.Pids(c.AwaitRunning("web", 3))

	c.Submit(serverJob(t, web, "new")).Exits(4, "muster promote web")
	allocs := c.AwaitRunning("web", 4)
	canary := allocs[slices.IndexFunc(allocs, (*pb.Alloc).GetCanary)]
	samePids(t, old, rig.Pids(slices.DeleteFunc(allocs, (*pb.Alloc).GetCanary)))

	c.Run("promote", "web").Exits(0, "3 allocs healthy")
	allGone(t, old)
	if !slices.ContainsFunc(c.AwaitRunning("web", 3), func(a *pb.Alloc) bool { return a.Id == canary.Id }) {
		t.Error("the canary was replaced")
	}
}

func TestALongerKillTimeoutAppliesToTheStopThatItsVersionCauses(t *testing.T) {
	t.Parallel()
	c := rig.Start(t, 1)
	journal := filepath.Join(rig.TempDir(t), "journal")
	db := job{
		name:   "db",
		script: fmt.Sprintf(`trap 'sleep 0.5; echo flushed >> %s; kill $!; exit' INT; sleep 900 & echo up >> %[1]s; wait`, journal),
		task:   `kill_timeout = "1ms"`,
	}
	c.Submit(db.String()).Exits(0)
	expect.Eventually(t, "the task to be up", func() bool { return len(linesIn(journal)) == 1 })
	db.script = sleep
	db.task = `kill_timeout = "1m"`
	c.Submit(db.String()).Exits(0)
	if got := linesIn(journal); !slices.Equal(got, []string{"up", "flushed"}) {
		t.Errorf("the old task wrote %q", got)
	}
}
