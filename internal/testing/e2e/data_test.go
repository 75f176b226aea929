package e2e

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"testing"

	"muster/internal/testing/expect"
	"muster/internal/testing/rig"
	"muster/pb"
)

// These tests check that data is left behind only by a command that says so.

// startWithVolumes starts a member, which takes no work, and two workers that each offer a volume named data.
func startWithVolumes(t *testing.T) *rig.Cluster {
	c := rig.Start(t, 1)
	c.Run("node", "cordon", c.Nodes[0].Name).Exits(0)
	token := c.Token("--role", "worker")
	for range 2 {
		c.Add("--join", token, "--host-volume", "data="+rig.TempDir(t))
	}
	c.AwaitConnected(c.Nodes...)
	return c
}

var databaseJob = job{name: "db", script: sleep, group: `volume "data" { source = "data" }`}

func TestANodeThatHoldsDataIsRemovedOnlyByAbandoningIt(t *testing.T) {
	t.Parallel()
	c := startWithVolumes(t)
	c.Submit(databaseJob.String()).Exits(0)
	first := c.AwaitRunning("db", 1)[0]
	home := first.NodeName

	c.Run("node", "drain", home, "--deadline", "0s").Exits(0)
	for _, args := range [][]string{{"node", "remove", home}, {"node", "remove", home, "--force"}, {"alloc", "stop", first.Id}} {
		c.Run(args...).Exits(1, "the host volume data", "node "+home, "muster node undrain", "--abandon-data")
	}
	c.Run("why", "db").Exits(0, "db[0] stays on node "+home, "--abandon-data")

	c.Run("node", "remove", home, "--abandon-data").Exits(0, "abandoned: the host volume data of db[0]")
	if moved := c.AwaitRunning("db", 1)[0]; moved.NodeName == home {
		t.Errorf("db runs on %s", home)
	}
}

func TestAJobGoesBackToItsDataAfterAPurgeOrARevert(t *testing.T) {
	t.Parallel()
	c := startWithVolumes(t)
	c.Submit(databaseJob.String()).Exits(0)
	home := c.AwaitRunning("db", 1)[0].NodeName
	expectHome := func(want bool) {
		t.Helper()
		if a := c.AwaitRunning("db", 1)[0]; (a.NodeName == home) != want {
			t.Fatalf("db runs on %s, and its data is on %s", a.NodeName, home)
		}
	}

	c.Submit(job{name: "db", script: sleep}.String()).Exits(0, "no longer mounts the host volume data")
	c.Run("node", "drain", home, "--deadline", "0s").Exits(0)
	expectHome(false)
	c.Run("node", "undrain", home).Exits(0)
	c.Run("revert", "db", "0").Exits(0)
	expectHome(true)

	c.Run("stop", "db", "--abandon-data").Exits(2, "goes with --purge")
	c.Run("stop", "db", "--purge").Exits(0, "kept: the host volume data of db[0] on node "+home)
	c.Run("node", "remove", home).Exits(1, "of the purged job db")
	c.Run("node", "cordon", home).Exits(0)
	c.Submit(databaseJob.String()).Exits(3, "db[0] stays on node "+home, "muster start db --abandon-data")
	c.Submit(databaseJob.String(), "--abandon-data").Exits(0, "abandoned: the host volume data")
	expectHome(false)

	home = c.AwaitRunning("db", 1)[0].NodeName
	c.Run("stop", "db", "--purge").Exits(0)
	c.Run("stop", "db", "--purge", "--abandon-data").Exits(0)
	c.Run("stop", "db", "--purge", "--abandon-data").Exits(1, "no job")
	c.Run("node", "remove", home).Exits(0)
}

func TestAJobThatIsPurgedAndRunAgainNeverRunsTwice(t *testing.T) {
	t.Parallel()
	c := startWithVolumes(t)
	dir := rig.TempDir(t)
	journal := filepath.Join(dir, "journal")
	gate := filepath.Join(dir, "gate")
	// The task puts off its end until the gate file exists.
	onStop := fmt.Sprintf("until [ -e %s ]; do sleep 0.05; done; echo down >> %s; kill $!; exit", gate, journal)
	one := job{
		name: "one", group: "disconnect { replace = false }", task: `kill_timeout = "1m"`,
		script: fmt.Sprintf("trap '%s' INT; sleep 900 & echo up >> %s; wait", onStop, journal),
	}
	c.Submit(one.String()).Exits(0)
	expect.Eventually(t, "the first copy", func() bool { return len(linesIn(journal)) == 1 })
	c.Run("node", "cordon", c.AwaitRunning("one", 1)[0].NodeName).Exits(0)

	c.Run("stop", "one", "--purge", "--detach").Exits(0)
	c.Submit(one.String(), "--detach").Exits(0)
	c.AwaitJob("one", "it to wait", func(s *pb.JobStatus) bool { return len(s.Waiting) > 0 })
	c.Run("why", "one").Exits(0, "the job that was purged is still stopping")
	expect.NoError(t, os.WriteFile(gate, nil, 0o644))
	expect.Eventually(t, "the second copy", func() bool { return len(linesIn(journal)) == 3 })
	if got := linesIn(journal); !slices.Equal(got, []string{"up", "down", "up"}) {
		t.Errorf("the copies went %q", got)
	}
}
