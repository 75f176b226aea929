package e2e

import (
	"fmt"
	"slices"
	"testing"

	"muster/internal/testing/expect"
	"muster/internal/testing/rig"
	"muster/pb"
)

func TestChangesCanBePreviewedSeenAndUndone(t *testing.T) {
	t.Parallel()
	c := rig.Start(t, 1)
	web := job{name: "web", script: sleep, count: 2, task: "env { COLOUR = var.colour }"}
	file := func() string { return rig.File(t, "web.hcl", "variable \"colour\" {}\n"+web.String()) }
	c.Run("plan", file(), "--var", "colour=red").Exits(0, "web is a new job", "2 to start")
	c.Run("run", file(), "--var", "colour=red").Exits(0)
	pids := rig.Pids(c.AwaitRunning("web", 2))

	t.Log("a change of count or policy restarts nothing")
	web.count = 3
	web.update = "max_parallel = 2"
	c.Run("plan", file(), "--var", "colour=red").Exits(0, `count = 2 -> 3  (in place)`, "1 to start, 2 to update in place")
	c.Run("run", file(), "--var", "colour=red", "--if-version", "0").Exits(0)
	c.Run("scale", "web", "2").Exits(0, "version 2")
	samePids(t, pids, rig.Pids(c.AwaitRunning("web", 2)))

	t.Log("a change of env replaces the tasks")
	c.Run("plan", file(), "--var", "colour=blue").
		Exits(0, `env.COLOUR = "red" -> "blue"  (replaces tasks)`, "2 to replace", "2 allocs at a time")
	c.Run("run", file(), "--var", "colour=blue", "--if-version", "1").Exits(1, "is at version 2", "not 1")
	c.Run("run", file(), "--var", "colour=blue").Exits(0, "version 3")
	allGone(t, pids)
	c.Run("history", "web", "--diff").Exits(0, `~ group["app"].task["main"].env.COLOUR = "red" -> "blue"`, "scaled app from 3 to 2")

	t.Log("an old version comes back, by its tag or as a file")
	c.Run("tag", "web", "2", "red").Exits(0)
	c.Run("revert", "web", "red").Exits(0, "version 4")
	c.Submit(c.Run("inspect", "web", "--version", "2").Exits(0).Stdout).Exits(0, "unchanged, at version 4")

	t.Log("what makes no sense is refused, and changes nothing")
	c.Run("cluster", "set", "keep_versions=1").Exits(0)
	var history pb.History
	expect.Eventually(t, "pruning", func() bool {
		c.Read(&history, "history", "web")
		return len(history.Versions) == 2
	})
	c.Run("revert", "web", "0").Exits(1, "has been pruned")
	c.Run("revert", "web", "9").Exits(1, "has no version 9")
	c.Run("revert", "web", "4").Exits(1, "is the current version")
	c.Run("inspect", "web", "--version", "green").Exits(1, `no version or tag "green"`)
	c.Run("promote", "web").Exits(1, "has no canaries")
	c.Submit(job{name: "web", script: sleep, job: `type = "system"`}.String()).Exits(1, "cannot become a system job")
	if version := c.Job("web").Job.Version; version != 4 {
		t.Errorf("the job is at version %d, want 4", version)
	}
}

func TestRacingSubmitsNeverShareANumber(t *testing.T) {
	t.Parallel()
	c := rig.Start(t, 2)
	var racers []*rig.Process
	var got, want []string
	for i := range 8 {
		file := rig.File(t, "job.hcl", job{name: "web", script: fmt.Sprintf("N=%d %s", i, sleep)}.String())
		racers = append(racers, rig.Spawn(t, c.Nodes[i%2].Command("run", file, "--detach")))
		want = append(want, fmt.Sprintf("web: version %d submitted\n", i))
	}
	for _, racer := range racers {
		got = append(got, racer.Wait().Exits(0).Stdout)
	}
	slices.Sort(got)
	if !slices.Equal(got, want) {
		t.Errorf("got %q", got)
	}
}
