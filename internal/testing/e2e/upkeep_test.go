package e2e

import (
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"muster/internal/testing/expect"
	"muster/internal/testing/rig"
	"muster/pb"
)

// bulky submits a job of about 100 kB that starts nothing.
func bulky(t *testing.T, api pb.ControlClient, name string) error {
	text := batch{name: name, script: "true", job: "parameterized {}", task: fmt.Sprintf("env { A = %q }", rand.Text()+strings.Repeat("x", 50_000))}
	_, err := api.SubmitJob(t.Context(), &pb.SubmitJobRequest{Source: &pb.Source{Filename: "job.hcl", Text: text.String()}})
	return err
}

func largestDatabase(c *rig.Cluster) (mib float64) {
	var s pb.ClusterStatus
	c.Read(&s, "cluster", "status")
	for _, m := range s.Members {
		mib = max(mib, m.SizeMib)
	}
	return mib
}

func TestChurnStaysWithinASmallQuota(t *testing.T) {
	t.Parallel()
	const quota = 4 // MiB
	c := rig.Start(t, 3, "--quota", fmt.Sprint(quota, "MiB"))
	c.Run("cluster", "set", "keep_versions=2").Exits(0)
	pids, api := everywhere(c, 3), c.Nodes[0].Control()
	for i := range 5 * quota * 10 { // five times the quota
		// The lead moves when the leader is to be defragmented.
		if err := bulky(t, api, "churn"); err != nil && status.Code(err) != codes.Unavailable {
			t.Fatalf("submit %d: %v", i, err)
		}
	}
	if size := largestDatabase(c); size > 3*quota {
		t.Errorf("a database has grown to %.0f MiB", size)
	}
	expect.Eventually(t, "every member to be defragmented", func() bool { return largestDatabase(c) < quota/2 })
	samePids(t, pids, rig.Pids(c.AwaitRunning("everywhere", 3)))
	if events := c.Run("events").Exits(0).Stdout; strings.Contains(events, "disconnected") {
		t.Errorf("a node timed out:\n%s", events)
	}
}

func TestAFullStoreRestartsServesAndFreesSpace(t *testing.T) {
	t.Parallel()
	c := rig.Start(t, 1, "--quota", "2MiB")
	n, api := c.Nodes[0], c.Nodes[0].Control()
	c.Submit(job{name: "web", script: sleep}.String()).Exits(0)
	jobs := 0
	expect.Eventually(t, "the store to be full", func() bool {
		err := bulky(t, api, fmt.Sprint("bulk-", jobs))
		if err == nil {
			jobs++
		}
		return status.Code(err) == codes.ResourceExhausted
	})
	n.Stop()
	n.Start()
	c.Run("status").Exits(0, "bulk-0")
	c.Run("cluster", "status").Exits(0, "past which it takes no new work", "--quota")
	c.Run("scale", "web", "2").Exits(1, "has reached its quota", "stop --purge")
	c.Run("stop", "web").Exits(0)
	for i := range jobs {
		c.Run("stop", "--purge", "--detach", fmt.Sprint("bulk-", i)).Exits(0)
	}
	expect.Eventually(t, "room", func() bool { return bulky(t, api, "again") == nil })
}

func TestARollingUpgradeRestartsNoTask(t *testing.T) {
	t.Parallel()
	c := rig.Start(t, 3)
	wait, open := gate(t)
	pids := everywhere(c, 3)
	c.Submit(batch{name: "slow", script: "echo before; " + wait + "; echo after; exit 7"}.String(), "--detach").Exits(0)
	run := awaitRuns(t, c, "slow", 1, pb.Run_running)[0]
	c.AwaitRunning("slow", 1)

	next := filepath.Join(rig.TempDir(t), "muster")
	program, err := os.ReadFile(rig.Binary(t))
	expect.NoError(t, errors.Join(err, os.WriteFile(next, program, 0o755)))
	for _, n := range c.Nodes {
		keeper := n.Keeper()
		n.Stop()
		n.Program = next
		expect.Eventually(t, "the new program to be closed", func() bool { return startable(next) })
		n.Start()
		c.AwaitConnected(n)
		c.AwaitVoters(3)
		if runs, _ := os.Readlink(fmt.Sprintf("/proc/%d/exe", keeper)); runs != next {
			t.Errorf("the keeper of %s runs %q", n.Name, runs)
		}
	}
	samePids(t, pids, rig.Pids(c.AwaitRunning("everywhere", 3)))
	open()
	if result := awaitRuns(t, c, "slow", 1, pb.Run_failed)[0].Results[0]; result.GetExitCode() != 7 {
		t.Errorf("the run ended with %v", result)
	}
	c.Run("logs", run.Id, "--raw").Exits(0, "before\nafter\n")
	for _, n := range c.Nodes {
		if log := n.Log(); strings.Contains(log, "level=WARN") || strings.Contains(log, "level=ERROR") {
			t.Errorf("all was well, and node %s said:\n%s", n.Name, log)
		}
	}
}

// startable is false while a fork of another test still holds the file open for writing.
func startable(program string) bool {
	p, err := os.StartProcess(program, []string{program, "version"}, &os.ProcAttr{})
	if err == nil {
		_, _ = p.Wait()
	}
	return err == nil
}

func TestFlagsBeatVariablesWhichBeatTheConfigFile(t *testing.T) {
	t.Parallel()
	t.Run("good", func(t *testing.T) {
		c := rig.Start(t, 1)
		n := c.Next()
		config := rig.File(t, "muster.hcl", strings.ReplaceAll(fmt.Sprintf("\ufeff"+`name = "not-this"
listen = %q
join = %q
class = "nor-this"
datacenter = west
memory = 1234
allow = ["raw_exec"]
label = { rack = 7, "owner" = "Zoë" }
log-format = "json"
`, n.Address(), c.Token()), "\n", "\r\n"))
		cmd := n.Command("agent", "--config", config, "--name", n.Name)
		cmd.Env = append(cmd.Env, "MUSTER_NAME=nor-that", "MUSTER_CLASS=big")
		n.Agent = rig.Spawn(t, cmd)
		c.AwaitConnected(n)
		c.Run("node", "status", n.Name).Exits(0, "big", "west", "/1234 MiB", "owner=Zoë rack=7", "raw_exec")
		for line := range strings.Lines(n.Log()) {
			if !json.Valid([]byte(line)) {
				t.Errorf("a line of the log is not JSON: %s", line)
			}
		}
	})
	for text, want := range map[string]string{
		"\ndatacentre = \"x\"":  `muster.hcl:2: there is no setting "datacentre"; did you mean "datacenter"?`,
		"node_timeout = 5":      "muster.hcl:1: node_timeout must be a duration",
		"name = [\"a\", \"b\"]": "muster.hcl:1: name takes one value",
		"server {\n}":           "muster.hcl:1",
		"cpu = 1 + 2":           "not a plain value",
	} {
		rig.NewNode(t, "x").Run("agent", "--config", rig.File(t, "muster.hcl", text)).Exits(2, want)
	}
}
