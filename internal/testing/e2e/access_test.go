package e2e

import (
	"bytes"
	"os"
	"path/filepath"
	"testing"

	"muster/internal/testing/expect"
	"muster/internal/testing/rig"
)

func TestATokenWorksFromAnotherMachineAndFailsOver(t *testing.T) {
	t.Parallel()
	c := rig.Start(t, 3)
	operator := tokenFor(c, "operator", "--name", "ci")
	viewer := tokenFor(c, "viewer")
	web := rig.File(t, "web.hcl", job{name: "web", script: sleep}.String())
	runWithToken(t, operator, "", "run", web).Exits(0)
	runWithToken(t, operator, "", "var", "put", "nomad/jobs/web", "password=hunter2").Exits(0)
	runWithToken(t, viewer, "", "history", "web").Exits(0, "token:ci")
	runWithToken(t, viewer, "", "events").
		Exits(0, "variable default/nomad/jobs/web written (by token:ci)", "token ci created (by tester@a)")
	runWithToken(t, viewer, "", "stop", "web").Exits(1, "needs a token with the role operator")
	runWithToken(t, viewer, "", "var", "get", "nomad/jobs/web").Exits(1, "role operator")
	runWithToken(t, operator, "", "node", "drain", "a").Exits(1, "role admin")
	runWithToken(t, c.Token(), "", "status").Exits(1, "for nodes to join with")
	runWithToken(t, "hunter2", "", "status").Exits(2, "MUSTER_TOKEN", "not a Muster token")
	runWithToken(t, operator, rig.Start(t, 1).Nodes[0].Address(), "status").Exits(1, "belongs to another cluster")
	runWithToken(t, operator, c.Nodes[0].Host+":7461", "status").Exits(1, "the second of its two ports")
	rig.NewNode(t, "x", "--join", operator).Launch().Wait().Exits(1, "this token is for commands")

	for _, n := range c.Nodes {
		n.Agent.Kill()
		runWithToken(t, operator, "", "status").Exits(0, "web")
		n.Start()
		c.AwaitVoters(3)
	}

	t.Log("revoking it also ends what it is following")
	follower := startWithToken(t, operator, "", "events", "-f")
	expect.Eventually(t, "events", func() bool { return follower.Stdout() != "" })
	c.Run("token", "revoke", "ci").Exits(0)
	follower.Wait().Exits(1, "may have been revoked")

	for _, n := range c.Nodes {
		n.Stop()
		db, err := os.ReadFile(filepath.Join(n.Dir, "etcd", "member", "snap", "db"))
		expect.NoError(t, err)
		leaks := bytes.Contains(db, []byte("hunter2")) || bytes.Contains(db, []byte(viewer))
		if leaks || !bytes.Contains(db, []byte("/muster/vars/")) {
			t.Errorf("the database of %s holds a secret in the clear, or lacks the variable", n.Name)
		}
	}
}

func TestAWorkerRunsTasksButTakesNoCommandWithoutAToken(t *testing.T) {
	t.Parallel()
	c := rig.Start(t, 1)
	worker := c.Add("--join", tokenFor(c, "worker"))
	runOnEveryNode(c, 2)
	c.Run("node", "status", worker.Name).Exits(0, "worker")
	worker.Run("status").Exits(1, "a worker has no say", "MUSTER_TOKEN")
	if _, err := os.Stat(filepath.Join(worker.Dir, "etcd")); err == nil {
		t.Error("a worker has etcd data")
	}
}
