package e2e

import (
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"muster/internal/testing/expect"
	"muster/internal/testing/rig"
)

func TestFollowedLogsStayInOrderAcrossRotations(t *testing.T) {
	t.Parallel()
	c := rig.Start(t, 2)
	const lines = 600_000 // That is about four files.
	gate := rig.TempDir(t) + "/go"
	script := fmt.Sprintf("echo 0; until [ -e %s ]; do sleep 0.01; done; "+
		"for i in $(seq 0 %d); do seq $((i*10000+1)) $((i*10000+10000)); sleep 0.01; done; %s",
		gate, lines/10_000-1, sleep)
	c.Submit(job{name: "chatty", script: script, task: "logs {\nmax_files = 1\nmax_file_size = 1\n}"}.String()).Exits(0)
	alloc := c.AwaitRunning("chatty", 1)[0]

	follower := rig.Spawn(t, c.Nodes[1].Command("logs", "chatty", "-f", "--raw"))
	expect.Eventually(t, "the first line", func() bool { return follower.Stdout() == "0\n" })
	expect.NoError(t, os.WriteFile(gate, nil, 0o644))
	expect.Eventually(t, "the last line", func() bool { return strings.HasSuffix(follower.Stdout(), fmt.Sprintf("\n%d\n", lines)) })
	follower.Signal(syscall.SIGINT)
	result := follower.Wait().Exits(0)

	gaps := 0
	last := -1
	for line := range strings.FieldsSeq(result.Stdout) {
		n, _ := strconv.Atoi(line)
		if n <= last {
			t.Fatalf("line %q follows line %d", line, last)
		}
		if n != last+1 {
			gaps++
		}
		last = n
	}
	if flagged := strings.Count(result.Stderr, "there is a gap"); flagged != gaps {
		t.Errorf("the output has %d gaps, and %d were flagged", gaps, flagged)
	}
	files, _ := filepath.Glob(filepath.Join(c.Node(alloc.NodeName).Dir, "allocs", alloc.Id, "alloc", "logs", "main.stdout.*"))
	if len(files) != 1 || filepath.Base(files[0]) == "main.stdout.0" {
		t.Errorf("want one late file, got %q", files)
	}
	c.Run("logs", "chatty", "--raw").Exits(0, "there is a gap")
}
