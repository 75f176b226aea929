package drivertest

import (
	"fmt"
	"os"
	"strconv"
	"strings"
	"testing"

	"muster/internal/testing/expect"
	"muster/internal/testing/rig"
	"muster/pb"
)

// printNumbers returns a command that prints lines of about 100 bytes, which begin with the numbers from first to last.
func printNumbers(first, last int) string {
	return fmt.Sprintf(`awk 'BEGIN { for (i = %d; i <= %d; i++) printf "%%d %%092d\n", i, 0 }'; `, first, last)
}

// awaitFile returns a command that waits for a file in the task's directory.
func awaitFile(name string) string {
	return fmt.Sprintf("until [ -e $NOMAD_TASK_DIR/%s ]; do sleep 0.02; done; ", name)
}

func touch(t *testing.T, n *rig.Node, a *pb.Alloc, name string) {
	t.Helper()
	expect.NoError(t, os.WriteFile(localFile(n, a, name), nil, 0o644))
}

// countGaps checks that the lines are numbered from 1 to last, with a mark wherever some are missing.
func countGaps(t *testing.T, logs string, last int) (gaps int) {
	t.Helper()
	next, marked := 1, false
	for line := range strings.Lines(logs) {
		if strings.HasPrefix(line, "[muster: ") {
			marked = true
			gaps++
			continue
		}
		number, _ := strconv.Atoi(strings.Fields(line)[0])
		skipsMarkedGap := marked && number > next
		if number != next && !skipsMarkedGap {
			t.Fatalf("%q came in place of line %d", line, next)
		}
		next, marked = number+1, false
	}
	if next != last+1 {
		t.Fatalf("the last line is %d, want %d", next-1, last)
	}
	return gaps
}

// finalLogs waits until a batch job is complete, and returns its output.
func (j *job) finalLogs() string {
	j.t.Helper()
	j.awaitAlloc("its end", func(a *pb.Alloc) bool { return a.State == pb.Alloc_complete })
	return j.logs()
}

// With the engine's own overhead, this is enough to rotate its files as well as the task's.
func testBurstOfOutput(t *testing.T, c *rig.Cluster, driver string) {
	const lines = 120_000
	j := newJob(t, c, "batch", "", task{
		driver: driver, settings: "logs {\nmax_files = 20\nmax_file_size = 1\n}", script: printNumbers(1, lines),
	})
	if gaps := countGaps(t, j.submitDetached().finalLogs(), lines); gaps > 0 {
		t.Errorf("there are %d gaps", gaps)
	}
}

// smallEngineLog has the engine keep about 5,000 lines of printNumbers. The agent cannot read compressed
// files, and so asks the engine, as one that is not root does.
func smallEngineLog(compress bool) string {
	const block = "logging {\ntype = \"json-file\"\nconfig {\nmax-size = \"100k\"\nmax-file = \"9\"\ncompress = \"%t\"\n}\n}"
	return fmt.Sprintf(block, compress)
}

func TestAContainersOutputOverRestartsOfTheAgentAndTheEngine(t *testing.T) {
	t.Parallel()
	e := rig.NewEngine(t)
	e.Flags = []string{"--live-restore"}
	e.Start()
	c := e.Cluster(1)
	n := c.Nodes[0]

	// Each step but the flood fits the engine's log.
	script := printNumbers(1, 2000) + awaitFile("agent") + printNumbers(2001, 4000) + "touch /local/agent.done; " +
		awaitFile("engine") + printNumbers(4001, 4200) + "touch /local/engine.done; " +
		awaitFile("flood") + printNumbers(4201, 20_000)
	allocs := map[*job]*pb.Alloc{}
	for _, compress := range []bool{false, true} {
		j := newJob(t, c, "batch", "", task{driver: docker, config: smallEngineLog(compress), script: script}).submitDetached()
		allocs[j] = j.awaitRunning()
	}
	step := func(name string) {
		for _, a := range allocs {
			touch(t, n, a, name)
			expect.Eventually(t, "the step "+name, func() bool {
				_, err := os.Stat(localFile(n, a, name+".done"))
				return err == nil
			})
		}
	}
	expectAllUpTo := func(last, marks int) {
		for j := range allocs {
			j.awaitLog(fmt.Sprintf("\n%d ", last))
			logs := j.logs()
			if gaps, lines := countGaps(t, logs, last), strings.Count(logs, "\n"); gaps != marks || lines != last+marks {
				t.Fatalf("there are %d lines up to number %d, of which %d are marks", lines, last, gaps)
			}
		}
	}

	expectAllUpTo(2000, 0)
	n.Agent.Kill()
	step("agent")
	n.Start()
	expectAllUpTo(4000, 0)
	e.Stop()
	step("engine")
	e.Start()
	expectAllUpTo(4200, 1) // Nobody can know that the engine had nothing in its buffers.

	n.Stop()
	for _, a := range allocs {
		touch(t, n, a, "flood")
		expect.Eventually(t, "the flood to end", func() bool { return !rig.Alive(pid(a)) })
	}
	n.Start()
	for j := range allocs {
		if gaps := countGaps(t, j.finalLogs(), 20_000); gaps != 2 {
			t.Errorf("there are %d gaps, want 2", gaps)
		}
	}
}

func TestAContainerOfTheLastReleaseIsAdoptedWithItsOutput(t *testing.T) {
	t.Parallel()
	e := rig.NewEngine(t)
	e.Start()
	c := e.Cluster(0)
	n := c.Next()
	n.Program = rig.ReleasedBinary(t)
	n.Start()

	script := printNumbers(1, 1000) + awaitFile("down") + printNumbers(1001, 2000) + "touch /local/done; " +
		awaitFile("up") + printNumbers(2001, 3000)
	j := newJob(t, c, "batch", "", task{driver: docker, script: script}).submitDetached()
	a := j.awaitRunning()
	j.awaitLog("\n1000 ")
	n.Stop()
	touch(t, n, a, "down")
	expect.Eventually(t, "the output", func() bool {
		_, err := os.Stat(localFile(n, a, "done"))
		return err == nil
	})

	n.Program = ""
	n.Start()
	j.awaitLog("\n2000 ")
	touch(t, n, a, "up")
	if gaps := countGaps(t, j.finalLogs(), 3000); gaps > 0 {
		t.Errorf("there are %d gaps", gaps)
	}
}

const engineStoppedMark = "[muster: output may have been dropped here, because the Docker engine or its host stopped]\n"

func TestAnEngineThatIsKilledLeavesAMarkInAContainersOutput(t *testing.T) {
	t.Parallel()
	c := rig.StartWithEngine(t, 1)
	j := newJob(t, c, "batch", "", task{driver: docker, script: "echo before; printf unfinished; " + idleScript}).submitDetached()
	j.awaitLog("before")

	c.Nodes[0].Stop()
	c.Engine.CutPower()
	c.Engine.Start()
	c.Nodes[0].Start()
	j.awaitLog("before\n" + engineStoppedMark)
}
