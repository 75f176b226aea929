package e2e

import (
	"encoding/json"
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"muster/internal/testing/expect"
	"muster/internal/testing/rig"
)

type logLine struct {
	Line    string    `json:"line"`
	Time    time.Time `json:"time"`
	Partial bool      `json:"partial"`
}

func logLines(t *testing.T, result rig.Result) (lines []logLine) {
	t.Helper()
	for text := range strings.Lines(result.Stdout) {
		var line logLine
		expect.NoError(t, json.Unmarshal([]byte(text), &line))
		lines = append(lines, line)
	}
	return lines
}

func TestLogsOfSeveralNodesAndStreamsAreMergedAndFilteredByTime(t *testing.T) {
	t.Parallel()
	c := rig.Start(t, 2)
	turns := rig.TempDir(t)
	// The two allocs take turns, and each changes its stream every time.
	script := fmt.Sprintf(`for i in 0 1 2 3; do n=$((2*i+NOMAD_ALLOC_INDEX)); until [ -e %s/$n ]; do sleep 0.01; done; `+
		`echo turn $n >&$((1+i%%2)); done; %s`, turns, sleep)
	c.Submit(job{name: "relay", count: 2, script: script, group: "constraint { distinct_hosts = true }"}.String()).Exits(0)
	c.AwaitRunning("relay", 2)

	var all []string
	for n := range 8 {
		all = append(all, fmt.Sprint("turn ", n, "\n"))
		expect.NoError(t, os.WriteFile(fmt.Sprint(turns, "/", n), nil, 0o644))
		expect.Eventually(t, all[n], func() bool { return strings.Contains(c.Run("logs", "relay").Stdout, all[n]) })
		time.Sleep(time.Millisecond) // That is the step of the times.
	}
	expectOutput := func(want []string, flags ...string) {
		t.Helper()
		if got := c.Run(append([]string{"logs", "relay", "--raw"}, flags...)...).Exits(0).Stdout; got != strings.Join(want, "") {
			t.Errorf("with %q the output is %q, want %q", flags, got, want)
		}
	}
	expectOutput(all)

	lines := logLines(t, c.Run("logs", "relay", "--json").Exits(0))
	at := func(n int) string { return lines[n].Time.Format("2006-01-02T15:04:05.000Z") }
	expectOutput(all[3:], "--since", at(3))
	expectOutput(all[2:6], "--since", at(2), "--until", at(5))
	expectOutput([]string{all[1], all[6]}, "--since", "1h", "--grep", "(?i)TURN [16]$")
	expectOutput([]string{at(4) + " " + all[4]}, "--grep", "4", "--timestamps")
	c.Run("logs", "relay", "--until", "1h").Exits(0, "There is no matching output from relay.")

	follower := rig.Spawn(t, c.Nodes[1].Command("logs", "relay", "-f", "--raw", "--since", at(1)))
	expect.Eventually(t, "the lines in order", func() bool { return follower.Stdout() == strings.Join(all[1:], "") })
}

func TestASearchOfAJobCoversItsEndedAllocs(t *testing.T) {
	t.Parallel()
	c := rig.Start(t, 1)
	for _, version := range []string{"first", "second"} {
		c.Submit(job{name: "web", script: "echo the " + version + " version; " + sleep}.String()).Exits(0)
		expect.Eventually(t, "its line", func() bool { return c.Run("logs", "web", "--raw").Stdout == "the "+version+" version\n" })
	}
	if got := c.Run("logs", "web", "--raw", "--grep", "version").Exits(0).Stdout; got != "the first version\nthe second version\n" {
		t.Errorf("the search has found %q", got)
	}
}

func TestThePiecesOfALongLineAreMarked(t *testing.T) {
	t.Parallel()
	c := rig.Start(t, 1)
	c.Submit(job{name: "long", job: `type = "batch"`, script: "head -c 100000 /dev/zero | tr -c x x; echo; echo short"}.String()).Exits(0)

	var partial []bool
	for _, line := range logLines(t, c.Run("logs", "long", "--json").Exits(0)) {
		partial = append(partial, line.Partial)
	}
	if !slices.Equal(partial, []bool{true, false, false}) {
		t.Errorf("the lines are partial as in %v", partial)
	}
	c.Run("logs", "long", "--timestamps").Exits(0, "x [continued]\n")
	if got := c.Run("logs", "long", "--raw").Exits(0).Stdout; got != strings.Repeat("x", 100_000)+"\nshort\n" {
		t.Errorf("the raw output has %d bytes", len(got))
	}
}

func TestABadTimeOrPatternIsAUsageErrorThatShowsTheForms(t *testing.T) {
	t.Parallel()
	c := rig.Start(t, 1)
	c.Run("logs", "web", "--since", "yesterday").Exits(2, "--since must be", "2h", "2027-01-31 14:05", `not "yesterday"`)
	c.Run("logs", "web", "--grep", "f(").Exits(2, "--grep takes a regular expression, such as", "missing closing )")
	c.Run("logs", "web", "--since", "1h", "--until", "2h").Exits(2, "--until is earlier than since")
	c.Run("logs", "web", "-f", "--until", "2h").Exits(2, "--until cannot be used with follow")
}

func TestANodeThatWouldIgnoreAFilterIsNamedInstead(t *testing.T) {
	t.Parallel()
	c := rig.Start(t, 1)
	c.Run("node", "cordon", "a").Exits(0)
	worker := addReleased(t, c, "--join", c.Token("--role", "worker"))
	c.Submit(job{name: "web", script: "echo one; echo two; " + sleep}.String()).Exits(0)

	follower := rig.Spawn(t, c.Nodes[0].Command("logs", "web", "-f", "--raw", "--timestamps"))
	expect.Eventually(t, "lines with no times", func() bool { return follower.Stdout() == "- one\n- two\n" })
	search := []string{"logs", "web", "--raw", "--grep", "two"}
	if got := c.Run(search...).Exits(0, "node b cannot read logs by time or by text until it is upgraded").Stdout; got != "" {
		t.Errorf("the search has found %q", got)
	}

	worker.Upgrade()
	expect.Eventually(t, "the older line to be found", func() bool { return c.Run(search...).Stdout == "two\n" })
}
