package chaos

import (
	"context"
	"crypto/rand"
	"fmt"
	"slices"
	"testing"
	"time"

	"muster/internal/base/datadir"
	"muster/internal/base/unixsock"
	"muster/internal/testing/rig"
	"muster/pb"
)

// scene is a cluster with a node that things happen to.
type scene struct {
	*rig.Network
	*journal
	t      *testing.T
	victim *rig.Node
	// witness is the node that is asked. It stays in touch with the quorum.
	witness *rig.Node
}

// newScene makes the last node the victim. Of four, that is the one without a vote.
func newScene(t *testing.T, nodes int) *scene {
	t.Parallel()
	j := newJournal(t)
	w := rig.StartNetwork(t, nodes)
	return &scene{Network: w, journal: j, t: t, victim: w.Nodes[nodes-1], witness: w.Nodes[1]}
}

// call makes one call to a node, which may well be dead or frozen.
func call[T any](n *rig.Node, patience time.Duration, do func(context.Context, pb.ControlClient) (*T, error)) (*T, error) {
	conn, err := unixsock.NewClient(datadir.Socket(n.Dir))
	if err != nil {
		return nil, err
	}
	defer conn.Close()
	ctx, cancel := context.WithTimeout(context.Background(), patience)
	defer cancel()
	return do(ctx, pb.NewControlClient(conn))
}

// ask repeats a call to the witness until it is answered.
func ask[T any](s *scene, what string, do func(context.Context, pb.ControlClient) (*T, error)) (answer *T) {
	s.t.Helper()
	_ = await(s.t, "an answer about "+what, func() (err error) {
		s.supervise()
		answer, err = call(s.witness, 5*time.Second, do)
		return err
	}, func(err error) bool { return err == nil })
	return answer
}

func (s *scene) submission(spec job) func(context.Context, pb.ControlClient) (*pb.JobChange, error) {
	req := &pb.SubmitJobRequest{Source: &pb.Source{Filename: "job.hcl", Text: s.file(spec)}, RequestId: rand.Text()}
	return func(ctx context.Context, c pb.ControlClient) (*pb.JobChange, error) { return c.SubmitJob(ctx, req) }
}

func (s *scene) submit(spec job) {
	s.t.Helper()
	ask(s, spec.name, s.submission(spec))
}

// run runs a command that must succeed, and say each of the parts.
func (s *scene) run(args []string, parts ...string) {
	s.t.Helper()
	s.witness.Run(args...).Exits(0, parts...)
}

// place runs the jobs on the victim, and returns their first starts by name.
func (s *scene) place(specs ...job) map[string]start {
	s.t.Helper()
	for _, n := range s.Others(s.victim) {
		s.run([]string{"node", "cordon", n.Name})
	}
	for _, spec := range specs {
		s.submit(spec)
	}
	originals := map[string]start{}
	for _, spec := range specs {
		s.awaitStart(spec.name, max(1, len(spec.scripts)))
		originals[spec.name] = s.starts(spec.name)[0]
		s.awaitAlloc(originals[spec.name], pb.Alloc_running)
		if spec.kind == "" {
			s.awaitDeployed(spec.name)
		}
	}
	for _, n := range s.Others(s.victim) {
		s.run([]string{"node", "undrain", n.Name})
	}
	return originals
}

func (s *scene) awaitJob(name, what string, holds func(*pb.JobStatus) bool) {
	s.t.Helper()
	await(s.t, name+": "+what, func() *pb.JobStatus { return s.status(name) }, holds)
}

func (s *scene) status(name string) *pb.JobStatus {
	s.t.Helper()
	return ask(s, name, func(ctx context.Context, c pb.ControlClient) (*pb.JobStatus, error) {
		return c.GetJob(ctx, &pb.GetJobRequest{Job: &pb.JobRef{Name: name}})
	})
}

