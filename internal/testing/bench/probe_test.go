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

// probe is a file to which each start of a task adds a line.
type probe struct {
	b    *testing.B
	path string
}

// stamp is one such line.
type stamp struct {
	at, due time.Time
	slot    string
}

func newProbe(b *testing.B) probe { return probe{b, rig.File(b, "stamps", "")} }

// brief is a script that leaves its line and exits.
func (p probe) brief() string {
	return `echo "$(date +%s%N) $NOMAD_ALLOC_NAME $MUSTER_DUE" >> ` + p.path
}

// lasting is one that stays, and ends by itself if the benchmark is killed.
func (p probe) lasting() string { return p.brief() + "; exec sleep 900" }

// stamps returns the lines so far, earliest first.
func (p probe) stamps() (stamps []stamp) {
	content, _ := os.ReadFile(p.path)
	for line := range strings.Lines(string(content)) {
		if fields := strings.Split(line, " "); strings.HasSuffix(line, "\n") {
			nanoseconds, _ := strconv.ParseInt(fields[0], 10, 64)
			due, _ := time.Parse(time.RFC3339, strings.TrimSpace(fields[2]))
			stamps = append(stamps, stamp{time.Unix(0, nanoseconds), due, fields[1]})
		}
	}
	slices.SortFunc(stamps, func(a, b stamp) int { return a.at.Compare(b.at) })
	return stamps
}

// nth waits for that many starts, and returns the time of the last of them.
func (p probe) nth(n int) time.Time {
	p.b.Helper()
	expect.Eventually(p.b, fmt.Sprint(n, " starts"), func() bool {
		content, _ := os.ReadFile(p.path)
		return bytes.Count(content, []byte("\n")) >= n
	})
	return p.stamps()[n-1].at
}
