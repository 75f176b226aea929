// Package bench measures the built binary, with on-disk state and default
// settings. Times come from what the tasks write, and never from what Muster
// says of itself. Each benchmark is one trial: run it with -benchtime 1x.
package bench

import (
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"muster/internal/testing/expect"
	"muster/internal/testing/rig"
	"muster/pb"
)

func TestMain(m *testing.M) { rig.Main(m) }

// roomy lets a node take any number of a benchmark's tasks.
var roomy = []string{"--cpu", "10000000", "--memory", "10000000"}

// orchestrator is what the rows that Nomad is measured on too ask of both.
type orchestrator interface {
	// submit returns when the request was made.
	submit(job) time.Time
	// stop returns when the job's tasks have ended.
	stop(name string)
	awaitDeployed(name string)
	// pids returns all of its processes, tasks included.
	pids() []int
	// logBytes returns the size of one node's raft log.
	logBytes() int
}

// beside runs a trial on three nodes of each orchestrator, at a size that suits it.
func beside(b *testing.B, size, nomadSize int, trial func(b *testing.B, o orchestrator, size int)) {
	b.Run("muster", func(b *testing.B) {
		c := start(b, 3)
		c.api = c.follower().Control() // so each call pays for being forwarded
		trial(b, c, size)
	})
	if os.Getenv("NOMAD_BIN") != "" {
		b.Run("nomad", func(b *testing.B) { trial(b, startNomad(b, 3), nomadSize) })
	}
}

// cluster is a rig's, with a client of one node's API.
type cluster struct {
	*rig.Cluster
	api pb.ControlClient
	b   *testing.B
}

func start(b *testing.B, nodes int) cluster {
	b.Helper()
	b.ReportMetric(0, "ns/op") // a trial's length says nothing
	c := rig.Start(b, nodes, roomy...)
	return cluster{c, c.Nodes[0].Control(), b}
}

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

func (c cluster) trySubmit(j job) error {
	_, err := c.api.SubmitJob(c.b.Context(), &pb.SubmitJobRequest{Source: &pb.Source{Filename: "job.hcl", Text: j.String()}})
	return err
}

func (c cluster) submit(j job) time.Time {
	c.b.Helper()
	began := time.Now()
	expect.NoError(c.b, c.trySubmit(j))
	return began
}

func (c cluster) stop(name string) {
	c.b.Helper()
	c.orderStop(name)
	c.await(name, "no live alloc", func(j *pb.Job) bool { return j.AllocsLive == 0 })
}

func (c cluster) pids() (pids []int) {
	for _, n := range c.Nodes {
		pids = append(append(pids, n.Agent.Pid()), rig.Descendants(n.Agent.Pid())...)
	}
	return pids
}

func (c cluster) orderStop(name string) {
	c.b.Helper()
	_, err := c.api.StopJob(c.b.Context(), &pb.StopJobRequest{Job: &pb.JobRef{Name: name}})
	expect.NoError(c.b, err)
}

// await looks at the list of jobs, which costs the same however large they are.
func (c cluster) await(name, what string, holds func(*pb.Job) bool) {
	c.b.Helper()
	expect.Eventually(c.b, name+": "+what, func() bool {
		list, _ := c.api.ListJobs(c.b.Context(), &pb.ListJobsRequest{})
		return slices.ContainsFunc(list.GetJobs(), func(j *pb.Job) bool { return j.Name == name && holds(j) })
	})
}

func (c cluster) awaitDeployed(name string) {
	c.b.Helper()
	expect.Eventually(c.b, "the deployment of "+name, func() bool {
		s, _ := c.api.GetJob(c.b.Context(), &pb.GetJobRequest{Job: &pb.JobRef{Name: name}, MaxAllocs: 1})
		return s.GetDeployment().GetState() == pb.Deployment_succeeded && s.Deployment.Change == s.Job.Change
	})
}

// noWait is an update block that takes a running task for a healthy one.
func noWait(parallel int) string {
	return fmt.Sprintf("update {\nmax_parallel = %d\nmin_healthy_time = \"0s\"\nhealth_check = \"task_states\"\n}", parallel)
}

func padding(bytes int) string {
	return fmt.Sprintf("env { PADDING = %q }", strings.Repeat("x", bytes))
}

func quantile(times []time.Duration, q float64) time.Duration {
	return slices.Sorted(slices.Values(times))[int(q*float64(len(times)-1)+0.5)]
}

func milliseconds(d time.Duration) float64 { return d.Seconds() * 1000 }
