package drivertest

import (
	"cmp"
	"fmt"
	"io"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"

	"muster/internal/testing/expect"
	"muster/internal/testing/rig"
	"muster/pb"
)

// idleScript ends at once on any stop signal, even as the first process of a
// container, and by itself if its test is killed.
const idleScript = `trap exit INT TERM; sleep 900 & wait`

// httpScript returns a script that answers with text on a port.
func httpScript(port, text string) string {
	return fmt.Sprintf("cd $NOMAD_TASK_DIR; echo %s > index.html; trap exit INT TERM; busybox httpd -f -p %s & wait", text, port)
}

// task describes a task that runs a shell script.
type task struct {
	name     string // "main" by default
	driver   string
	script   string // empty if config says what to run
	image    string // replaces the config of the driver's profile
	config   string // is added to its config block
	settings string // is added to its task block
}

// quote returns text as an HCL string in which nothing is interpolated.
func quote(text string) string {
	return strings.NewReplacer("${", "$${", "%{", "%%{").Replace(strconv.Quote(text))
}

// String returns the task's block.
func (t task) String() string {
	profile := profileOf(t.driver)
	if t.image != "" {
		profile.config = imageConfig(t.image)
	}
	config := t.config + "\n" + profile.config
	if t.script != "" {
		config += fmt.Sprintf("\ncommand = \"sh\"\nargs = [\"-c\", %s]", quote(t.script))
	}

	settings := t.settings
	if profile.killSignal != "" && !strings.Contains(settings, "kill_signal") {
		settings += fmt.Sprintf("\nkill_signal = %q", profile.killSignal)
	}
	return fmt.Sprintf("task %q {\ndriver = %q\nconfig {\n%s\n}\n%s\n}\n", cmp.Or(t.name, "main"), t.driver, config, settings)
}

// job is a job with a single group, on a cluster.
type job struct {
	*rig.Cluster
	t          *testing.T
	name, file string
}

// lastJobNumber gives each job a name of its own, since tests share clusters.
var lastJobNumber atomic.Int32

// defaultRestarts holds, by a job's type, the policy of a group that sets none.
var defaultRestarts = map[string]string{
	"service": "restart {\nattempts = 100\ndelay = \"0s\"\n}\n",
	"batch":   "restart {\nattempts = 0\nmode = \"fail\"\n}\nreschedule {\nattempts = 0\nunlimited = false\n}\n",
}

// newJob returns a job that has not been submitted. group holds the settings of its group.
func newJob(t *testing.T, c *rig.Cluster, jobType, group string, tasks ...task) *job {
	if jobType == "service" {
		group += "\nupdate {\nmin_healthy_time = \"0s\"\n}"
	}
	if !strings.Contains(group, "restart {") {
		group += "\n" + defaultRestarts[jobType]
	}
	for _, task := range tasks {
		group += "\n" + task.String()
	}

	name := fmt.Sprint("job-", lastJobNumber.Add(1))
	file := fmt.Sprintf("job %q {\ntype = %q\ngroup \"app\" {\n%s}\n}\n", name, jobType, group)
	return &job{Cluster: c.In(t), t: t, name: name, file: file}
}

// runBatch runs tasks as a batch job, and returns how that ended.
func runBatch(t *testing.T, c *rig.Cluster, group string, tasks ...task) rig.Result {
	t.Helper()
	j := newJob(t, c, "batch", group, tasks...)
	return j.Submit(j.file)
}

// runService runs tasks as a service, and waits until that is healthy.
func runService(t *testing.T, c *rig.Cluster, group string, tasks ...task) *job {
	t.Helper()
	j := newJob(t, c, "service", group, tasks...)
	j.Submit(j.file).Exits(0)
	return j
}

// submitDetached submits the job, and does not wait for it.
func (j *job) submitDetached() *job {
	j.t.Helper()
	j.Submit(j.file, "--detach").Exits(0)
	return j
}

// awaitAlloc waits until the job has an alloc of which holds is true, and returns that.
func (j *job) awaitAlloc(what string, holds func(*pb.Alloc) bool) *pb.Alloc {
	j.t.Helper()
	var found *pb.Alloc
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

func (j *job) awaitRunning() *pb.Alloc {
	j.t.Helper()
	return j.awaitAlloc("a running alloc", func(a *pb.Alloc) bool {
		return a.State == pb.Alloc_running && !a.Stopping && a.Tasks[0].Pid != 0
	})
}

func (j *job) awaitCause(text string) *pb.Alloc {
	j.t.Helper()
	return j.awaitAlloc("the cause "+text, func(a *pb.Alloc) bool { return strings.Contains(a.Cause, text) })
}

func (j *job) logs() string { return j.Run("logs", j.name, "--raw").Exits(0).Stdout }

func (j *job) awaitLog(text string) {
	j.t.Helper()
	expect.Eventually(j.t, "the output "+text, func() bool { return strings.Contains(j.logs(), text) })
}

// sh runs a script inside the job's task. flags are for `muster exec`.
func (j *job) sh(script string, flags ...string) rig.Result {
	j.t.Helper()
	return j.Run(slices.Concat([]string{"exec", j.name}, flags, []string{"--", "sh", "-c", script})...)
}

// expectOutputs checks that each script prints the text that goes with it, inside the job's task.
func (j *job) expectOutputs(want map[string]string, flags ...string) {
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

// pid returns that of an alloc's first task.
func pid(a *pb.Alloc) int { return int(a.Tasks[0].Pid) }

// httpGet waits until an address in the engine's namespace answers, and returns the answer's body.
func httpGet(t *testing.T, c *rig.Cluster, address string) string {
	t.Helper()
	var body []byte
	expect.Eventually(t, "an answer from "+address, func() bool {
		response, err := c.Engine.HTTP().Get("http://" + address)
		if err != nil {
			return false
		}
		defer response.Body.Close()
		body, err = io.ReadAll(response.Body)
		return err == nil
	})
	return strings.TrimSpace(string(body))
}
