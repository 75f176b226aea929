package e2e

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"

	"muster/internal/testing/expect"
	"muster/internal/testing/rig"
	"muster/pb"
)

const (
	stickyDisk     = "ephemeral_disk {\nsticky = true\n}\n"
	neverReplaced  = "reschedule {\nattempts = 0\nunlimited = false\n}\n"
	replacedAtOnce = "reschedule {\ndelay = \"1s\"\ndelay_function = \"constant\"\nattempts = 1\ninterval = \"1h\"\nunlimited = false\n}\n"
)

// fillUnseen fills a node's disk while its agent is held, or what that frees would be filled too.
func fillUnseen(n *rig.Node) (free func()) {
	n.Agent.Signal(syscall.SIGSTOP)
	defer n.Agent.Signal(syscall.SIGCONT)
	return n.FillDisk()
}

func awaitRemoval(t *testing.T, path string) {
	t.Helper()
	expect.Eventually(t, "the removal of "+path, func() bool {
		_, err := os.Stat(path)
		return errors.Is(err, fs.ErrNotExist)
	})
}

func TestAFullDiskCostsNoStickyDiskButThatOfARunaway(t *testing.T) {
	t.Parallel()
	c := rig.Empty(t)
	n := addWithDisk(c, (*rig.Node).OwnDisk)

	c.Submit(job{name: "stopped", script: keeping("stopped", 30) + sleep, group: stickyDisk}.String()).Exits(0)
	stopped := awaitFile(t, n, "stopped")
	c.Run("stop", "stopped").Exits(0)

	// The second alloc of this one has taken its disk over from the first.
	c.Submit(job{name: "db", script: keeping("table", 20) + sleep, group: stickyDisk}.String()).Exits(0)
	first := awaitFile(t, n, "table")
	c.Submit(job{name: "db", script: keeping("index", 1) + sleep, group: stickyDisk}.String()).Exits(0)
	awaitRemoval(t, first)
	table := filepath.Join(filepath.Dir(awaitFile(t, n, "index")), "table")

	// A runaway's successor takes over nothing, and so is as new as it was.
	c.Submit(job{name: "runaway", script: "cat /dev/zero >$NOMAD_TASK_DIR/hoard; " + sleep, group: stickyDisk + replacedAtOnce}.String())
	c.AwaitJob("runaway", "two evictions", func(s *pb.JobStatus) bool {
		return slices.ContainsFunc(s.Allocs, func(a *pb.Alloc) bool { return a.Attempt == 2 && a.State == pb.Alloc_failed })
	})
	awaitPressure(c, n, false)
	c.AwaitRunning("db", 1)

	// The next agent knows of no eviction that would spare the others.
	n.Stop()
	n.Start()
	c.AwaitConnected(n)
	expect.Eventually(t, "db to be stopped", func() bool {
		n.FillDisk() // The agent may let go of some of its reserve.
		return slices.ContainsFunc(c.Job("db").Allocs, func(a *pb.Alloc) bool { return strings.Contains(a.Cause, "disk was nearly full") })
	})
	for _, path := range []string{stopped, table} {
		_, err := os.Stat(path)
		expect.NoError(t, err)
	}

	c.Run("stop", "--purge", "db").Exits(0)
	awaitRemoval(t, table)
}

func TestAWriterOutsideTheAllocsDoesNotGetThemStoppedOneAfterAnother(t *testing.T) {
	t.Parallel()
	c := rig.Empty(t)
	n := addWithDisk(c, (*rig.Node).OwnDisk)
	c.Submit(job{name: "first", script: keeping("first", 20) + sleep, group: neverReplaced}.String()).Exits(0)
	c.Submit(job{name: "steady", script: keeping("steady", 15) + sleep}.String()).Exits(0)
	awaitFile(t, n, "first")
	awaitFile(t, n, "steady")
	steady := rig.Pids(c.AwaitRunning("steady", 1))

	fillUnseen(n)
	awaitCause(c, "first", "its node's disk was nearly full")
	awaitPressure(c, n, false)

	free := fillUnseen(n)
	expect.Eventually(t, "the node to give up", func() bool { return strings.Contains(n.Log(), "stopping an alloc would not help") })
	samePids(t, steady, rig.Pids(c.AwaitRunning("steady", 1)))

	// An alloc that fills the disk itself is still stopped.
	free()
	awaitPressure(c, n, false)
	c.Submit(job{name: "hog", script: "cat /dev/zero >$NOMAD_TASK_DIR/hoard; " + sleep, group: neverReplaced}.String())
	awaitCause(c, "hog", "its node's disk was nearly full")
	samePids(t, steady, rig.Pids(c.AwaitRunning("steady", 1)))
}
