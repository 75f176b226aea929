package bench

import (
	"fmt"
	"strconv"
	"strings"
)

// job is a file with one task. job, group and task are more HCL for those blocks.
type job struct {
	name, kind, script string
	count              int
	job, group, task   string
}

func (j job) String() string {
	return fmt.Sprintf(`job %q {
type = %q
%s
group "app" {
count = %d
%s
task "main" {
driver = "raw_exec"
config {
command = "/bin/sh"
args = ["-c", %s]
}
resources {
cpu = 10
memory = 64
}
%s
}
}
}
`, j.name, j.kind, j.job, j.count, j.group, strconv.Quote(j.script), j.task)
}

// immediateUpdate returns an update block under which a task is healthy as soon as it runs.
func immediateUpdate(parallel int) string {
	return fmt.Sprintf("update {\nmax_parallel = %d\nmin_healthy_time = \"0s\"\nhealth_check = \"task_states\"\n}", parallel)
}

// padding returns an env block that makes a job larger by about that many bytes.
func padding(bytes int) string {
	return fmt.Sprintf("env { PADDING = %q }", strings.Repeat("x", bytes))
}

const everySecond = "* * * * * * *"

func scheduled(name, cron, script string) job {
	return job{name: name, kind: "batch", count: 1, script: script, job: fmt.Sprintf("periodic { crons = [%q] }", cron)}
}
