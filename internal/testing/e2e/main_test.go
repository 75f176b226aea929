// Package e2e tests the built binary from outside: real nodes, real tasks, and
// the commands that people type.
package e2e

import (
	"flag"
	"fmt"
	"os"
	"strconv"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"

	"muster/internal/testing/rig"
)

func TestMain(m *testing.M) {
	// These tests often wait, so more can run at once than there are cores.
	_ = flag.Set("test.parallel", "5")
	// Pebble would otherwise sleep, and fail at random.
	for name, value := range map[string]string{"PEBBLE_VA_NOSLEEP": "1", "PEBBLE_WFE_NONCEREJECT": "0", "PEBBLE_AUTHZREUSE": "0"} {
		_ = os.Setenv(name, value)
	}
	rig.Main(m)
}

// sleep is a task that does nothing, and ends by itself if its test is killed.
const sleep = "exec sleep 900"

// job is a job file with one group and one task that runs a shell script. The
// other fields are added to the blocks that they name.
type job struct {
	name, script     string
	count            int
	job, group, task string
	update           string
}

// String returns the job file.
func (j job) String() string {
	script := strings.ReplaceAll(strconv.Quote(j.script), "${", "$${")
	return j.with(fmt.Sprintf("config {\ncommand = \"sh\"\nargs = [\"-c\", %s]\n}", script))
}

// with returns the job file, with config in place of the block that runs the script.
func (j job) with(config string) string {
	if !strings.Contains(j.update, "min_healthy_time") {
		j.update += "\nmin_healthy_time = \"0s\""
	}
	if !strings.Contains(j.group, "restart {") {
		j.group += "\nrestart {\ndelay = \"0s\"\n}"
	}
	return fmt.Sprintf(`job %q {
%s
group "app" {
count = %d
update {
%s
}
%s
task "main" {
driver = "raw_exec"
%s
%s
}
}
}
`, j.name, j.job, max(1, j.count), j.update, j.group, config, j.task)
}

// samePids checks that each slot has the process that it had before, and that this is alive.
func samePids(t *testing.T, want, got map[string]int) {
	t.Helper()
	if diff := cmp.Diff(want, got); diff != "" {
		t.Errorf("tasks were restarted (-want +got):\n%s", diff)
	}
	for slot, pid := range got {
		if !rig.Alive(pid) {
			t.Errorf("%s is reported as running, and process %d is gone", slot, pid)
		}
	}
}

// allGone checks that none of the processes is alive.
func allGone(t *testing.T, pids map[string]int) {
	t.Helper()
	for slot, pid := range pids {
		if rig.Alive(pid) {
			t.Errorf("process %d of %s is still there", pid, slot)
		}
	}
}

// linesIn returns the lines of a file that tasks write to, which need not exist yet.
func linesIn(path string) []string {
	content, _ := os.ReadFile(path)
	var lines []string
	for line := range strings.Lines(string(content)) {
		if text, whole := strings.CutSuffix(line, "\n"); whole {
			lines = append(lines, text)
		}
	}
	return lines
}
