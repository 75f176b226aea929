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

// quickMigration is a migrate block that does not wait for a moved alloc to stay healthy.
const quickMigration = "migrate {\nmin_healthy_time = \"0s\"\n}\n"

func TestADrainLosesNoRequestAndStopsSystemJobsLast(t *testing.T) {
	t.Parallel()
	c := rig.Start(t, 2)
	dir := rig.TempDir(t)
	addresses := filepath.Join(dir, "addresses")
	ends := filepath.Join(dir, "ends")
	notesItsEnd := func(what, delay string) string {
		return fmt.Sprintf("trap 'kill $!; sleep %s; echo %s >> %s; exit' INT; ", delay, what, ends) +
			"sleep 900 & touch " + ends + ".$NOMAD_ALLOC_ID; wait"
	}
	c.Submit(announcingServerJob(t, job{name: "web", count: 4, group: quickMigration}, "hello", addresses)).Exits(0)
	c.Submit(job{
		name:   "slow",
		count:  2,
		script: notesItsEnd("service", "1"),
		group:  quickMigration,
		task:   `kill_timeout = "1m"`,
	}.String()).Exits(0)
	c.Submit(job{name: "shipper", script: notesItsEnd("system", "0"), job: `type = "system"`}.String()).Exits(0)
	expect.Eventually(t, "four traps", func() bool {
		set, _ := filepath.Glob(ends + ".*")
		return len(set) == 4
	})

	stop := monitorReplicas(addresses)
	c.Run("node", "drain", "b").Exits(0, "b: drained")
	fewest := stop()
	if fewest < 4 {
		t.Errorf("at one time only %d of 4 replicas answered", fewest)
	}
	if order := linesIn(ends); !slices.Equal(order, []string{"service", "system"}) {
		t.Errorf("the tasks ended in the order %q", order)
	}
	awaitAllocsOn(c, "web", "a", "a", "a", "a")
	awaitAllocsOn(c, "shipper", "a")
	c.Run("node", "list").Exits(0, "ready, drained")

	c.Run("node", "undrain", "b").Exits(0)
	awaitAllocsOn(c, "shipper", "a", "b")
}

func TestANodeIsCordonedDrainedAndRemoved(t *testing.T) {
	t.Parallel()
	c := rig.Start(t, 2)
	c.Run("node", "cordon", "b").Exits(0)
	c.Submit(job{name: "web", script: sleep, count: 2}.String()).Exits(0)
	awaitAllocsOn(c, "web", "a", "a")
	pinned := job{name: "pinned", script: sleep, job: constraint("node.unique.name", "b")}.String()
	c.Submit(pinned).Exits(3, "node b cordoned")
	c.Run("node", "undrain", "b").Exits(0)
	pids := rig.Pids(awaitAllocsOn(c, "pinned", "b"))
	c.Run("node", "remove", "b").Exits(1, "may be running 1 alloc", "muster node drain b")

	t.Log("work that has nowhere to go stays, and the drain says so")
	c.Submit(job{name: "crowd", script: sleep, count: 3, job: "constraint { distinct_hosts = true }"}.String()).Exits(3)
	c.Run("node", "drain", "b", "--timeout", "200ms").Exits(124, "muster node status b")
	expect.Eventually(t, "both holdups", func() bool {
		var status pb.NodeStatus
		c.Read(&status, "node", "status", "b")
		return len(status.Holdups) == 2
	})
	c.Run("node", "status", "b").Exits(0, "pinned fits nowhere to leave node b", "crowd ")
	samePids(t, pids, rig.Pids(awaitAllocsOn(c, "pinned", "b")))

	c.Run("node", "drain", "b", "--deadline", "100ms").Exits(0, "b: drained")
	allGone(t, pids)
	c.Run("node", "remove", "b").Exits(0, "b: removed")
	c.Run("node", "status", "b").Exits(1, `there is no node "b"`)

	t.Log("a dead node is removed by force")
	dead := c.Add()
	awaitAllocsOn(c, "crowd", "a", "c")
	dead.Crash()
	c.Run("node", "remove", "c").Exits(1, "--force")
	c.Run("node", "remove", "c", "--force").Exits(0)
	awaitAllocsOn(c, "crowd", "a")
}
