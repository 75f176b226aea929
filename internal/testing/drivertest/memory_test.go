package drivertest

import (
	"fmt"
	"path/filepath"
	"syscall"
	"testing"

	"muster/internal/testing/expect"
	"muster/internal/testing/rig"
	"muster/pb"
)

// allocate returns a command that needs so much memory.
func allocate(mib int) string { return fmt.Sprintf("dd if=/dev/zero of=/dev/null count=1 bs=%dM", mib) }

const (
	limitOf32    = "resources {\nmemory = 32\n}"
	killedAt32   = "out of memory: killed at its limit of 32 MiB"
	killedByHost = "out of memory: killed because the host ran short"
)

// A pipeline has the exit code of its last command, which here succeeds.
func testChildOutOfMemory(t *testing.T, c *rig.Cluster, driver string) {
	runBatch(t, c, "", task{driver: driver, settings: limitOf32, script: allocate(128) + " | cat"}).Exits(137, killedAt32)
}

func TestAServiceDoesNotRunOnWithoutAProcessThatWasKilledForMemory(t *testing.T) {
	t.Parallel()
	needRoot(t)
	c := rig.Start(t, 1)
	for _, driver := range []string{rawExec, exec} {
		j := newJob(t, c, "service", "restart {\ndelay = \"1h\"\n}", task{
			driver: driver, settings: limitOf32, script: allocate(128) + "; " + idleScript,
		})
		j.submitDetached().awaitCause(killedAt32)
	}
}

// awaitGo is a script that goes on when its task is sent SIGUSR1.
const awaitGo = `trap 'go=1' USR1; echo ready; until [ "$go" ]; do sleep 0.05; done; `

func TestAKillForMemoryIsReportedIfNothingWasWatching(t *testing.T) {
	t.Parallel()
	needRoot(t)
	for name, keeperToo := range map[string]bool{"no agent": false, "no agent and no keeper": true} {
		parallel(t, name, func(t *testing.T) {
			c := rig.Start(t, 1)
			j := newJob(t, c, "batch", "", task{driver: rawExec, settings: limitOf32, script: awaitGo + allocate(128) + " | cat"})
			j.submitDetached().awaitLog("ready")
			main := pid(j.awaitRunning())

			n := c.Nodes[0]
			n.Stop()
			if keeperToo {
				keeper := n.Keeper()
				expect.NoError(t, syscall.Kill(keeper, syscall.SIGKILL))
				expect.Eventually(t, "the keeper's end", func() bool { return !rig.Alive(keeper) })
			}
			expect.NoError(t, syscall.Kill(main, syscall.SIGUSR1))
			expect.Eventually(t, "the task's end", func() bool { return !rig.Alive(main) })
			n.Start()
			if a := j.awaitCause(killedAt32); a.State != pb.Alloc_failed {
				t.Errorf("the alloc is %s", a.State)
			}
		})
	}
}

// The parent of the node's groups stands in for the host. The task has been at its own limit before, with cached files.
func TestTheHostsShortageIsNotTakenForTheTasksLimit(t *testing.T) {
	t.Parallel()
	needRoot(t)
	c := rig.Start(t, 1)
	j := newJob(t, c, "batch", "", task{
		driver: rawExec, settings: "resources {\nmemory = 64\n}",
		script: "truncate -s 96M sparse; cat sparse > /dev/null; " + awaitGo + allocate(48) + " | cat",
	})
	j.submitDetached().awaitLog("ready")
	main := pid(j.awaitRunning())

	rig.LimitMemory(t, filepath.Dir(rig.Cgroup(t, main, "memory")), 24)
	expect.NoError(t, syscall.Kill(main, syscall.SIGUSR1))
	j.awaitCause(killedByHost)
}
