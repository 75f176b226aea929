package drivertest

import (
	"os"
	"path/filepath"
	"testing"

	"muster/internal/testing/expect"
	"muster/internal/testing/rig"
	"muster/pb"
)

const noRestart = "restart {\ndelay = \"1h\"\n}"

func TestAContainerThatLosesAProcessForMemory(t *testing.T) {
	t.Parallel()
	c := rig.StartWithEngine(t, 1)

	parallel(t, "does not run on", func(t *testing.T) {
		j := newJob(t, c, "service", noRestart, task{driver: docker, settings: limitOf32, script: allocate(128) + "; " + idleScript})
		j.submitDetached().awaitCause(killedAt32)
	})

	parallel(t, "does not hide behind a command", func(t *testing.T) {
		script := awaitFile("gate") + allocate(128) + "; " + idleScript
		j := runService(t, c, noRestart, task{driver: docker, settings: limitOf32, script: script})
		j.sh("touch /local/gate; sleep 600")
		j.awaitCause(killedAt32)
	})

	parallel(t, "is not blamed for a command", func(t *testing.T) {
		j := runService(t, c, noRestart, task{driver: docker, settings: limitOf32, script: awaitFile("gate") + "exit 3"})
		j.sh("exec " + allocate(128)).Exits(137)
		j.sh("true").Exits(0)
		touch(t, c.Nodes[0], j.awaitRunning(), "gate")
		j.awaitCause("exited with code 3")
	})
}

func TestAKillInAContainerIsReportedIfNoAgentWasWatching(t *testing.T) {
	t.Parallel()
	c := rig.StartWithEngine(t, 1)
	j := newJob(t, c, "batch", "", task{driver: docker, settings: limitOf32, script: awaitFile("gate") + allocate(128) + " | cat"})
	a := j.submitDetached().awaitRunning()

	n := c.Nodes[0]
	n.Stop()
	touch(t, n, a, "gate")
	expect.Eventually(t, "the task's end", func() bool { return !rig.Alive(pid(a)) })
	n.Start()
	if a := j.awaitCause(killedAt32); a.State != pb.Alloc_failed {
		t.Errorf("the alloc is %s", a.State)
	}
}

func TestAServiceThatLostAProcessWhileNoAgentWasWatchingDoesNotRunOn(t *testing.T) {
	t.Parallel()
	c := rig.StartWithEngine(t, 1)
	script := awaitFile("gate") + allocate(128) + "; touch /local/lost; " + idleScript
	damaged := runService(t, c, noRestart, task{driver: docker, settings: limitOf32, script: script})
	whole := runService(t, c, noRestart, task{driver: docker, settings: limitOf32, script: idleScript})
	whole.sh("exec " + allocate(128)).Exits(137)
	a, wholePid := damaged.awaitRunning(), pid(whole.awaitRunning())
	whole.sh("sleep 1").Exits(0)

	n := c.Nodes[0]
	n.Stop()
	touch(t, n, a, "gate")
	expect.Eventually(t, "the kill", func() bool {
		_, err := os.Stat(localFile(n, a, "lost"))
		return err == nil
	})
	n.Start()
	damaged.awaitCause(killedAt32)
	whole.sh("true").Exits(0)
	if !rig.Alive(wholePid) {
		t.Error("a service was ended for a command that had been killed beside it")
	}
}

// The parent of the engine's groups stands in for the host.
func TestTheHostsShortageIsNotTakenForAContainersLimit(t *testing.T) {
	t.Parallel()
	c := rig.StartWithEngine(t, 1)
	n := c.Nodes[0]
	bystander := runService(t, c, noRestart, task{driver: docker, script: idleScript})
	j := newJob(t, c, "batch", "", task{
		driver: docker, settings: "resources {\nmemory = 256\n}", script: awaitFile("gate") + allocate(128) + " | cat; " + idleScript,
	})
	a := j.submitDetached().awaitRunning()

	rig.LimitMemory(t, filepath.Dir(rig.Cgroup(t, pid(a), "memory")), 48)
	touch(t, n, a, "gate")
	j.awaitCause(killedByHost)
	bystander.sh("true").Exits(0)
}
