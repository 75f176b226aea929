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
	"muster/internal/testing/expect"
	"muster/internal/testing/rig"
	"muster/pb"
)

// scenario is a cluster in network namespaces, with a journal for its tasks.
type scenario struct {
	*rig.Network
	*journal
	t *testing.T
	// victim is the node that faults are aimed at.
	victim *rig.Node
	// observer is the node that calls and commands go to. It stays in touch with the quorum.
	observer *rig.Node
}

// newScenario starts a cluster whose last node is the victim. In a cluster of four, that is the node without a vote.
func newScenario(t *testing.T, nodes int) *scenario {
	t.Parallel()
	j := newJournal(t)
	w := rig.StartNetwork(t, nodes)
	return &scenario{Network: w, journal: j, t: t, victim: w.Nodes[nodes-1], observer: w.Nodes[1]}
}

// callOnce makes one call to a node, which may well be dead or frozen.
func callOnce[T any](n *rig.Node, timeout time.Duration, do func(context.Context, pb.ControlClient) (*T, error)) (*T, error) {
	conn, err := unixsock.NewClient(datadir.SocketPath(n.Dir))
	if err != nil {
		return nil, err
	}
	defer conn.Close()
	ctx, cancel := context.WithTimeout(context.Background(), timeout)
	defer cancel()
	return do(ctx, pb.NewControlClient(conn))
}

// callUntilAnswered repeats a call to the observer until it succeeds.
func callUntilAnswered[T any](s *scenario, what string, do func(context.Context, pb.ControlClient) (*T, error)) (answer *T) {
	s.t.Helper()
	_ = await(s.t, "an answer about "+what, func() (err error) {
		answer, err = callOnce(s.observer, 5*time.Second, do)
		return err
	}, func(err error) bool { return err == nil })
	return answer
}

// submitCall returns a call that submits the job. Its request id makes it safe to repeat.
func (s *scenario) submitCall(spec job) func(context.Context, pb.ControlClient) (*pb.JobChange, error) {
	req := &pb.SubmitJobRequest{Source: &pb.Source{Filename: "job.hcl", Text: s.jobFile(spec)}, RequestId: rand.Text()}
	return func(ctx context.Context, c pb.ControlClient) (*pb.JobChange, error) { return c.SubmitJob(ctx, req) }
}

func (s *scenario) submit(spec job) {
	s.t.Helper()
	callUntilAnswered(s, spec.name, s.submitCall(spec))
}

// run runs a command that must succeed, and must print each of the parts.
func (s *scenario) run(args []string, parts ...string) {
	s.t.Helper()
	s.observer.Run(args...).Exits(0, parts...)
}

// placeOnVictim runs the jobs on the victim, and returns their first starts by name.
func (s *scenario) placeOnVictim(specs ...job) map[string]taskStart {
	s.t.Helper()
	for _, n := range s.Others(s.victim) {
		s.run([]string{"node", "cordon", n.Name})
	}
	for _, spec := range specs {
		s.submit(spec)
	}
	originals := map[string]taskStart{}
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

func (s *scenario) awaitJob(name, what string, holds func(*pb.JobStatus) bool) {
	s.t.Helper()
	await(s.t, name+": "+what, func() *pb.JobStatus { return s.status(name) }, holds)
}

func (s *scenario) status(name string) *pb.JobStatus {
	s.t.Helper()
	return callUntilAnswered(s, name, func(ctx context.Context, c pb.ControlClient) (*pb.JobStatus, error) {
		return c.GetJob(ctx, &pb.GetJobRequest{Job: &pb.JobRef{Name: name}})
	})
}

func (s *scenario) awaitDeployed(name string) {
	s.t.Helper()
	s.awaitJob(name, "its deployment", func(j *pb.JobStatus) bool {
		return j.Deployment.GetChange() == j.Job.Change && j.Deployment.GetState() == pb.Deployment_succeeded
	})
}

func (s *scenario) alloc(of taskStart) *pb.Alloc {
	s.t.Helper()
	return callUntilAnswered(s, of.alloc, func(ctx context.Context, c pb.ControlClient) (*pb.AllocStatus, error) {
		return c.GetAlloc(ctx, &pb.GetAllocRequest{Id: of.alloc})
	}).Alloc
}

func (s *scenario) awaitAlloc(of taskStart, state pb.Alloc_State) *pb.Alloc {
	s.t.Helper()
	return await(s.t, fmt.Sprintf("alloc %s to be %s", of.alloc, state), func() *pb.Alloc { return s.alloc(of) },
		func(a *pb.Alloc) bool { return a.State == state })
}

// awaitSurvivor waits until one process is all that is left of a job, and the cluster knows it.
func (s *scenario) awaitSurvivor(name string, survivor taskStart) {
	s.t.Helper()
	s.awaitJob(name, fmt.Sprintf("only %+v", survivor), func(j *pb.JobStatus) bool {
		running := rig.Running(j)
		if j.Job.AllocsLive != 1 || len(running) != 1 {
			return false
		}
		return running[0].Id == survivor.alloc && int(running[0].Tasks[0].Pid) == survivor.pid
	})
	s.awaitOnly(name, survivor)
}

func (s *scenario) runs(name string) []*pb.Run {
	s.t.Helper()
	return callUntilAnswered(s, "the runs of "+name, func(ctx context.Context, c pb.ControlClient) (*pb.ListRunsResponse, error) {
		return c.ListRuns(ctx, &pb.ListRunsRequest{Job: &pb.JobRef{Name: name}})
	}).Runs
}

// awaitRun waits until a job's only run is in a state.
func (s *scenario) awaitRun(name string, state pb.Run_State) *pb.Run {
	s.t.Helper()
	return await(s.t, fmt.Sprintf("the run of %s to be %s", name, state), func() []*pb.Run { return s.runs(name) },
		func(runs []*pb.Run) bool { return len(runs) == 1 && runs[0].State == state })[0]
}

func listNodes(ctx context.Context, c pb.ControlClient) (*pb.ListNodesResponse, error) {
	return c.ListNodes(ctx, &pb.ListNodesRequest{})
}

func (s *scenario) node(n *rig.Node) *pb.Node {
	s.t.Helper()
	nodes := callUntilAnswered(s, "the nodes", listNodes).Nodes
	return nodes[slices.IndexFunc(nodes, func(listed *pb.Node) bool { return listed.Name == n.Name })]
}

// awaitNode waits until a node is in a state. To count as ready, it must also have a session.
func (s *scenario) awaitNode(n *rig.Node, state pb.NodeRecord_State) *pb.Node {
	s.t.Helper()
	return await(s.t, fmt.Sprintf("node %s to be %s", n.Name, state), func() *pb.Node { return s.node(n) }, func(n *pb.Node) bool {
		if state == pb.NodeRecord_ready && !n.Connected {
			return false
		}
		return n.State == state
	})
}

// checkThroughout calls check again and again, for a span in which nothing is to happen.
func checkThroughout(t *testing.T, span time.Duration, check func()) {
	t.Helper()
	end := time.Now().Add(span)
	for time.Now().Before(end) && !t.Failed() {
		check()
		time.Sleep(250 * time.Millisecond)
	}
}

// await calls get until holds is true of the result, and returns that. If it never is, the last result is logged.
func await[T any](t *testing.T, what string, get func() T, holds func(T) bool) (seen T) {
	t.Helper()
	met := false
	defer func() {
		if !met {
			t.Logf("last seen: %+v", seen)
		}
	}()
	expect.Eventually(t, what, func() bool {
		seen = get()
		met = holds(seen)
		return met
	})
	return seen
}
