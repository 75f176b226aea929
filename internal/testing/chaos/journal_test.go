package chaos

import (
	"bytes"
	"cmp"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"

	"muster/internal/testing/expect"
	"muster/internal/testing/rig"
)

// journal is a directory in which every task writes down its own start.
type journal struct {
	t   *testing.T
	dir string
}

func newJournal(t *testing.T) *journal {
	_, err := exec.LookPath("flock")
	expect.Machine(t, err == nil, "the program flock")
	return &journal{t, rig.TempDir(t)}
}

// prologue begins each task. A task holds a lock on its slot until it dies, so
// the kernel says whether two copies overlap, and no clock is needed.
const prologue = `cd "$JOURNAL"
company=alone
if [ -z "$MUSTER_RUN_ID" ]; then
	exec 9>"$MUSTER_JOB_NAME.$MUSTER_ALLOC_INDEX.$MUSTER_TASK_NAME.lock"
	flock -n 9 || company=beside
fi
echo "$$,$MUSTER_ALLOC_ID,$NODE,$MUSTER_ALLOC_INDEX,$EDITION,$company,$MUSTER_RUN_ID,$MUSTER_DUE,$MUSTER_ATTEMPT" >>"$MUSTER_JOB_NAME.starts"
`

// idle ends by itself if its test is killed.
const idle = "exec sleep 3600"

// start is one line of a job's journal.
type start struct {
	pid                  int
	alloc, node          string
	index, edition       string
	beside               bool // another copy of the slot was running
	run, due, runAttempt string
}

func (s start) alive() bool {
	environ, _ := os.ReadFile(fmt.Sprintf("/proc/%d/environ", s.pid))
	return bytes.Contains(environ, []byte(s.alloc)) // and so the pid has not changed hands
}

func (j *journal) starts(job string) (starts []start) {
	content, _ := os.ReadFile(filepath.Join(j.dir, job+".starts"))
	for line := range strings.Lines(string(content)) {
		if text, whole := strings.CutSuffix(line, "\n"); whole {
			f := strings.Split(text, ",")
			pid, _ := strconv.Atoi(f[0])
			starts = append(starts, start{pid, f[1], f[2], f[3], f[4], f[5] == "beside", f[6], f[7], f[8]})
		}
	}
	return starts
}

func (j *journal) live(job string) []start {
	return slices.DeleteFunc(j.starts(job), func(s start) bool { return !s.alive() })
}

// awaitStart returns the job's nth start, counted from 1.
func (j *journal) awaitStart(job string, n int) start {
	j.t.Helper()
	expect.Eventually(j.t, fmt.Sprintf("start %d of %s", n, job), func() bool { return len(j.starts(job)) >= n })
	return j.starts(job)[n-1]
}

// awaitOnly waits until these are all that runs of a job.
func (j *journal) awaitOnly(job string, want ...start) {
	j.t.Helper()
	await(j.t, fmt.Sprintf("only %+v of %s", want, job), func() []start { return j.live(job) },
		func(live []start) bool { return slices.Equal(live, want) })
}

func (j *journal) startedTimes(job string, want int) {
	j.t.Helper()
	if starts := j.starts(job); len(starts) != want {
		j.t.Errorf("%s started %d times, want %d: %+v", job, len(starts), want, starts)
	}
}

func (j *journal) neverOverlapped(job string) {
	j.t.Helper()
	for _, s := range j.starts(job) {
		if s.beside {
			j.t.Errorf("%s started while another copy of its slot ran: %+v", job, s)
		}
	}
}

// signal makes a file that tasks can look for.
func (j *journal) signal(name string) {
	j.t.Helper()
	expect.NoError(j.t, os.WriteFile(filepath.Join(j.dir, name), nil, 0o644))
}

// until is a script that waits for a signal, or for the end of its test.
func until(signal string) string {
	return fmt.Sprintf(`while [ ! -e %s ] && [ -d "$JOURNAL" ]; do sleep 0.2; done`, signal)
}

// job is a job file with one group, whose tasks write to a journal.
type job struct {
	name, kind     string
	count, edition int
	// scripts has one for each task. With none, there is one task that idles.
	scripts []string
	// These are added to the blocks that they name.
	job, group, disconnect, restart string
}

func (j *journal) file(spec job) string {
	if spec.scripts == nil {
		spec.scripts = []string{idle}
	}
	if spec.kind == "batch" {
		spec.restart = cmp.Or(spec.restart, "attempts = 0")
	} else {
		spec.group += "\nupdate {\nmin_healthy_time = \"0s\"\nstagger = \"10ms\"\n}"
	}
	var tasks strings.Builder
	for i, script := range spec.scripts {
		fmt.Fprintf(&tasks, `task "t%d" {
driver = "raw_exec"
kill_timeout = "2s"
config {
command = "sh"
args = ["-c", %q]
}
env {
JOURNAL = %q
NODE = "${node.unique.name}"
EDITION = "%d"
}
}
`, i, prologue+script, j.dir, spec.edition)
	}
	return fmt.Sprintf(`job %q {
type = %q
%s
group "app" {
count = %d
%s
disconnect {
%s
}
restart {
delay = "0s"
%s
}
%s}
}
`, spec.name, cmp.Or(spec.kind, "service"), spec.job, max(1, spec.count), spec.group, spec.disconnect, spec.restart, &tasks)
}

// await returns the first thing that look sees of which holds is true, and logs the last if there is none.
func await[T any](t *testing.T, what string, look func() T, holds func(T) bool) (seen T) {
	t.Helper()
	met := false
	defer func() {
		if !met {
			t.Logf("last seen: %+v", seen)
		}
	}()
	expect.Eventually(t, what, func() bool {
		seen = look()
		met = holds(seen)
		return met
	})
	return seen
}
