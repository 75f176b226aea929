package nodeagent_test

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"testing"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials"
	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/types/known/durationpb"

	"muster/internal/auth/pki"
	"muster/internal/testing/expect"
	"muster/internal/testing/rig"
	"muster/nodeagent"
	"muster/pb"
)

// startRealLeader starts a cluster of two, whose leader runs no tasks. It stops the other
// node, and returns the config and the connection with which a test can take that one's place.
func startRealLeader(t *testing.T, options ...grpc.DialOption) (*rig.Cluster, nodeagent.Config, *grpc.ClientConn) {
	c := rig.Start(t, 2)
	leader, n := c.Nodes[0], c.Nodes[1]
	c.Run("node", "cordon", leader.Name).Exits(0)
	n.Stop()

	var id pb.Identity
	content, err := os.ReadFile(filepath.Join(n.Dir, "node.json"))
	expect.NoError(t, errors.Join(err, protojson.Unmarshal(content, &id)))
	config, err := pki.NodeTLS(id.Key, id.GetCredentials)
	expect.NoError(t, err)

	options = append(options, grpc.WithNoProxy(), grpc.WithTransportCredentials(credentials.NewTLS(config)))
	conn, err := grpc.NewClient("passthrough:///"+leader.Address(), options...)
	expect.NoError(t, err)
	t.Cleanup(func() { conn.Close() })
	return c, nodeagent.Config{DataDir: rig.TempDir(t), Name: n.Name, ClusterID: pki.ID(id.Credentials.Ca)}, conn
}

// A step is a message in the life of an attempt.
type step int

const (
	noStep step = iota
	assign
	confirm
	claim
	claimCommitted
	grant
	start
	startCommitted
	exit
	exitCommitted
	stepCount
)

var stepNames = [stepCount]string{
	"no step", "assign", "confirm", "claim", "claim committed", "grant", "start", "start committed", "exit", "exit committed",
}

func (s step) String() string { return stepNames[s] }

// streamCutter breaks an agent's stream once at a step, with that message lost or passed on.
type streamCutter struct {
	mu   sync.Mutex // guards the fields below
	at   step       // noStep once it has cut
	lose bool
	// These are the steps that the agent's next acknowledgement, and the leader's next commit, stand for.
	nextAck, nextCommit step
}

func (c *streamCutter) arm(at step, lose bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.at = at
	c.lose = lose
}

func (c *streamCutter) hasCut() bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.at == noStep
}

// shouldCut reports whether the stream is to be cut at a message, and whether that is lost.
func (c *streamCutter) shouldCut(message any) (cut, lose bool) {
	c.mu.Lock()
	defer c.mu.Unlock()

	current := noStep
	switch m := message.(type) {
	case *pb.LeaderMessage:
		current = c.leaderStep(m)
	case *pb.AgentMessage:
		current = c.agentStep(m)
	}
	if current == noStep || current != c.at {
		return false, false
	}
	c.at = noStep
	return true, c.lose
}

func (c *streamCutter) leaderStep(m *pb.LeaderMessage) step {
	put := m.GetUpdate().GetPut()
	switch {
	case m.GetCommitted() > 0:
		committed := c.nextCommit
		c.nextCommit = noStep
		return committed
	case slices.ContainsFunc(put, (*pb.Assignment).GetClaimed):
		return grant
	case len(put) > 0:
		c.nextAck = confirm
		return assign
	}
	return noStep
}

func (c *streamCutter) agentStep(m *pb.AgentMessage) step {
	current := noStep
	if m.GetApplied() > 0 {
		current = c.nextAck
		c.nextAck = noStep
	}
	for _, status := range m.GetReport().GetStatuses() {
		switch {
		case status.Ended():
			current = exit
			c.nextCommit = exitCommitted
		case running(status):
			current = start
			c.nextCommit = startCommitted
		case status.Claimed:
			current = claim
			c.nextCommit = claimCommitted
		}
	}
	return current
}

func (c *streamCutter) intercept(ctx context.Context, desc *grpc.StreamDesc, conn *grpc.ClientConn, method string,
	open grpc.Streamer, options ...grpc.CallOption,
) (grpc.ClientStream, error) {
	ctx, cancel := context.WithCancel(ctx)
	stream, err := open(ctx, desc, conn, method, options...)
	return &cutStream{ClientStream: stream, cutter: c, cancel: cancel}, err
}

type cutStream struct {
	grpc.ClientStream
	cutter *streamCutter
	cancel context.CancelFunc
}

