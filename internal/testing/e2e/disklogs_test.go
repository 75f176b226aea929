package e2e

import (
	"os"
	"strings"
	"testing"

	"muster/internal/testing/expect"
	"muster/internal/testing/rig"
)

func TestLogsSayWhatAFullDiskHasCost(t *testing.T) {
	t.Parallel()
	c := rig.Empty(t)
	n := addWithDisk(c, (*rig.Node).OwnDisk)

	const hoard = "seq 200000; cat /dev/zero >$NOMAD_TASK_DIR/hoard; "
	c.Submit(job{name: "evicted", script: hoard + sleep, group: neverReplaced}.String())
	awaitCause(c, "evicted", "its node's disk was nearly full")
	expect.Eventually(t, "the logs to be removed", func() bool { return c.Run("logs", "evicted").Stdout == "" })
	result := c.Run("logs", "evicted").Exits(0, "the node has removed this output, because its disk was nearly full")
	if strings.Contains(result.Stderr, "no output") {
		t.Errorf("logs says that there was no output:\n%s", result.Stderr)
	}
	awaitPressure(c, n, false)

	// This one is within its reservation, and prints only while the disk is full.
	const script = "cd $NOMAD_TASK_DIR; touch waiting; while [ -e waiting ]; do sleep 0.1; done; seq 1000; touch printed; "
	c.Submit(job{name: "unheard", script: script + sleep, group: "ephemeral_disk {\nsize = 10\n}"}.String()).Exits(0)
	waiting := awaitFile(t, n, "waiting")
	c.Run("gc").Exits(0) // Otherwise the node could find room in what the first has left.
	n.FillDisk()
	expect.NoError(t, os.Remove(waiting))
	awaitFile(t, n, "printed")
	const notice = "[muster: 3893 bytes of output were dropped"
	expect.Eventually(t, "the notice", func() bool { return strings.Contains(c.Run("logs", "unheard").Stdout, notice) })
}
