// Package drivertest tests the drivers through the built binary, as root and
// against a real Docker engine. One suite holds all three to the same behaviour.
package drivertest

import (
	"cmp"
	"fmt"
	"io"
	"os"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"

	"muster/internal/testing/expect"
	"muster/internal/testing/rig"
	"muster/pb"
)

func TestMain(m *testing.M) { rig.Main(m) }

const (
	rawExec = "raw_exec"
	exec    = "exec"
	docker  = "docker"
)

// idle ends at once on any stop signal, even as the first process of a
// container, and by itself if its test is killed.
const idle = `trap exit INT TERM; sleep 900 & wait`

// task runs a shell script. The other fields are added to the blocks that they name.
type task struct {
	name, driver, script string
	image, config, more  string
}

func quote(text string) string {
	return strings.NewReplacer("${", "$${", "%{", "%%{").Replace(strconv.Quote(text))
}

func (t task) String() string {
	if t.driver == docker {
		t.config += fmt.Sprintf("\nimage = %q", cmp.Or(t.image, rig.Image))
	} else if !strings.Contains(t.more, "kill_signal") {
		t.more += "\nkill_signal = \"SIGTERM\"" // what a shell starts with & ignores the default
	}
	if t.script != "" {
		t.config += fmt.Sprintf("\ncommand = \"sh\"\nargs = [\"-c\", %s]", quote(t.script))
	}
	return fmt.Sprintf("task %q {\ndriver = %q\nconfig {\n%s\n}\n%s\n}\n", cmp.Or(t.name, "main"), t.driver, t.config, t.more)
}

// job is one with a single group, on a cluster.
type job struct {
	*rig.Cluster
	t          *testing.T
	name, file string
}

var jobs atomic.Int32

const (
	noRetries   = "restart {\nattempts = 0\nmode = \"fail\"\n}\nreschedule {\nattempts = 0\nunlimited = false\n}\n"
	fastRetries = "restart {\nattempts = 100\ndelay = \"0s\"\n}\n"
)

func newJob(t *testing.T, c *rig.Cluster, kind, group string, tasks ...task) *job {
	j := &job{Cluster: c.In(t), t: t, name: fmt.Sprint("job-", jobs.Add(1))}
	if kind == "service" {
		group += "\nupdate {\nmin_healthy_time = \"0s\"\n}"
	}
	if !strings.Contains(group, "restart {") {
		group += "\n" + map[string]string{"service": fastRetries, "batch": noRetries}[kind]
	}
	for _, task := range tasks {
		group += "\n" + task.String()
	}
	j.file = fmt.Sprintf("job %q {\ntype = %q\ngroup \"app\" {\n%s}\n}\n", j.name, kind, group)
	return j
}

// once runs tasks as a batch job, and returns how that ended.
func once(t *testing.T, c *rig.Cluster, group string, tasks ...task) rig.Result {
	t.Helper()
	j := newJob(t, c, "batch", group, tasks...)
	return j.Submit(j.file)
}

// serve runs tasks as a service, and waits until that is healthy.
func serve(t *testing.T, c *rig.Cluster, group string, tasks ...task) *job {
	t.Helper()
	j := newJob(t, c, "service", group, tasks...)
	j.Submit(j.file).Exits(0)
	return j
}

func (j *job) detach() *job {
	j.t.Helper()
	j.Submit(j.file, "--detach").Exits(0)
	return j
}

// await returns the job's first alloc of which holds is true.
func (j *job) await(what string, holds func(*pb.Alloc) bool) (found *pb.Alloc) {
	j.t.Helper()
	j.AwaitJob(j.name, what, func(s *pb.JobStatus) bool {
		for _, a := range s.Allocs {
			if holds(a) {
				found = a
			}
		}
		return found != nil
	})
	return found
}

func (j *job) running() *pb.Alloc {
	j.t.Helper()
	return j.await("a running alloc", func(a *pb.Alloc) bool { return a.State == pb.Alloc_running && !a.Stopping && a.Tasks[0].Pid != 0 })
}

func (j *job) awaitCause(text string) *pb.Alloc {
	j.t.Helper()
	return j.await("the cause "+text, func(a *pb.Alloc) bool { return strings.Contains(a.Cause, text) })
}

func (j *job) logs() string { return j.Run("logs", j.name, "--raw").Exits(0).Stdout }

func (j *job) awaitLog(text string) {
	j.t.Helper()
	expect.Eventually(j.t, "the output "+text, func() bool { return strings.Contains(j.logs(), text) })
}

// sh runs a script inside the job's task.
func (j *job) sh(script string, flags ...string) rig.Result {
	j.t.Helper()
	return j.Run(append(append([]string{"exec", j.name}, flags...), "--", "sh", "-c", script)...)
}

// shows checks that each script prints the text that goes with it, inside the job's task.
func (j *job) shows(want map[string]string, flags ...string) {
	j.t.Helper()
	for script, text := range want {
		if r := j.sh(script, flags...); !strings.Contains(r.Stdout+r.Stderr, text) {
			j.t.Errorf("%s\nprints %q, want %q in it", script, r.Stdout+r.Stderr, text)
		}
	}
}

func (j *job) stop() {
	j.t.Helper()
	j.Run("stop", j.name).Exits(0)
}

func pid(a *pb.Alloc) int { return int(a.Tasks[0].Pid) }

func needRoot(t *testing.T) { expect.Machine(t, os.Geteuid() == 0, "root, to isolate tasks") }

// fetch waits until an address in the engine's namespace answers over HTTP.
func fetch(t *testing.T, c *rig.Cluster, address string) (body string) {
	t.Helper()
	expect.Eventually(t, "an answer from "+address, func() bool {
		response, err := c.Engine.HTTP().Get("http://" + address)
		if err != nil {
			return false
		}
		defer response.Body.Close()
		content, err := io.ReadAll(response.Body)
		body = strings.TrimSpace(string(content))
		return err == nil
	})
	return body
}

// web is a script that answers with text on a port.
func web(port, text string) string {
	return fmt.Sprintf("cd $NOMAD_TASK_DIR; echo %s > index.html; trap exit INT TERM; busybox httpd -f -p %s & wait", text, port)
}

// parallel runs a subtest beside its siblings.
func parallel(t *testing.T, name string, test func(*testing.T)) {
	t.Run(name, func(t *testing.T) {
		t.Parallel()
		test(t)
	})
}
