package chaos

import (
	"bytes"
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
	expect.SkipUnless(t, err == nil, "the program flock")
	return &journal{t: t, dir: rig.TempDir(t)}
}

// prologue begins each task. A task holds a lock on its slot until it dies, so
// the kernel says whether two copies overlap, and no clock is needed.
const prologue = `cd "$JOURNAL"
copies=one
if [ -z "$MUSTER_RUN_ID" ]; then
	exec 9>"$MUSTER_JOB_NAME.$MUSTER_ALLOC_INDEX.$MUSTER_TASK_NAME.lock"
	flock -n 9 || copies=many
fi
echo "$$,$MUSTER_ALLOC_ID,$NODE,$MUSTER_ALLOC_INDEX,$EDITION,$copies,$MUSTER_RUN_ID,$MUSTER_DUE,$MUSTER_ATTEMPT" \
	>>"$MUSTER_JOB_NAME.starts"
`

// taskStart is one line of a job's journal.
type taskStart struct {
	pid                  int
	alloc, node          string
	index, edition       string
	overlapped           bool // another copy of the slot was running
	run, due, runAttempt string
}

// alive reports whether the process still runs. It looks for the alloc's id in the environment, so a reused pid does not count.
func (s taskStart) alive() bool {
	environ, _ := os.ReadFile(fmt.Sprintf("/proc/%d/environ", s.pid))
	return bytes.Contains(environ, []byte(s.alloc))
}

// starts returns a job's starts so far, in order.
func (j *journal) starts(job string) (starts []taskStart) {
	content, _ := os.ReadFile(filepath.Join(j.dir, job+".starts"))
	for line := range strings.Lines(string(content)) {
		text, whole := strings.CutSuffix(line, "\n")
		if !whole {
			continue
		}
		fields := strings.Split(text, ",")
		pid, _ := strconv.Atoi(fields[0])
		starts = append(starts, taskStart{
			pid:        pid,
			alloc:      fields[1],
			node:       fields[2],
			index:      fields[3],
			edition:    fields[4],
			overlapped: fields[5] == "many",
			run:        fields[6],
			due:        fields[7],
			runAttempt: fields[8],
		})
	}
	return starts
}

// live returns those of a job's starts whose process still runs.
func (j *journal) live(job string) []taskStart {
	return slices.DeleteFunc(j.starts(job), func(s taskStart) bool { return !s.alive() })
}

// awaitStart returns the job's nth start, counted from 1.
func (j *journal) awaitStart(job string, n int) taskStart {
	j.t.Helper()
	expect.Eventually(j.t, fmt.Sprintf("start %d of %s", n, job), func() bool { return len(j.starts(job)) >= n })
	return j.starts(job)[n-1]
}

// awaitOnly waits until these are the only processes of a job that run.
func (j *journal) awaitOnly(job string, want ...taskStart) {
	j.t.Helper()
	await(j.t, fmt.Sprintf("only %+v of %s", want, job), func() []taskStart { return j.live(job) },
		func(live []taskStart) bool { return slices.Equal(live, want) })
}

// wantStarts checks how many times a job's tasks have started.
func (j *journal) wantStarts(job string, want int) {
	j.t.Helper()
	if starts := j.starts(job); len(starts) != want {
		j.t.Errorf("%s started %d times, want %d: %+v", job, len(starts), want, starts)
	}
}

// wantNoOverlap checks that no task of a job started while another copy of its slot ran.
func (j *journal) wantNoOverlap(job string) {
	j.t.Helper()
	for _, s := range j.starts(job) {
		if s.overlapped {
			j.t.Errorf("%s started while another copy of its slot ran: %+v", job, s)
		}
	}
}

// createFile makes a file in the journal's directory, for tasks that wait for it.
func (j *journal) createFile(name string) {
	j.t.Helper()
	expect.NoError(j.t, os.WriteFile(filepath.Join(j.dir, name), nil, 0o644))
}
