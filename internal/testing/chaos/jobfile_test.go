package chaos

import (
	"cmp"
	"fmt"
	"strings"

	"muster/internal/testing/rig"
)

// job is a job file with one group, whose tasks write to a journal.
type job struct {
	name, kind     string
	count, edition int
	// scripts has one script for each task. With none, there is one task that idles.
	scripts []string
	// These are added to the blocks that they name.
	job, group, task, disconnect, restart string
}

// jobFile returns the text of a job whose tasks write to this journal.
func (j *journal) jobFile(spec job) string {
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
%s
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
`, i, spec.task, prologue+script, j.dir, spec.edition)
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

// idle is a script that does nothing, and ends by itself if its test is killed.
const idle = "exec sleep 3600"

// waitForFile returns a script that waits for createFile, or for the end of its test.
func waitForFile(name string) string {
	return fmt.Sprintf(`while [ ! -e %s ] && [ -d "$JOURNAL" ]; do sleep 0.2; done`, name)
}

// pinnedTo returns a constraint that only this node meets.
func pinnedTo(n *rig.Node) string {
	return fmt.Sprintf("constraint {\nattribute = \"${node.unique.name}\"\nvalue = %q\n}", n.Name)
}

// lostAfterAnHour returns disconnect settings under which no alloc is lost within a test.
func lostAfterAnHour(reconcile string) string {
	return fmt.Sprintf("lost_after = \"1h\"\nreconcile = %q", reconcile)
}

// neverReplaced are disconnect settings under which an alloc is neither replaced nor lost within a test.
const neverReplaced = "lost_after = \"1h\"\nreplace = false"

// lostSoon is a disconnect setting under which even a short test sees deadlines pass and results come in late.
const lostSoon = "lost_after = \"5s\"\n"

// quickReschedule replaces a failed alloc after the shortest delay that a job file may ask for.
const quickReschedule = "reschedule {\ndelay = \"5s\"\ndelay_function = \"constant\"\nunlimited = true\n}"

// noRetry leaves failed batch work as it is.
const noRetry = "reschedule {\nattempts = 0\nunlimited = false\n}"
