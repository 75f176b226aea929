package bench

import (
	"bytes"
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"muster/internal/testing/expect"
	"muster/internal/testing/rig"
)

// startLog is a file to which each start of a task adds a line.
type startLog struct {
	b    *testing.B
	path string
}

// taskStart is one line of a startLog.
type taskStart struct {
	at, due time.Time
	slot    string
}

func newStartLog(b *testing.B) startLog { return startLog{b: b, path: rig.File(b, "starts", "")} }

// batchScript returns a script that adds its line and exits.
func (l startLog) batchScript() string {
	return `echo "$(date +%s%N) $NOMAD_ALLOC_NAME $MUSTER_DUE" >> ` + l.path
}

// serviceScript returns a script that adds its line and stays. It ends by itself if the benchmark is killed.
func (l startLog) serviceScript() string { return l.batchScript() + "; exec sleep 900" }

// starts returns the lines so far, earliest first.
func (l startLog) starts() (starts []taskStart) {
	content, _ := os.ReadFile(l.path)
	for line := range strings.Lines(string(content)) {
		if !strings.HasSuffix(line, "\n") {
			continue
		}
		fields := strings.Split(line, " ")
		nanoseconds, _ := strconv.ParseInt(fields[0], 10, 64)
		due, _ := time.Parse(time.RFC3339, strings.TrimSpace(fields[2]))
		starts = append(starts, taskStart{at: time.Unix(0, nanoseconds), due: due, slot: fields[1]})
	}
	slices.SortFunc(starts, func(a, b taskStart) int { return a.at.Compare(b.at) })
	return starts
}

// awaitNth waits for that many starts, and returns the time of the last of them.
func (l startLog) awaitNth(n int) time.Time {
	l.b.Helper()
	expect.Eventually(l.b, fmt.Sprint(n, " starts"), func() bool {
		content, _ := os.ReadFile(l.path)
		return bytes.Count(content, []byte("\n")) >= n
	})
	return l.starts()[n-1].at
}
