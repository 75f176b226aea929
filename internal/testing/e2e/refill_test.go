package e2e

import (
	"bytes"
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

// The state holds soundText, and damage turns it into one of the others.
const (
	soundText      = "sound-value"
	alteredText    = "wrong-value"
	unreadableText = "wrong\"value" // which ends a JSON string early
)

// submitMarked stores a job whose text has soundText, and waits until every node has it on disk.
func submitMarked(t *testing.T, c *rig.Cluster) {
	t.Helper()
	c.Submit(batch{name: "marked", script: "echo " + soundText, job: "parameterized {}"}.String()).Exits(0)
	for _, n := range c.Nodes {
		expect.Eventually(t, "the job on the disk of "+n.Name, func() bool { return databaseHolds(n, "etcd", soundText) })
	}
}

func databaseHolds(n *rig.Node, dir, text string) bool {
	content, _ := os.ReadFile(filepath.Join(n.Dir, dir, "member", "snap", "db"))
	return bytes.Contains(content, []byte(text))
}

// damage overwrites soundText in a node's database file, in place, as a failing disk would.
func damage(t *testing.T, n *rig.Node, text string) {
	t.Helper()
	_, _, database := etcdFiles(n)
	content, err := os.ReadFile(database)
	expect.NoError(t, err)
	file, err := os.OpenFile(database, os.O_WRONLY, 0)
	expect.NoError(t, err)
	defer file.Close()
	for offset := range content {
		if bytes.HasPrefix(content[offset:], []byte(soundText)) {
			_, err := file.WriteAt([]byte(text), int64(offset))
			expect.NoError(t, err)
		}
	}
}

// damageRunning freezes the node meanwhile, so that it moves no page under the damage.
func damageRunning(t *testing.T, n *rig.Node) {
	t.Helper()
	n.Agent.Signal(syscall.SIGSTOP)
	damage(t, n, alteredText)
	n.Agent.Signal(syscall.SIGCONT)
}

// stopOutvoted leaves a node as if its damage had been found just before it stopped.
func stopOutvoted(t *testing.T, n *rig.Node) {
	t.Helper()
	n.Stop()
	damage(t, n, alteredText)
	expect.NoError(t, os.WriteFile(filepath.Join(n.Dir, "etcd", "damaged"), nil, 0o600))
}

func awaitStatus(t *testing.T, c *rig.Cluster, part string) {
	t.Helper()
	expect.Eventually(t, "the status to say: "+part, func() bool { return strings.Contains(c.Run("cluster", "status").Stdout, part) })
}

// awaitRefill waits until a node holds a sound copy again, and has kept the one with the damaged text.
func awaitRefill(t *testing.T, c *rig.Cluster, n *rig.Node, text string) {
	t.Helper()
	expect.Eventually(t, "a fresh copy on "+n.Name, func() bool {
		return databaseHolds(n, "etcd.damaged", text) && databaseHolds(n, "etcd", soundText)
	})
	c.AwaitVoters(len(c.Nodes) - 1 + len(c.Nodes)%2)
}

func timesLed(n *rig.Node) int { return strings.Count(n.Log(), "leading the cluster") }

func followers(c *rig.Cluster) []*rig.Node {
	leader := c.Leader()
	return slices.DeleteFunc(slices.Clone(c.Nodes), func(n *rig.Node) bool { return n == leader })
}

func TestAFollowerWithADamagedValueIsFilledAfresh(t *testing.T) {
	t.Parallel()
	c := rig.Start(t, 3)
	pids := everywhere(c, 3)
	submitMarked(t, c)
	n := followers(c)[0]
	for _, text := range []string{alteredText, unreadableText} {
		n.Stop()
		damage(t, n, text)
		n.Start()
		awaitRefill(t, c, n, text)
	}
	c.Run("events").Exits(0, "node "+n.Name+" held a damaged copy of the state", "node "+n.Name+" holds a fresh copy")
	expect.Eventually(t, "the warning to go", func() bool { return !strings.Contains(c.Run("cluster", "status").Stdout, "damaged") })
	samePids(t, pids, rig.Pids(c.AwaitRunning("everywhere", 3)))
}

func TestADamagedMemberThatWinsAnElectionDoesNotLead(t *testing.T) {
	t.Parallel()
	c := rig.Start(t, 3)
	submitMarked(t, c)
	n, behind, absent := c.Leader(), followers(c)[0], followers(c)[1]

	t.Log("of the two that start again, only the damaged one has the log to win")
	behind.Stop()
	c.Run("var", "put", "missed/by", "node="+behind.Name).Exits(0)
	absent.Agent.Kill()
	n.Agent.Kill()
	damage(t, n, alteredText)
	led := timesLed(n)
	behind.Start()
	n.Start()
	expect.Eventually(t, "the difference to be found", func() bool { return strings.Contains(behind.Log(), "no majority") })
	n.Agent.Kill() // as one of two that differ, it would lead in the end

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
	pids := everywhere(c, 3)
	submitMarked(t, c)
	n, other := c.Leader(), followers(c)[0]
	damageRunning(t, n)
	other.Stop() // it compares when it starts, so the test need not wait for the interval
	other.Start()
	awaitRefill(t, c, n, alteredText)
	samePids(t, pids, rig.Pids(c.AwaitRunning("everywhere", 3)))
}

func TestANewMemberIsNotFilledFromADamagedLeader(t *testing.T) {
	t.Parallel()
	c := rig.Start(t, 3)
	submitMarked(t, c)
	n := c.Leader()
	api := n.Control()
	for i := range uint32(700) { // more than etcd keeps of its log, so that a new member is sent the database
		_, err := api.UpdateSettings(t.Context(), &pb.Settings{KeepRuns: 10 + i%2})
		expect.NoError(t, err)
	}
	flags := []string{"--join", c.Token()}
	c.Run("var", "put", "the-last-write", "a=b").Exits(0)
	expect.Eventually(t, "the writes to be on disk", func() bool { return databaseHolds(n, "etcd", "the-last-write") })
	damageRunning(t, n)
	added := c.Add(flags...)
	awaitRefill(t, c, n, alteredText)
	expect.Eventually(t, "a sound copy on the new member", func() bool { return databaseHolds(added, "etcd", soundText) })
}

func TestTwoCopiesThatDifferAreReportedAndKept(t *testing.T) {
	t.Parallel()
	c := rig.Start(t, 2)
	submitMarked(t, c)
	voter, learner := c.Nodes[0], c.Nodes[1]
	learner.Stop()
	damage(t, learner, alteredText)
	learner.Start()
	awaitStatus(t, c, "the copies of the state on nodes a, b differ, and no majority")

	t.Log("a lone voter starts although nothing matches its copy")
	voter.Stop()
	voter.Start()
	awaitStatus(t, c, "no majority")
	if !databaseHolds(learner, "etcd", alteredText) || !databaseHolds(voter, "etcd", soundText) {
		t.Error("a copy was replaced with no majority against it")
	}

	t.Log("a third copy settles it")
	c.Add()
	awaitRefill(t, c, learner, alteredText)
}

func TestADamagedVoterKeepsVotingWhileTheQuorumNeedsIt(t *testing.T) {
	t.Parallel()
	c := rig.Start(t, 3)
	submitMarked(t, c)
	n, absent := followers(c)[0], followers(c)[1]
	stopOutvoted(t, n)
	n.Run("cluster", "recover").Exits(1, "differed from the majority's", "recover on another member")
	absent.Agent.Kill()
	n.Start()
	awaitStatus(t, c, "node "+n.Name+" holds a damaged copy of the state, and will not lead")
	c.Run("var", "put", "still/works", "a=b").Exits(0)

	absent.Start()
	awaitRefill(t, c, n, alteredText)
}

func TestADamagedLoneVoterHandsOverToALearner(t *testing.T) {
	t.Parallel()
	c := rig.Start(t, 2)
	submitMarked(t, c)
	n := c.Nodes[0]
	stopOutvoted(t, n)
	led := timesLed(n)
	n.Start()
	awaitRefill(t, c, n, alteredText)
	if timesLed(n) > led {
		t.Errorf("node %s led from its damaged copy", n.Name)
	}
}
