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
	t.Run("read from its files", func(t *testing.T) { testTornRecord(t, false, "3") })
	// The engine itself gives nothing of the line that has the torn record.
	t.Run("asked of the engine", func(t *testing.T) { testTornRecord(t, true, "4") })
}

// testTornRecord has the engine tear the second line, and checks with which line the output goes on.
func testTornRecord(t *testing.T, compress bool, next string) {
	t.Parallel()
	e := rig.NewEngine(t)
	disk := e.OwnDisk(100)
	e.Start()
	c := e.Cluster(1)

	// The second line is longer than what is left of the block that has the first.
	script := printNumbers(1, 1) + awaitFile("full") + `printf '2 %010000d\n' 0; ` + awaitFile("free") + printNumbers(3, 10)
	j := newJob(t, c, "batch", "", task{driver: docker, config: smallEngineLog(compress), script: script}).submitDetached()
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

	// With the agent away, the log does not grow between its requests, which could widen the gap.
	c.Nodes[0].Stop()
	touch(t, c.Nodes[0], a, "free")
	expect.Eventually(t, "the container to end", func() bool { return !rig.Alive(pid(a)) })
	c.Nodes[0].Start()

	logs := j.finalLogs()
	if gaps := countGaps(t, logs, 10); gaps != 1 || !strings.Contains(logs, "]\n"+next+" 0") {
		t.Errorf("want one gap, in place of the second line:\n%s", logs)
	}
}
