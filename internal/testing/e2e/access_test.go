package e2e

import (
	"bytes"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"muster/internal/testing/expect"
	"muster/internal/testing/rig"
)

// startWithToken runs a command as on another machine. address may be empty.
func startWithToken(t *testing.T, token, address string, args ...string) *rig.Process {
	cmd := rig.Command(t, args...)
	cmd.Env = append(cmd.Env, "MUSTER_TOKEN="+token, "MUSTER_ADDR="+address)
	return rig.Spawn(t, cmd)
}

func withToken(t *testing.T, token, address string, args ...string) rig.Result {
	t.Helper()
	return startWithToken(t, token, address, args...).Wait()
}

func TestATokenWorksFromElsewhereAndFailsOver(t *testing.T) {
	t.Parallel()
	c := rig.Start(t, 3)
	operator, viewer := tokenFor(c, "operator", "--name", "ci"), tokenFor(c, "viewer")
	web := rig.File(t, "web.hcl", job{name: "web", script: sleep}.String())
	withToken(t, operator, "", "run", web).Exits(0)
	withToken(t, operator, "", "var", "put", "nomad/jobs/web", "password=hunter2").Exits(0)
	withToken(t, viewer, "", "history", "web").Exits(0, "token:ci")
	withToken(t, viewer, "", "events").Exits(0, "variable default/nomad/jobs/web written (by token:ci)", "token ci created (by tester@a)")
	withToken(t, viewer, "", "stop", "web").Exits(1, "needs a token with the role operator")
	withToken(t, viewer, "", "var", "get", "nomad/jobs/web").Exits(1, "role operator")
	withToken(t, operator, "", "node", "drain", "a").Exits(1, "role admin")
	withToken(t, c.Token(), "", "status").Exits(1, "for nodes to join with")
	withToken(t, "hunter2", "", "status").Exits(2, "MUSTER_TOKEN", "not a Muster token")
	withToken(t, operator, rig.Start(t, 1).Nodes[0].Address(), "status").Exits(1, "belongs to another cluster")
	withToken(t, operator, c.Nodes[0].Host+":7461", "status").Exits(1, "the second of its two ports")
	rig.NewNode(t, "x", "--join", operator).Launch().Wait().Exits(1, "this token is for commands")

	for _, n := range c.Nodes {
		n.Agent.Kill()
		withToken(t, operator, "", "status").Exits(0, "web")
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
		if expect.NoError(t, err); bytes.Contains(db, []byte("hunter2")) || bytes.Contains(db, []byte(viewer)) || !bytes.Contains(db, []byte("/muster/vars/")) {
			t.Errorf("the database of %s holds a secret in the clear, or lacks the variable", n.Name)
		}
	}
}

func TestATokenKeepsToItsNamespace(t *testing.T) {
	t.Parallel()
	c := rig.Start(t, 1)
	c.Submit(job{name: "payroll", script: sleep}.String()).Exits(0)
	c.Run("var", "put", "payroll/key", "a=b").Exits(0)
	token, alloc := tokenFor(c, "operator", "--namespace", "shop"), c.AwaitRunning("payroll", 1)[0].Id
	shop := func(args ...string) rig.Result { return withToken(t, token, "", args...) }
	shop("run", rig.File(t, "cart.hcl", job{name: "cart", script: sleep}.String())).Exits(0)
	c.Run("status", "cart").Exits(0, "shop")
	shop("run", rig.File(t, "x.hcl", job{name: "x", script: sleep, job: `namespace = "default"`}.String())).Exits(1, "reaches only the namespace shop")
	for _, args := range [][]string{{"status"}, {"events"}, {"var", "list"}, {"status", "payrol"}} {
		if r := shop(args...); strings.Contains(r.Stdout+r.Stderr, "payroll") {
			t.Errorf("%s shows another namespace:\n%s%s", args, r.Stdout, r.Stderr)
		}
	}
	for _, args := range [][]string{
		{"stop", "payroll"}, {"status", "payroll", "--namespace", "default"}, {"logs", alloc}, {"alloc", "stop", alloc}, {"alloc", "status", alloc[:6]},
		{"var", "get", "payroll/key"}, {"var", "delete", "payroll/key", "--namespace", "default"}, {"node", "list"},
	} {
		shop(args...).Exits(1)
	}
}

func TestAWorkerRunsTasksAndHasNoSay(t *testing.T) {
	t.Parallel()
	c := rig.Start(t, 1)
	worker := c.Add("--join", tokenFor(c, "worker"))
	everywhere(c, 2)
	c.Run("node", "status", worker.Name).Exits(0, "worker")
	worker.Run("status").Exits(1, "a worker has no say", "MUSTER_TOKEN")
	if _, err := os.Stat(filepath.Join(worker.Dir, "etcd")); err == nil {
		t.Error("a worker has etcd data")
	}
}

func TestVariablesAreEditedItemByItem(t *testing.T) {
	t.Parallel()
	c := rig.Start(t, 1)
	const pem = "line one\nline two\n"
	c.Run("var", "put", "/db/main/", "user=me", "key=@"+rig.File(t, "key", pem), "--readers", "web-*").Exits(0)
	put := c.Nodes[0].Command("var", "put", "db/main", "password=-", "--remove", "user")
	put.Stdin = strings.NewReader("a=b c\r\n")
	rig.Spawn(t, put).Wait().Exits(0)
	for key, want := range map[string]string{"key": pem, "password": "a=b c"} {
		if got := c.Run("var", "get", "db/main", key).Exits(0).Stdout; got != want {
			t.Errorf("%s is %q, want %q", key, got, want)
		}
	}
	c.Run("var", "list", "db/").Exits(0, "db/main", "web-*")
	c.Run("var", "get", "db/main", "user").Exits(1, `no item "user"`)
	c.Run("var", "get", "db/mian").Exits(1, `did you mean "db/main"`)
	c.Run("var", "put", "db/../x", "a=b").Exits(2, "cannot be a variable's path")
	c.Run("var", "put", "big", "a="+strings.Repeat("x", 70_000)).Exits(2, "at most 64 KiB")
	c.Run("var", "delete", "db/main").Exits(0)
	c.Run("var", "get", "db/main").Exits(1)
}
