package e2e

import (
	"fmt"
	"net"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"muster/internal/testing/expect"
	"muster/internal/testing/rig"
	"muster/pb"
)

func TestASystemJobFollowsTheNodes(t *testing.T) {
	t.Parallel()
	c := rig.Start(t, 1, "--label", "role=web")
	c.Submit(job{name: "proxy", script: sleep, job: "type = \"system\"\n" + constraint("meta.role", "web")}.String()).
		Exits(0, "1 alloc healthy")
	first := rig.Pids(awaitAllocsOn(c, "proxy", "a"))
	c.Submit(job{name: "backup", script: sleep, job: "type = \"system\"\ndatacenters = [\"eu-*\"]"}.String()).
		Exits(3, "node a outside the datacenters eu-*")

	t.Log("nodes join")
	b := c.Add("--label", "role=web")
	late := c.Add("--label", "role=db", "--datacenter", "eu-1")
	leaving := awaitAllocsOn(c, "proxy", "a", "b")[1:]
	awaitAllocsOn(c, "backup", "c")

	t.Log("labels change")
	for node, role := range map[*rig.Node]string{b: "role=db", late: "role=web"} {
		node.Stop()
		node.Flags[1] = role
		node.Start()
		c.AwaitConnected(c.Nodes...)
	}
	samePids(t, first, rig.Pids(awaitAllocsOn(c, "proxy", "a", "c")[:1]))
	allGone(t, rig.Pids(leaving))

	t.Log("a node gains room")
	const most = "resources { memory = 60000 }"
	c.Submit(job{name: "hog", script: sleep, job: constraint("node.unique.name", "b"), task: most}.String()).Exits(0)
	c.Submit(job{name: "cache", script: sleep, job: `type = "system"`, task: most}.String(), "--detach").Exits(0)
	awaitAllocsOn(c, "cache", "a", "c")
	c.Run("why", "cache").Exits(0, "needs 60000 MiB; the most free is 40000 MiB, on b")
	c.Run("stop", "hog").Exits(0)
	awaitAllocsOn(c, "cache", "a", "b", "c")
}

func TestImportantWorkPreempts(t *testing.T) {
	t.Parallel()
	c := rig.Start(t, 1)
	const port = "network {\nport \"http\" { static = 7480 }\n}"
	// A server that finds its port taken exits, and is not started again.
	serving := func(name string, priority int) string {
		return job{
			name: name, job: fmt.Sprintf("priority = %d", priority), group: port + "\nrestart {\nattempts = 0\n}",
			task: fmt.Sprintf("shutdown_delay = \"300ms\"\nenv { ANSWER = %q }", name),
		}.with(rig.ServerConfig(t))
	}
	awaitAnswer := func(want string) {
		t.Helper()
		expect.Eventually(t, "an answer from "+want, func() bool {
			return answerAt(net.JoinHostPort(c.Nodes[0].Host, "7480")) == want
		})
	}
	c.Submit(serving("low", 20)).Exits(0)
	awaitAnswer("low")

	c.Submit(serving("peer", 29)).Exits(3, "port 7480 is taken on node a")
	c.Run("stop", "peer", "--purge").Exits(0)

	c.Run("cluster", "set", "preemption=off").Exits(0)
	c.Submit(serving("high", 30)).Exits(3, "port 7480 is taken on node a")
	c.Run("stop", "high", "--purge").Exits(0)
	c.Run("cluster", "set", "preemption=on").Exits(0)

	c.Run("plan", rig.File(t, "high.hcl", serving("high", 30))).Exits(0, "preempt  low[0]", "1 to start, 1 to preempt")
	c.Submit(serving("high", 30)).Exits(0)
	awaitAnswer("high")
	high := c.Job("high").Allocs
	low := c.Job("low").Allocs
	if len(high) != 1 || low[0].PreemptedBy != high[0].Id {
		t.Errorf("want one alloc of high, named by the one that it evicted; got %v and %v", high, low)
	}
	c.Run("status", "low").Exits(0, "preempted by alloc "+high[0].Id[:8]+" of high", "port 7480 is taken")

	c.Run("stop", "high").Exits(0)
	awaitAnswer("low")
}

