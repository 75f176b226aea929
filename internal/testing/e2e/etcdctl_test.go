package e2e

import (
	"encoding/json"
	"os/exec"
	"strings"
	"sync"
	"testing"

	"muster/internal/testing/expect"
	"muster/internal/testing/rig"
)

var buildEtcdctl = sync.OnceValues(exec.Command("go", "-C", "../../../tools", "tool", "-n", "etcdctl").Output)

func etcdctlProgram(t *testing.T) string {
	path, err := buildEtcdctl()
	expect.SkipUnless(t, err == nil, "etcdctl, built from the tools module")
	return strings.TrimSpace(string(path))
}

func TestEtcdctlCanReadAndWatchButNotWrite(t *testing.T) {
	t.Parallel()
	program := etcdctlProgram(t)
	c := rig.Start(t, 2)
	etcdctl := func(node *rig.Node, args ...string) *rig.Process {
		const script = `eval "$("$0" etcd-env)" && exec "$@"`
		cmd := exec.Command("sh", append([]string{"-c", script, rig.Binary(t), program}, args...)...)
		cmd.Env = node.Command().Env
		return rig.Spawn(t, cmd)
	}
	etcdctl(c.Nodes[0], "version").Wait().Exits(0, "etcdctl version: 3.7")

	c.Submit(job{name: "web", script: sleep}.String()).Exits(0)
	for _, node := range c.Nodes { // One is a voter, and one a learner.
		expect.Eventually(t, "the newest format", func() bool { return storedKeys(t, node)["/muster/format"] == "2" })
		all := etcdctl(node, "get", "--prefix", "/muster/").Wait().Exits(0,
			"/muster/format\n2\n", "/muster/leader\n", "/muster/nodes/a\n", "/muster/jobs/default/web\n",
			"/muster/versions/default/web/0000000000\n", `"command":"sh"`, "/placed\n", "/status\n")
		for i, line := range strings.Split(strings.TrimSpace(all.Stdout), "\n") {
			if i%2 == 1 && !json.Valid([]byte(line)) {
				t.Errorf("a value is not JSON: %s", line)
			}
		}
		for _, write := range [][]string{
			{"put", "/muster/format", "3"}, {"del", "--prefix", "/"}, {"lease", "grant", "5"}, {"compact", "2"},
		} {
			etcdctl(node, write...).Wait().Exits(1, "read-only")
		}
	}

	watch := etcdctl(c.Nodes[1], "watch", "--prefix", "/muster/versions/", "--rev", "1")
	expect.Eventually(t, "the watch to catch up", func() bool { return strings.Contains(watch.Stdout(), "web/0000000000") })
	c.Run("scale", "web", "2").Exits(0)
	expect.Eventually(t, "the new version", func() bool {
		return strings.Contains(watch.Stdout(), "PUT\n/muster/versions/default/web/0000000001\n") &&
			strings.Contains(watch.Stdout(), `"count":2`)
	})
}
