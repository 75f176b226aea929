package e2e

import (
	"strings"
	"testing"

	"muster/internal/testing/expect"
	"muster/pb"
)

// usesSome is a script that holds 30 MiB of memory and 5 MiB of disk, and keeps a little of a core busy.
const usesSome = `head -c 5M /dev/urandom >$NOMAD_TASK_DIR/file; held=$(head -c 30M /dev/zero | tr '\0' x)
	for i in $(seq 3000); do n=0; while [ $n -lt 5000 ]; do n=$((n+1)); done; read -r _ </proc/uptime; sleep 0.2; done`

func TestRealUseIsShownBesideWhatIsReserved(t *testing.T) {
	t.Parallel()
	c := startWatchedCluster(t)
	worker := c.Add("--join", tokenFor(c.Cluster, "worker"), "--host-volume", "data="+t.TempDir())
	onWorker := constraint("node.unique.name", "b")
	c.Submit(job{name: "busy", script: usesSome, group: onWorker, task: "resources {\ncpu = 50\nmemory = 200\n}"}.String()).Exits(0)
	c.Submit(job{name: "quiet", script: sleep, job: `namespace = "team"`, group: constraint("node.unique.name", "a")}.String()).Exits(0)

	var usage pb.GetUsageResponse
	expect.Eventually(t, "the figures", func() bool {
		c.Read(&usage, "top")
		used := usage.Rows[0].Used
		return len(usage.Rows) == 2 && usage.Rows[1].Used != nil && used.GetCpuMhz() > 0 && used.MemoryMib > 29 && used.DiskMib >= 5
	})
	if row := usage.Rows[0]; row.Job != "busy" || row.Reserved.MemoryMib != 200 || row.Used.MemoryMib > 200 || row.Used.DiskMib > 6 {
		t.Errorf("the first row is %v", row)
	}
	c.Run("top").Exits(0, "CPU USED/RESERVED", "/50 MHz", "5/0 MiB", "team")
	c.Run("top", "busy").Exits(0, "busy[0]", "/200 MiB")
	c.Run("top", "--by", "node").Exits(0, "NODE", "/200 MiB")
	c.Run("top", "--by", "task").Exits(2, "job, node or alloc")
	c.Run("node", "list").Exits(0, "CPU RESERVED", "MEMORY RESERVED")
	c.Run("node", "status", "b").Exits(0, "MiB reserved; ", "in use", "Disk", "VOLUME", "data")
	c.node.awaitMetric(`muster_job_memory_bytes{job_name="busy", namespace="default"}`, func(n float64) bool { return n > 29<<20 })
	c.node.awaitMetric(`muster_job_cpu_seconds_total{job_name="busy", namespace="default"}`, positive)
	c.node.awaitMetric(`muster_node_memory_used_bytes{node="b"}`, positive)

	t.Log("a token with a namespace sees only its own")
	team := tokenFor(c.Cluster, "viewer", "--namespace", "team")
	if listed := runWithToken(t, team, "", "top", "--by", "alloc").Exits(0, "quiet[0]").Stdout; strings.Contains(listed, "busy") {
		t.Errorf("it sees:\n%s", listed)
	}
	runWithToken(t, team, "", "top", "--by", "node").Exits(1, "only the namespace team")

	t.Log("a node that cannot be reached is named")
	worker.Stop()
	expect.Eventually(t, "the node to be named", func() bool { return strings.Contains(c.Run("top").Stderr, "no figures from 1 node: b") })
	c.Run("top", "busy").Exits(0, "-/50 MHz")
	c.Run("node", "status", "b").Exits(0, "no figures from node b")
}
