package chaos

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"muster/internal/testing/expect"
	"muster/internal/testing/rig"
	"muster/pb"
)

// stallLength is twice the node's timeout.
const stallLength = 10 * time.Second

// newNodeWithRole returns the cluster's next node, which has not been started.
func (s *scenario) newNodeWithRole(role string) *rig.Node {
	s.t.Helper()
	n := s.NewNode()
	if len(s.Nodes) > 1 {
		n.Flags = []string{"--join", s.Token("--role", role)}
	}
	return n
}

// addVictim adds a node whose disk can be stalled.
func (s *scenario) addVictim(role string) {
	s.t.Helper()
	s.victim = s.newNodeWithRole(role)
	s.victim.OwnExt4Disk(256)
	// With its log on that disk, the agent cannot write that either.
	s.victim.StartThrough(fmt.Sprintf("exec 2>>%s; exec", filepath.Join(s.victim.Dir, "agent.log")))
	s.AwaitConnected(s.victim)
}

// wantNoneDisconnected looks in the history, which also shows a moment that a poll would miss.
func (s *scenario) wantNoneDisconnected() {
	s.t.Helper()
	for line := range strings.Lines(s.observer.Run("events").Exits(0).Stdout) {
		if strings.Contains(line, "disconnected") {
			s.t.Errorf("a node was given up on: %s", line)
		}
	}
}

// checkedByFile is a service whose check passes until the journal has the file "sick".
const checkedByFile = `service {
name = "checked"
check {
type = "script"
task = "t0"
command = "sh"
args = ["-c", "test ! -e $JOURNAL/sick || exit 2"]
interval = "1s"
timeout = "30s"
}
}`

// chatty writes much more than a pipe holds once the journal has the file "talk", and then says that it has.
var chatty = waitForFile("talk") + "; seq 100000; touch talked; " + idle

func TestAWorkerWithAStalledDiskKeepsItsWork(t *testing.T) {
	s := newScenario(t, 3)
	s.addVictim("worker")
	originals := s.placeOnVictim(
		job{name: "web"},
		job{name: "tethered", disconnect: `stop_on_client_after = "8s"`},
		job{name: "checked", group: checkedByFile},
		job{name: "chatty", scripts: []string{chatty}},
		job{name: "unwanted"},
	)
	leader := s.Leader()
	s.observer = s.Others(leader)[0]

	resume := s.victim.StallDisk()
	stalled := time.Now()
	// The stop is an update that the worker cannot record, and a new leader sends it another.
	s.run([]string{"stop", "unwanted", "--detach"})
	leader.Stop()

	s.createFile("talk")
	expect.Eventually(t, "a task to get rid of its output", func() bool { return s.hasFile("talked") })
	s.createFile("sick")
	s.awaitJob("checked", "a failing check", func(j *pb.JobStatus) bool {
		return slices.ContainsFunc(j.Allocs, func(a *pb.Alloc) bool { return strings.Contains(a.Cause, "check") })
	})
	await(t, "the node to say what is wrong", func() string { return s.node(s.victim).DiskPressure },
		func(pressure string) bool { return strings.Contains(pressure, "does not answer") })
	checkThroughout(t, stallLength-time.Since(stalled), func() { s.wantStarts("web", 1) })
	resume()

	s.awaitOnly("unwanted")
	s.wantNoneDisconnected()
	for _, name := range []string{"web", "tethered", "checked", "chatty"} {
		s.wantStarts(name, 1)
		s.awaitOnly(name, originals[name])
	}
	await(t, "all of the output", func() int { return strings.Count(s.observer.Run("logs", "chatty", "--raw").Stdout, "\n") },
		func(lines int) bool { return lines == 100000 })
}

func TestALeaderWithAStalledDiskFollowsItsSuccessor(t *testing.T) {
	t.Parallel()
	s := &scenario{t: t, journal: newJournal(t), Network: rig.StartNetwork(t, 0)}
	s.addVictim("member") // The node that founds a cluster leads it.
	s.observer = s.Add()
	s.Add()
	s.AwaitVoters(3)
	original := s.placeOnVictim(job{name: "web"})["web"]

	resume := s.victim.StallDisk()
	s.submit(job{name: "other", group: pinnedTo(s.observer)})
	checkThroughout(t, stallLength, func() { s.wantStarts("web", 1) })
	resume()

	s.AwaitVoters(3)
	s.wantNoneDisconnected()
	s.awaitSurvivor("web", original)
}

// hasFile reports whether a task has made a file in the journal's directory.
func (j *journal) hasFile(name string) bool {
	_, err := os.Stat(filepath.Join(j.dir, name))
	return err == nil
}
