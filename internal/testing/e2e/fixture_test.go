package e2e

import (
	"flag"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"muster/internal/testing/expect"
	"muster/internal/testing/rig"
	"muster/pb"
	"muster/store"
)

var writeFixtures = flag.Bool("write-fixtures", false, "save a data directory and a backup of the present format")

const fixturePassphrase = "not a secret"

func runTar(t *testing.T, args ...string) {
	t.Helper()
	if out, err := exec.Command("tar", args...).CombinedOutput(); err != nil {
		t.Fatalf("tar: %v\n%s", err, out)
	}
}

// saveFixtures writes a backup and a data directory of this build to stem.backup and stem.tar.gz.
func saveFixtures(t *testing.T, stem string) {
	c := rig.Start(t, 1)
	for _, edition := range []string{"1", "2"} {
		c.Submit(job{name: "web", script: sleep + edition, count: 2}.String()).Exits(0)
	}
	c.Run("tag", "web", "0", "first").Exits(0)
	c.Run("stop", "web").Exits(0)
	const leapDay = "periodic {\ncrons = [\"0 2 29 2 *\"]\ncatch_up = \"none\"\n}"
	c.Submit(batch{name: "report", script: "echo all done", job: leapDay}.String()).Exits(0)
	c.Run("trigger", "report").Exits(0)
	c.Run("var", "put", "nomad/jobs/web", "password=hunter2").Exits(0)
	c.Run("cluster", "set", "keep_versions=7").Exits(0)
	tokenFor(c, "viewer", "--name", "dashboard")
	// A scale during a rollout puts a feature in use.
	c.Submit(job{name: "api", script: sleep + "1", update: "canary = 1"}.String()).Exits(0)
	c.Submit(job{name: "api", script: sleep + "2", update: "canary = 1"}.String()).Exits(4)
	c.Run("scale", "api", "2").Exits(0)
	c.Run("stop", "api").Exits(0)
	c.Run("cluster", "backup", stem+".backup", "--passphrase-file", rig.File(t, "phrase", fixturePassphrase)).Exits(0)
	n := c.Nodes[0]
	n.Stop()
	n.Crash()
	runTar(t, "-czf", stem+".tar.gz", "--sparse", "--owner=0", "--group=0", "--exclude=*.tmp",
		"-C", n.Dir, "node.json", "etcd", "agent.db", "keeper.db", "allocs")
}

func TestFixturesOfEveryFormatOpenWithAllTheirData(t *testing.T) {
	t.Parallel()
	present, err := filepath.Abs(fmt.Sprintf("testdata/format-%d", store.Format))
	expect.NoError(t, err)
	if *writeFixtures {
		saveFixtures(t, present)
	}
	_, err = os.Stat(present + ".backup")
	expect.NoError(t, err)

	fixtures, _ := filepath.Glob("testdata/format-*")
	for _, fixture := range fixtures {
		t.Run(filepath.Base(fixture), func(t *testing.T) {
			c := rig.Empty(t)
			n := c.Next()
			if strings.HasSuffix(fixture, ".backup") {
				phrase := rig.File(t, "phrase", fixturePassphrase)
				n.Run("cluster", "restore", fixture, "--name", n.Name, "--passphrase-file", phrase).Exits(0)
			} else {
				runTar(t, "-xzf", fixture, "--no-same-owner", "-C", n.Dir)
			}
			n.Start()
			c.AwaitConnected(n)
			c.Run("history", "web", "--diff").Exits(0, "tag:first", "stopped", "sleep 9002")
			c.Run("logs", awaitRuns(t, c, "report", 1, pb.Run_succeeded)[0].Id).Exits(0, "all done")
			c.Run("var", "get", "nomad/jobs/web").Exits(0, "hunter2")
			c.Run("token", "list").Exits(0, "dashboard")
			c.Run("cluster", "status").Exits(0, "keep_versions=7")
			expect.Eventually(t, "the newest format", func() bool { return storedKeys(t, n)["/muster/format"] == fmt.Sprint(store.Format) })
			c.Run("revert", "web", "first").Exits(0)
			c.AwaitRunning("web", 2)
		})
	}
}