var errCut = errors.New("the stream was cut")

// SendMsg passes a message on by closing the stream after it. Cancelling might overtake it.
func (s *cutStream) SendMsg(message any) error {
	cut, lose := s.cutter.shouldCut(message)
	switch {
	case lose:
		return errCut
	case cut:
		return errors.Join(s.ClientStream.SendMsg(message), s.CloseSend())
	}
	return s.ClientStream.SendMsg(message)
}

func (s *cutStream) RecvMsg(message any) error {
	if err := s.ClientStream.RecvMsg(message); err != nil {
		return err
	}
	cut, lose := s.cutter.shouldCut(message)
	if cut {
		s.cancel()
	}
	if lose {
		return errCut
	}
	return nil
}

func TestAnAttemptStartsOnceWhereverTheStreamIsCut(t *testing.T) {
	t.Parallel()
	var cutter streamCutter
	c, config, conn := startRealLeader(t, grpc.WithStreamInterceptor(cutter.intercept))
	runAgent(t, config, conn)

	var counters []startCounter
	for at := assign; at < stepCount; at++ {
		for _, lose := range []bool{true, false} {
			t.Logf("cutting at %q; the message is lost: %t", at, lose)
			name := fmt.Sprint("work-", len(counters))
			counter := newStartCounter(t)
			counters = append(counters, counter)
			cutter.arm(at, lose)

			// The task outlasts the cut, unless that needs its end. Were it retried, the counter would show it.
			gate := string(counter) + ".gate"
			script := fmt.Sprintf("while [ ! -e %s ]; do sleep 0.02; done; echo result of %s", gate, name)
			c.Submit(counter.job(name, "batch", "", script), "--detach").Exits(0)
			if at < exit {
				expect.Eventually(t, "the cut", cutter.hasCut)
			}
			expect.NoError(t, os.WriteFile(gate, nil, 0o644))
			expect.Eventually(t, "the cut", cutter.hasCut)

			status := c.AwaitJob(name, "its end", func(s *pb.JobStatus) bool { return len(s.Runs) == 1 && !s.Runs[0].Live() })
			var runs pb.ListRunsResponse
			c.Read(&runs, "runs", name)
			if run := runs.Runs[0]; run.State != pb.Run_succeeded || run.Results[0].Attempts != 1 || len(status.Allocs) != 1 {
				t.Fatalf("want success at the first attempt, got %s", status)
			}
			expect.Contains(t, runs.Runs[0].Results[0].Output, "result of "+name)
		}
	}

	for i, counter := range counters {
		if n := counter.starts(); n != 1 {
			t.Errorf("work-%d started %d times", i, n)
		}
	}
}

// Until a node has reported, the leader counts a stop_on_client_after from when it found the
// node silent. A lease before then would let tasks run that the leader takes for stopped.
func TestNoLeaseIsGivenBeforeANodeHasReported(t *testing.T) {
	t.Parallel()
	_, _, conn := startRealLeader(t)
	ctx, cancel := context.WithTimeout(t.Context(), expect.Timeout)
	defer cancel()
	stream, err := pb.NewDispatcherClient(conn).Session(ctx)
	expect.NoError(t, err)

	receive := func() *pb.LeaderMessage {
		message, err := stream.Recv()
		expect.NoError(t, err)
		return message
	}
	sendReport := func(number uint64, more bool) {
		report := &pb.Report{Number: number, More: more}
		expect.NoError(t, stream.Send(&pb.AgentMessage{Message: &pb.AgentMessage_Report{Report: report}}))
		for message := receive(); message.GetCommitted() != number; message = receive() {
			if message.GetHeartbeat().GetLease() != 0 {
				t.Fatalf("a lease came before report %d was in", number)
			}
		}
	}

	hello := &pb.Hello{Info: &pb.NodeInfo{Timeout: durationpb.New(time.Minute)}}
	expect.NoError(t, stream.Send(&pb.AgentMessage{Message: &pb.AgentMessage_Hello{Hello: hello}}))
	expect.NoError(t, stream.Send(&pb.AgentMessage{Message: &pb.AgentMessage_Heartbeat{Heartbeat: &pb.Heartbeat{Lease: 1}}}))
	for number := uint64(1); number <= 20; number++ {
		sendReport(number, number < 20)
	}

	// The lease comes now. If it does not, receive fails at the deadline.
	for {
		if message := receive(); message.GetHeartbeat().GetLease() == 1 {
			return
		}
	}
}
