package e2e

import (
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"muster/internal/testing/expect"
	"muster/internal/testing/rig"
	"muster/pb"
)

func TestStandbysReplaceDeadVoters(t *testing.T) {
	t.Parallel()
	c := rig.Start(t, 1)
	c.Run("cluster", "set", "replace_member_after=3s").Exits(0)
	token := c.Token()
	for range 6 {
		c.Next("--join", token).Launch()
	}
	c.AwaitConnected(c.Nodes...)
	voters := c.AwaitVoters(5)
	c.Run("cluster", "status").Exits(0, "2 voters", "2 standbys")

	leader := c.Leader()
	other := voters[slices.IndexFunc(voters, func(n *rig.Node) bool { return n != leader })]
	leader.Crash()
	other.Crash()
	var acknowledged []string
	expect.Eventually(t, "the standbys to be voters", func() bool {
		name := fmt.Sprint("job-", len(acknowledged))
		if c.Submit(batch{name: name, script: "true"}.String(), "--detach").Code == 0 {
			acknowledged = append(acknowledged, name)
		}
		time.Sleep(200 * time.Millisecond) // This paces the load.
		return strings.Contains(c.Run("cluster", "status", "--json").Stdout, `"failure_tolerance": 2`)
	})
	if voters := c.AwaitVoters(5); slices.Contains(voters, leader) || slices.Contains(voters, other) {
		t.Error("a dead node still votes")
	}
	for _, name := range acknowledged {
		awaitRuns(t, c, name, 1, pb.Run_succeeded)
	}
	c.Run("events").Exits(0, "node "+other.Name+" is dead, and has lost its seat")

	t.Log("one that comes back stands by")
	other.Start()
	expect.Eventually(t, "it to give up its etcd", func() bool { return strings.Contains(other.Log(), "standing by") })
	c.AwaitConnected(other)
	other.Run("node", "status", other.Name).Exits(0, "standby")
}

func TestNewMembersTakeOverFromOldOnes(t *testing.T) {
	t.Parallel()
	c := rig.Start(t, 3)
	c.Run("cluster", "set", "replace_member_after=3s").Exits(0)
	old := slices.Clone(c.Nodes)
	worker := c.Add("--join", tokenFor(c, "worker"))
	for range 3 {
		c.Add()
	}
	// Commands go to the first node that runs, and a worker takes none. So it goes last.
	c.Nodes = append(slices.DeleteFunc(c.Nodes, func(n *rig.Node) bool { return n == worker }), worker)
	c.AwaitVoters(5)
	old[0].Crash()
	expect.Eventually(t, "the standby to take over", func() bool { return !slices.Contains(c.AwaitVoters(5), old[0]) })
	old[1].Crash()
	old[2].Crash()
	c.AwaitVoters(3)

	t.Log("a worker knows the new members")
	c.AwaitConnected(worker)
	worker.Stop()
	worker.Start()
	c.AwaitConnected(worker)
}

func TestTheLeaderAndDeadMembersCanBeRemovedButNotTheLast(t *testing.T) {
	t.Parallel()
	c := rig.Start(t, 4)
	wantRemoved := func(n *rig.Node) {
		t.Helper()
		n.Agent.Wait().Exits(1, "has been removed from the cluster")
		n.Launch().Wait().Exits(1, "has been removed from the cluster", "move its data directory away")
	}
	pids := runOnEveryNode(c, 4)
	leader := c.Leader()
	leader.Run("node", "remove", leader.Name).Exits(1, "--force")
	leader.Run("node", "remove", leader.Name, "--force").Exits(0, "removed")
	wantRemoved(leader)
	allGone(t, map[string]int{leader.Name: pids["everywhere["+leader.Name+"]"]})

	dead := c.AwaitVoters(3)[2]
	dead.Crash()
	c.Run("node", "remove", dead.Name, "--force").Exits(0)
	dead.Launch()
	wantRemoved(dead)

	t.Log("two voters become one, and that one can still be removed")
	last := c.AwaitVoters(1)[0]
	c.AwaitNodes("a learner", func(nodes []*pb.Node) bool {
		return slices.ContainsFunc(nodes, func(n *pb.Node) bool { return n.Role == pb.NodeRecord_learner })
	})
	c.Run("node", "remove", last.Name, "--force").Exits(0)
	last.Agent.Wait().Exits(1)
	only := c.AwaitVoters(1)[0]
	c.Run("node", "remove", only.Name, "--force").Exits(1, "the only member")
	c.Run("cluster", "status").Exits(0, "has one voter", "Cure: join 2 more members")
}