func (s *scene) awaitDeployed(name string) {
	s.t.Helper()
	s.awaitJob(name, "its deployment", func(j *pb.JobStatus) bool {
		return j.Deployment.GetChange() == j.Job.Change && j.Deployment.GetState() == pb.Deployment_succeeded
	})
}

func (s *scene) alloc(of start) *pb.Alloc {
	s.t.Helper()
	return ask(s, of.alloc, func(ctx context.Context, c pb.ControlClient) (*pb.AllocStatus, error) {
		return c.GetAlloc(ctx, &pb.GetAllocRequest{Id: of.alloc})
	}).Alloc
}

func (s *scene) awaitAlloc(of start, state pb.Alloc_State) *pb.Alloc {
	s.t.Helper()
	return await(s.t, fmt.Sprintf("alloc %s to be %s", of.alloc, state), func() *pb.Alloc { return s.alloc(of) },
		func(a *pb.Alloc) bool { return a.State == state })
}

// awaitSurvivor waits until one process is all that is left of a job, and the cluster knows it.
func (s *scene) awaitSurvivor(name string, survivor start) {
	s.t.Helper()
	s.awaitJob(name, fmt.Sprintf("only %+v", survivor), func(j *pb.JobStatus) bool {
		running := rig.Running(j)
		return j.Job.AllocsLive == 1 && len(running) == 1 && running[0].Id == survivor.alloc && int(running[0].Tasks[0].Pid) == survivor.pid
	})
	s.awaitOnly(name, survivor)
}

func (s *scene) runs(name string) []*pb.Run {
	s.t.Helper()
	return ask(s, "the runs of "+name, func(ctx context.Context, c pb.ControlClient) (*pb.ListRunsResponse, error) {
		return c.ListRuns(ctx, &pb.ListRunsRequest{Job: &pb.JobRef{Name: name}})
	}).Runs
}

// awaitRun is for a job that has one.
func (s *scene) awaitRun(name string, state pb.Run_State) *pb.Run {
	s.t.Helper()
	return await(s.t, fmt.Sprintf("the run of %s to be %s", name, state), func() []*pb.Run { return s.runs(name) },
		func(runs []*pb.Run) bool { return len(runs) == 1 && runs[0].State == state })[0]
}

func listNodes(ctx context.Context, c pb.ControlClient) (*pb.ListNodesResponse, error) {
	return c.ListNodes(ctx, &pb.ListNodesRequest{})
}

func (s *scene) node(n *rig.Node) *pb.Node {
	s.t.Helper()
	nodes := ask(s, "the nodes", listNodes).Nodes
	return nodes[slices.IndexFunc(nodes, func(listed *pb.Node) bool { return listed.Name == n.Name })]
}

// awaitNode takes a ready node to be one with a session.
func (s *scene) awaitNode(n *rig.Node, state pb.NodeRecord_State) *pb.Node {
	s.t.Helper()
	return await(s.t, fmt.Sprintf("node %s to be %s", n.Name, state), func() *pb.Node { return s.node(n) },
		func(n *pb.Node) bool { return n.State == state && (n.Connected || state != pb.NodeRecord_ready) })
}

// throughout checks again and again, for a span in which nothing is to happen.
func throughout(t *testing.T, span time.Duration, check func()) {
	t.Helper()
	for end := time.Now().Add(span); time.Now().Before(end) && !t.Failed(); time.Sleep(250 * time.Millisecond) {
		check()
	}
}

func pinnedTo(n *rig.Node) string {
	return fmt.Sprintf("constraint {\nattribute = \"${node.unique.name}\"\nvalue = %q\n}", n.Name)
}

// rescheduled replaces a failed alloc as soon as a job file may ask for.
const rescheduled = "reschedule {\ndelay = \"5s\"\ndelay_function = \"constant\"\nunlimited = true\n}"

// noRetry leaves failed batch work as it is.
const noRetry = "reschedule {\nattempts = 0\nunlimited = false\n}"
