package e2e

import (
	"bytes"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"muster/internal/testing/expect"
	"muster/internal/testing/rig"
	"muster/pb"
)

// The store holds intactText, and damageValue turns it into one of the others, which have the same length.
const (
	intactText     = "sound-value"
	alteredText    = "wrong-value"
	unreadableText = "wrong\"value" // The quote ends a JSON string early.
)

// submitMarkedJob stores a job whose text has intactText, and waits until every node has it on disk.
func submitMarkedJob(t *testing.T, c *rig.Cluster) {
	t.Helper()
	c.Submit(batch{name: "marked", script: "echo " + intactText, job: "parameterized {}"}.String()).Exits(0)
	for _, n := range c.Nodes {
		expect.Eventually(t, "the job on the disk of "+n.Name, func() bool { return databaseHolds(n, "etcd", intactText) })
	}
}

// databaseHolds reports whether the text is in the database file of the etcd directory dir, within a node's data directory.
func databaseHolds(n *rig.Node, dir, text string) bool {
	content, _ := os.ReadFile(filepath.Join(n.Dir, dir, "member", "snap", "db"))
	return bytes.Contains(content, []byte(text))
}

// damageValue overwrites intactText in a node's database file, in place, as a failing disk would.
func damageValue(t *testing.T, n *rig.Node, text string) {
	t.Helper()
	_, _, database := etcdFiles(n)
	content, err := os.ReadFile(database)
	expect.NoError(t, err)
	file, err := os.OpenFile(database, os.O_WRONLY, 0)
	expect.NoError(t, err)
	defer file.Close()
	for offset := range content {
		if bytes.HasPrefix(content[offset:], []byte(intactText)) {
			_, err := file.WriteAt([]byte(text), int64(offset))
			expect.NoError(t, err)
		}
	}
}

// damageWhileRunning damages the value on a running node. It freezes the node meanwhile, so that etcd moves no page.
func damageWhileRunning(t *testing.T, n *rig.Node) {
	t.Helper()
	n.Agent.Signal(syscall.SIGSTOP)
	damageValue(t, n, alteredText)
	n.Agent.Signal(syscall.SIGCONT)
}

// stopAsOutvoted stops a node, and leaves it as if the other members had just found its copy to be damaged.
func stopAsOutvoted(t *testing.T, n *rig.Node) {
	t.Helper()
	n.Stop()
	damageValue(t, n, alteredText)
	expect.NoError(t, os.WriteFile(filepath.Join(n.Dir, "etcd", "damaged"), nil, 0o600))
}

// awaitRefill waits until a node holds an intact copy again, and has set aside the one with the damaged text.
func awaitRefill(t *testing.T, c *rig.Cluster, n *rig.Node, text string) {
	t.Helper()
	expect.Eventually(t, "a fresh copy on "+n.Name, func() bool {
		return databaseHolds(n, "etcd.damaged", text) && databaseHolds(n, "etcd", intactText)
	})
	c.AwaitVoters(len(c.Nodes) - 1 + len(c.Nodes)%2) // The number of voters is always odd.
}

// timesLed returns how often a node has become the leader.
func timesLed(n *rig.Node) int { return strings.Count(n.Log(), "leading the cluster") }

func TestAFollowerWithADamagedValueGetsAFreshCopy(t *testing.T) {
	t.Parallel()
	c := rig.Start(t, 3)
	pids := runOnEveryNode(c, 3)
	submitMarkedJob(t, c)
	n := followers(c)[0]
	for _, text := range []string{alteredText, unreadableText} {
		n.Stop()
		damageValue(t, n, text)
		n.Start()
		awaitRefill(t, c, n, text)
	}
	c.Run("events").Exits(0, "node "+n.Name+" held a damaged copy of the state", "node "+n.Name+" holds a fresh copy")
	expect.Eventually(t, "the warning to go", func() bool {
		return !strings.Contains(c.Run("cluster", "status").Stdout, "damaged")
	})
	samePids(t, pids, rig.Pids(c.AwaitRunning("everywhere", 3)))
}