func TestAMemberThatCannotBeReachedStaysAStandby(t *testing.T) {
	t.Parallel()
	c := rig.Start(t, 2)
	hidden := c.Add("--advertise", rig.NewHost())
	expect.Eventually(t, "a warning", func() bool {
		return strings.Contains(c.Run("cluster", "status").Stdout, "node c cannot be reached at")
	})
	expect.Eventually(t, "the node to say so", func() bool { return strings.Contains(hidden.Log(), "--advertise") })
	c.Run("node", "status", "c").Exits(0, "standby")
	hidden.Stop()
	hidden.Flags = nil
	hidden.Start()
	c.AwaitVoters(3)
}

func TestANodeKeepsItsIdentityAtANewAddress(t *testing.T) {
	t.Parallel()
	c := rig.Start(t, 1)
	first := c.Nodes[0]
	worker := c.Add("--join", tokenFor(c, "worker"))
	pids := runOnEveryNode(c, 2)
	move := func(n *rig.Node) {
		t.Helper()
		n.Stop()
		n.Host = rig.NewHost()
		n.Start()
		expect.Eventually(t, "the new address of "+n.Name, func() bool {
			return strings.Contains(first.Run("cluster", "status").Stdout, n.Host) &&
				strings.Contains(first.Run("node", "list").Stdout, n.Host)
		})
		c.AwaitConnected(c.Nodes...)
	}
	move(first) // The worker knows no other address.
	samePids(t, pids, rig.Pids(c.AwaitRunning("everywhere", 2)))

	c.Add()
	c.Add()
	for _, n := range c.AwaitVoters(3) {
		move(n)
		c.AwaitVoters(3)
	}
	expect.Eventually(t, "the worker to know every member", func() bool {
		known := identityOf(t, worker).Members
		unknownMember := func(n *rig.Node) bool { return n != worker && !slices.Contains(known, n.Address()) }
		return len(known) == 3 && !slices.ContainsFunc(c.Nodes, unknownMember)
	})
}

func TestVotersAreOneThreeOrFive(t *testing.T) {
	t.Parallel()
	c := rig.Start(t, 1)
	for _, want := range []string{
		"learner voter", "voter voter voter", "learner voter voter voter",
		"voter voter voter voter voter", "standby voter voter voter voter voter",
	} {
		c.Add()
		c.AwaitNodes(want, func(nodes []*pb.Node) bool {
			var roles []string
			for _, n := range nodes {
				roles = append(roles, n.Role.String())
			}
			slices.Sort(roles)
			return strings.Join(roles, " ") == want
		})
	}
	// Even a standby takes commands, and runs tasks.
	standby := c.Nodes[5]
	standby.Run("run", "--name", "each", "--type", "system", "--", "sh", "-c", "echo here; "+sleep).Exits(0, "6 allocs healthy")
	standby.Run("logs", "each").Exits(0, "each[a] a | here", "each[f] f | here")
}

func TestARemovalSaysWhenTheClusterCanTakeFewerFailures(t *testing.T) {
	t.Parallel()
	c := rig.Start(t, 3)
	c.AwaitVoters(3)
	spare := c.Add("--join", c.Token())
	c.AwaitConnected(spare)
	if said := c.Run("node", "remove", spare.Name).Exits(0).Stderr; strings.Contains(said, "lowers") {
		t.Errorf("removing the fourth member gave %q", said)
	}
	last := c.Nodes[2]
	c.Nodes[0].Run("node", "remove", last.Name).Exits(0, "lowers the failures that the cluster can take from 1 to 0")
}