func TestWaitingWorkIsExplainedInAmounts(t *testing.T) {
	t.Parallel()
	c := rig.Start(t, 1, "--label", "disk=ssd", "--memory", "500")
	c.Add("--label", "disk=hdd")
	c.Add()
	file := rig.File(t, "db.hcl", job{
		name:   "db",
		script: sleep,
		job:    constraint("meta.disk", "ssd"),
		task:   "resources { memory = 512 }",
	}.String())
	reasons := []string{
		"1 alloc of db.app fits nowhere:",
		"needs 512 MiB; the most free is 500 MiB, on a",
		`${meta.disk} = "ssd" rules out 2 nodes`,
	}
	c.Run("plan", file).Exits(0, reasons...)
	c.Run("run", file).Exits(3, reasons...)
	c.Run("status", "db").Exits(0, reasons...)
	c.Run("why", "db").Exits(0, reasons...)

	c.Add("--label", "disk=ssd")
	c.AwaitJob("db", "its deployment", func(s *pb.JobStatus) bool { return s.Deployment.GetState() == pb.Deployment_succeeded })
	c.Run("why", "db").Exits(0, "Nothing of db is waiting")
	c.Run("alloc", "status", awaitAllocsOn(c, "db", "d")[0].Id).Exits(0, "d, with a score of")
}

func TestAFullDiskBlocksPlacementUntilItIsFreed(t *testing.T) {
	t.Parallel()
	disk := rig.TempDir(t)
	err := syscall.Mount("tmpfs", disk, "tmpfs", 0, "size=64m")
	expect.SkipUnless(t, err == nil, "the right to mount a tmpfs")
	t.Cleanup(func() { expect.NoError(t, syscall.Unmount(disk, syscall.MNT_DETACH)) })

	// A sixth node keeps no cluster state, and needs no room for it.
	c := rig.Start(t, 5)
	node := rig.NewNode(t, "small", "--join", c.Token())
	node.Dir = disk
	node.Start()
	c.AwaitConnected(node)

	var usage syscall.Statfs_t
	expect.NoError(t, syscall.Statfs(disk, &usage))
	ballast := filepath.Join(disk, "ballast")
	expect.NoError(t, os.WriteFile(ballast, make([]byte, int64(usage.Bavail)*usage.Bsize-512<<10), 0o600))
	expect.Eventually(t, "disk pressure", func() bool { return strings.Contains(c.Run("node", "list").Stdout, "nearly full") })
	c.Submit(job{name: "web", script: sleep, job: constraint("node.unique.name", "small")}.String()).
		Exits(3, "node small short of disk")

	expect.NoError(t, os.Remove(ballast))
	awaitAllocsOn(c, "web", "small")
}

func TestPlanSaysWhatANodeLacksAndWhatHoldsAGroupThere(t *testing.T) {
	t.Parallel()
	c := rig.Start(t, 1)
	file := func(setting string) string {
		return rig.File(t, "db.hcl", job{
			name: "db", script: sleep, group: `volume "v" { source = "db" }`,
			task: "template {\ndestination = \"local/conf\"\ndata = \"first\\n" + setting + "\\nlast\"\n}",
		}.String())
	}
	c.Run("plan", file("a")).Exits(0, "has data on its node (the host volume db), so it stays there", "replace = false",
		"node a without the host volume db")
	c.Run("run", file("a")).Exits(3, "--host-volume db=PATH")
	c.Run("plan", file("b")).Exits(0, `template["local/conf"].data, from line 2 = "a" -> "b"`)

	c.Run("run", "--name", "cache", "--image", "redis:7", "--count", "0", "--detach").Exits(0)
	c.Run("inspect", "cache").Exits(0, `driver = "docker"`, `image = "redis:7"`)
	c.Run("run", "--name", "cache", "--image", "No Image").Exits(2, "is not an image's name")
}