func TestADamagedMemberThatWinsAnElectionDoesNotLead(t *testing.T) {
	t.Parallel()
	c := rig.Start(t, 3)
	submitMarkedJob(t, c)
	n := c.Leader()
	behind := followers(c)[0]
	absent := followers(c)[1]

	t.Log("of the two that start again, only the damaged one has the log to win")
	behind.Stop()
	c.Run("var", "put", "missed/by", "node="+behind.Name).Exits(0)
	absent.Agent.Kill()
	n.Agent.Kill()
	damageValue(t, n, alteredText)
	led := timesLed(n)
	behind.Start()
	n.Start()
	expect.Eventually(t, "the difference to be found", func() bool { return strings.Contains(behind.Log(), "no majority") })
	n.Agent.Kill() // With only two copies and no majority, it would lead in the end.

	t.Log("the third copy makes a majority")
	absent.Start()
	n.Start()
	awaitRefill(t, c, n, alteredText)
	if timesLed(n) > led {
		t.Errorf("node %s led from its damaged copy", n.Name)
	}
}

func TestALeaderThatIsDamagedAsItRunsHandsOver(t *testing.T) {
	t.Parallel()
	c := rig.Start(t, 3)
	pids := runOnEveryNode(c, 3)
	submitMarkedJob(t, c)
	n := c.Leader()
	other := followers(c)[0]
	damageWhileRunning(t, n)
	other.Stop() // A member compares copies when it starts, so the test need not wait for the interval.
	other.Start()
	awaitRefill(t, c, n, alteredText)
	samePids(t, pids, rig.Pids(c.AwaitRunning("everywhere", 3)))
}

func TestANewMemberIsNotFilledFromADamagedLeader(t *testing.T) {
	t.Parallel()
	c := rig.Start(t, 3)
	submitMarkedJob(t, c)
	n := c.Leader()
	api := n.Control()
	// This is more than etcd keeps of its log, so a new member is sent the database.
	for i := range uint32(700) {
		_, err := api.UpdateSettings(t.Context(), &pb.Settings{KeepRuns: 10 + i%2})
		expect.NoError(t, err)
	}
	flags := []string{"--join", c.Token()}
	c.Run("var", "put", "the-last-write", "a=b").Exits(0)
	expect.Eventually(t, "the writes to be on disk", func() bool { return databaseHolds(n, "etcd", "the-last-write") })
	damageWhileRunning(t, n)
	added := c.Add(flags...)
	awaitRefill(t, c, n, alteredText)
	expect.Eventually(t, "an intact copy on the new member", func() bool { return databaseHolds(added, "etcd", intactText) })
}

func TestTwoCopiesThatDifferAreReportedAndKept(t *testing.T) {
	t.Parallel()
	c := rig.Start(t, 2)
	submitMarkedJob(t, c)
	voter, learner := c.Nodes[0], c.Nodes[1]
	learner.Stop()
	damageValue(t, learner, alteredText)
	learner.Start()
	awaitClusterStatus(t, c, "the copies of the state on nodes a, b differ, and no majority")

	t.Log("a lone voter starts although nothing matches its copy")
	voter.Stop()
	voter.Start()
	awaitClusterStatus(t, c, "no majority")
	if !databaseHolds(learner, "etcd", alteredText) || !databaseHolds(voter, "etcd", intactText) {
		t.Error("a copy was replaced with no majority against it")
	}

	t.Log("a third copy settles it")
	c.Add()
	awaitRefill(t, c, learner, alteredText)
}

func TestADamagedVoterKeepsVotingWhileTheQuorumNeedsIt(t *testing.T) {
	t.Parallel()
	c := rig.Start(t, 3)
	submitMarkedJob(t, c)
	n, absent := followers(c)[0], followers(c)[1]
	stopAsOutvoted(t, n)
	n.Run("cluster", "recover").Exits(1, "differed from the majority's", "recover on another member")
	absent.Agent.Kill()
	n.Start()
	awaitClusterStatus(t, c, "node "+n.Name+" holds a damaged copy of the state, and will not lead")
	c.Run("var", "put", "still/works", "a=b").Exits(0)

	absent.Start()
	awaitRefill(t, c, n, alteredText)
}

func TestADamagedLoneVoterHandsOverToALearner(t *testing.T) {
	t.Parallel()
	c := rig.Start(t, 2)
	submitMarkedJob(t, c)
	n := c.Nodes[0]
	stopAsOutvoted(t, n)
	led := timesLed(n)
	n.Start()
	awaitRefill(t, c, n, alteredText)
	if timesLed(n) > led {
		t.Errorf("node %s led from its damaged copy", n.Name)
	}
}
