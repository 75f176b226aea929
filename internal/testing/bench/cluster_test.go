package bench

import (
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"muster/internal/testing/expect"
	"muster/internal/testing/rig"
	"muster/pb"
)

// largeCapacity are the flags that let a node take any number of a benchmark's tasks.
var largeCapacity = []string{"--cpu", "10000000", "--memory", "10000000"}

// cluster is a cluster of Muster, with a client of one node's API.
type cluster struct {
	*rig.Cluster
	api pb.ControlClient
	b   *testing.B
}

func startCluster(b *testing.B, nodes int) cluster {
	b.Helper()
	b.ReportMetric(0, "ns/op") // The length of a whole trial means nothing, and zero hides it.
	return newCluster(b, rig.Start(b, nodes, largeCapacity...))
}

func newCluster(b *testing.B, c *rig.Cluster) cluster {
	return cluster{Cluster: c, api: c.Nodes[0].Control(), b: b}
}

func (c cluster) follower() *rig.Node {
	leader := c.Leader()
	return c.Nodes[slices.IndexFunc(c.Nodes, func(n *rig.Node) bool { return n != leader })]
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
	c.requestStop(name)
	c.await(name, "no live alloc", func(j *pb.Job) bool { return j.AllocsLive == 0 })
}

func (c cluster) requestStop(name string) {
	c.b.Helper()
	_, err := c.api.StopJob(c.b.Context(), &pb.StopJobRequest{Job: &pb.JobRef{Name: name}})
	expect.NoError(c.b, err)
}

// await waits until holds is true of a job. It polls the list of jobs, which costs the same however large they are.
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

func (c cluster) pids() (pids []int) {
	for _, n := range c.Nodes {
		pids = append(pids, n.Agent.Pid())
		pids = append(pids, rig.Descendants(n.Agent.Pid())...)
	}
	return pids
}

// logBytes leaves out the zeros with which etcd fills its files ahead of time.
func (c cluster) logBytes() (n int) {
	files, _ := filepath.Glob(filepath.Join(c.Nodes[0].Dir, "etcd", "member", "wal", "*.wal"))
	for _, file := range files {
		content, _ := os.ReadFile(file)
		n += len(strings.TrimRight(string(content), "\x00"))
	}
	return n
}
