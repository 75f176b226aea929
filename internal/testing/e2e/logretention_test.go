package e2e

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"muster/internal/testing/expect"
	"muster/internal/testing/rig"
	"muster/pb"
)

// filedLogs returns the files of standard output that a log shipper would find for a job.
func filedLogs(c *rig.Cluster, name string) (files []string) {
	for _, n := range c.Nodes {
		found, _ := filepath.Glob(filepath.Join(n.Dir, "logs", "default", name, "*", "main.stdout.0"))
		files = append(files, found...)
	}
	return files
}

// awaitArchived waits until the alloc's own directory is gone.
func awaitArchived(t *testing.T, c *rig.Cluster, a *pb.Alloc) {
	t.Helper()
	expect.Eventually(t, "the alloc's directory to go", func() bool {
		_, err := os.Stat(filepath.Join(c.Node(a.NodeName).Dir, "allocs", a.Id))
		return os.IsNotExist(err)
	})
}

// replaceAlloc has a job's one alloc replaced that many times, and returns the first.
func replaceAlloc(t *testing.T, c *rig.Cluster, name string, times int) (first *pb.Alloc) {
	t.Helper()
	for i := range times {
		a := c.AwaitRunning(name, 1)[0]
		if i == 0 {
			first = a
		}
		expect.Eventually(t, "its line", func() bool { return strings.Contains(c.Run("logs", a.Id).Stdout, a.Id) })
		c.Run("restart", name).Exits(0)
	}
	awaitArchived(t, c, first)
	return first
}

const printsItsID = "echo I am $NOMAD_ALLOC_ID; " + sleep

func TestTheFirstCrashsLastLineOutlivesItsRecordItsAgentAndItsLeader(t *testing.T) {
	t.Parallel()
	c := rig.Start(t, 3)
	starts := filepath.Join(rig.TempDir(t), "starts")
	c.Submit(job{
		name:   "web",
		script: fmt.Sprintf(`echo $NOMAD_ALLOC_ID >>%s; echo I am $NOMAD_ALLOC_ID; test $(wc -l <%[1]s) -gt 20 && %s`, starts, sleep),
		group:  "restart {\nattempts = 0\nmode = \"fail\"\n}\nreschedule {\ndelay = \"1s\"\ndelay_function = \"constant\"\n}",
	}.String(), "--detach").Exits(0)
	expect.Eventually(t, "the first start", func() bool { return len(linesIn(starts)) > 0 })
	var status pb.AllocStatus
	c.Read(&status, "alloc", "status", linesIn(starts)[0])
	first := status.Alloc
	for _, count := range []int{10, 21} {
		expect.Eventually(t, "the crashed allocs to be replaced", func() bool { return len(linesIn(starts)) >= count })
	}
	awaitArchived(t, c, first)
	c.Run("alloc", "status", first.Id).Exits(1, "there is no alloc")
	expect.Eventually(t, "each alloc's log to be filed", func() bool { return len(filedLogs(c, "web")) == 21 })

	node := c.Node(first.NodeName)
	node.Stop()
	expect.Eventually(t, "the node to be named", func() bool {
		return strings.Contains(c.Run("logs", "web", "--grep", first.Id).Stderr, "node "+node.Name+" did not answer")
	})
	node.Start()
	passLead(c)
	for _, n := range c.Nodes {
		c.AwaitConnected(n)
	}

	want := fmt.Sprintf("web[0] %s | I am %s\n", first.NodeName, first.Id)
	for _, args := range [][]string{{"logs", "web", "--grep", first.Id}, {"logs", first.Id[:8]}, {"logs", first.Id, "-f"}} {
		if got := c.Run(args...).Exits(0).Stdout; got != want {
			t.Errorf("%q has printed %q, want %q", args, got, want)
		}
	}
	// There is one line more if the node was away for long enough to lose its alloc.
	all := slices.Collect(strings.Lines(c.Run("logs", "web", "--since", "1h").Exits(0).Stdout))
	distinct := slices.Compact(slices.Sorted(slices.Values(all)))
	if len(all) < 21 || all[0] != want || len(distinct) != len(all) {
		t.Errorf("want each alloc's line once, and got %q", all)
	}
}

func TestArchivedLogsGoWithTheirRetentionTheirJobOrACollection(t *testing.T) {
	t.Parallel()
	for name, remove := range map[string][]string{
		"retention": {"cluster", "set", "log_retention=1s"},
		"purge":     {"stop", "web", "--purge"},
		"gc":        {"gc"},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			c := rig.Start(t, 1)
			c.Submit(job{name: "web", script: printsItsID}.String()).Exits(0)
			first := replaceAlloc(t, c, "web", 6)
			c.Run("logs", first.Id).Exits(0, "I am "+first.Id)

			c.Run(remove...).Exits(0)
			expect.Eventually(t, "the log to go", func() bool { return !strings.Contains(strings.Join(filedLogs(c, "web"), " "), first.Id) })
			c.Run("logs", first.Id).Exits(1, "its logs have expired")
		})
	}
}

func TestAnOldRunHasItsWholeLog(t *testing.T) {
	t.Parallel()
	c := rig.Start(t, 1)
	c.Run("run", "--type", "batch", "--name", "report", "--", "seq", "10000").Exits(0)
	run, first := runsOf(c, "report")[0], c.Job("report").Allocs[0]
	for range 10 {
		c.Run("trigger", "report").Exits(0)
	}
	awaitArchived(t, c, first)
	if got := c.Run("logs", run.Id, "--raw").Exits(0); strings.Count(got.Stdout, "\n") != 10000 || got.Stderr != "" {
		t.Errorf("it has printed %d bytes, and said %q", len(got.Stdout), got.Stderr)
	}
}

func TestATokenFindsNoArchivedLogsOfAnotherNamespace(t *testing.T) {
	t.Parallel()
	c := rig.Start(t, 1)
	c.Submit(job{name: "web", script: printsItsID}.String()).Exits(0)
	first := replaceAlloc(t, c, "web", 6)

	command := c.Nodes[0].Command("logs", first.Id)
	command.Env = append(command.Env, "MUSTER_TOKEN="+c.Token("--role", "viewer", "--namespace", "other"))
	rig.Spawn(t, command).Wait().Exits(1, "there is no alloc, run or job")
}
