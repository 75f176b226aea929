package bench

import (
	"flag"
	"fmt"
	"os"
	"strconv"
	"strings"
	"testing"
	"time"

	"muster/internal/testing/rig"
)

var (
	largeStarts  = flag.Int("large-starts", 1000, "how many tasks BenchmarkLargeStarts starts at once")
	startsBefore = flag.Bool("released", false, "have BenchmarkLargeStarts measure the last release")
)

// statusBytes sums a size in the processes' /proc/PID/status, such as VmHWM.
func statusBytes(field string, pids ...int) (bytes float64) {
	for _, pid := range pids {
		status, _ := os.ReadFile(fmt.Sprintf("/proc/%d/status", pid))
		if _, rest, ok := strings.Cut(string(status), "\n"+field+":"); ok {
			kB, _ := strconv.ParseFloat(strings.Fields(rest)[0], 64)
			bytes += kB * 1024
		}
	}
	return bytes
}

// BenchmarkLargeStarts measures what the agent and the keeper take to start many tasks that each have
// 900 kB of something. Each value has a ${name}, so that the tasks cannot share it.
func BenchmarkLargeStarts(b *testing.B) {
	var variables, arguments, lines strings.Builder
	for i := range 9 {
		value := strings.Repeat("x", 100_000)
		fmt.Fprintf(&variables, "V%d = \"%s${NOMAD_ALLOC_ID}\"\n", i, value)
		fmt.Fprintf(&arguments, `, "%s${NOMAD_ALLOC_ID}"`, value)
		fmt.Fprintf(&lines, "V%d=%s{{ env `NOMAD_ALLOC_ID` }}\n", i, value)
	}

	for _, tt := range []struct{ name, task, args string }{
		{name: "nothing"},
		{name: "env", task: "env {\n" + variables.String() + "}"},
		{name: "args", args: arguments.String()},
		{name: "template", task: fmt.Sprintf("template {\ndestination = \"local/env\"\nenv = true\ndata = %q\n}", &lines)},
	} {
		b.Run(tt.name, func(b *testing.B) {
			start := rig.Start
			if *startsBefore {
				start = rig.StartReleased
			}
			c := newCluster(b, start(b, 1))
			started := newStartLog(b)
			// The tasks drop what they were given, so that the machine need not hold it.
			script := started.batchScript() + "; exec env -i sleep 900"
			text := job{name: "large", kind: "service", count: *largeStarts, script: script, task: tt.task}.String()
			text = strings.Replace(text, `sleep 900"`, `sleep 900"`+tt.args, 1)

			began := time.Now()
			c.Submit(text, "--detach").Exits(0)
			b.ReportMetric(started.awaitNth(*largeStarts).Sub(began).Seconds(), "s")
			time.Sleep(settleTime)
			pids := []int{c.Nodes[0].Agent.Pid(), c.Nodes[0].Keeper()}
			b.ReportMetric(statusBytes("VmHWM", pids...)/(1<<20), "peak-MiB")
			b.ReportMetric(statusBytes("VmRSS", pids...)/(1<<20), "running-MiB")
		})
	}
}
