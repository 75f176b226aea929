package drivertest

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"muster/internal/testing/expect"
	"muster/internal/testing/rig"
)

func TestAFullEngineDiskLeavesAMarkedGapInAContainersOutput(t *testing.T) {
	t.Parallel()
	e := rig.NewEngine(t)
	disk := e.OwnDisk(100)
	e.Start()
	c := e.Cluster(1)

	// The second line is longer than what is left of the block that has the first.
	script := printNumbers(1, 1) + awaitFile("full") + `printf '2 %010000d\n' 0; ` + awaitFile("free") + printNumbers(3, 10)
	j := newJob(t, c, "batch", "", task{driver: docker, config: `network_mode = "none"`, script: script}).submitDetached()
	a := j.awaitRunning()
	j.awaitLog("1 0")

	ballast := filepath.Join(disk, "ballast")
	if err := os.WriteFile(ballast, make([]byte, 100<<20), 0o600); err == nil {
		t.Fatal("the engine's disk is not full")
	}
	touch(t, c.Nodes[0], a, "full")
	expect.Eventually(t, "the engine to tear a record", func() bool {
		paths, _ := filepath.Glob(filepath.Join(disk, "containers", "*", "*-json.log"))
		if len(paths) != 1 {
			return false
		}
		records, _ := os.ReadFile(paths[0])
		return strings.Contains(string(records), `{"log":"2 0`)
	})
	expect.NoError(t, os.Remove(ballast))
	touch(t, c.Nodes[0], a, "free")

	logs := j.finalLogs()
	if gaps := countGaps(t, logs, 10); gaps != 1 || !strings.Contains(logs, "]\n3 0") {
		t.Errorf("want one gap, in place of the second line:\n%s", logs)
	}
}
