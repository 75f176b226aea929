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

// standIn returns a real leader that runs no tasks, and what it takes to be the agent of its other node.
func standIn(t *testing.T, options ...grpc.DialOption) (*rig.Cluster, nodeagent.Config, *grpc.ClientConn) {
	c := rig.Start(t, 2)
	leader, n := c.Nodes[0], c.Nodes[1]
	c.Run("node", "cordon", leader.Name).Exits(0)
	n.Stop()

	var id pb.Identity
	content, err := os.ReadFile(filepath.Join(n.Dir, "node.json"))
	expect.NoError(t, errors.Join(err, protojson.Unmarshal(content, &id)))
	config, err := pki.NodeTLS(id.Key, id.GetCredentials)
	expect.NoError(t, err)
	conn, err := grpc.NewClient("passthrough:///"+leader.Address(),
		append(options, grpc.WithNoProxy(), grpc.WithTransportCredentials(credentials.NewTLS(config)))...)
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
	steps
)

func (s step) String() string {
	return [...]string{"no step", "assign", "confirm", "claim", "claim committed", "grant", "start", "start committed", "exit", "exit committed"}[s]
}

// cutter breaks an agent's stream once at a step, with that message lost or passed on.
type cutter struct {
	mu   sync.Mutex // guards the fields below
	at   step       // noStep once it has cut
	lose bool
	// The steps that the next confirmation, and the next word of a commit, are.
	confirming, committing step
}

func (c *cutter) arm(at step, lose bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.at, c.lose = at, lose
}

func (c *cutter) hasCut() bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.at == noStep
}

func (c *cutter) judge(message any) (cut, lose bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if is := c.classify(message); is == noStep || is != c.at {
		return false, false
	}
	c.at = noStep
	return true, c.lose
}

func (c *cutter) classify(message any) (is step) {
	switch m := message.(type) {
	case *pb.LeaderMessage:
		put := m.GetUpdate().GetPut()
		switch {
		case m.GetCommitted() > 0:
			is, c.committing = c.committing, noStep
		case slices.ContainsFunc(put, (*pb.Assignment).GetClaimed):
			is = grant
		case len(put) > 0:
			is, c.confirming = assign, confirm
		}
	case *pb.AgentMessage:
		if m.GetApplied() > 0 {
			is, c.confirming = c.confirming, noStep
		}
		for _, status := range m.GetReport().GetStatuses() {
			switch {
			case status.Ended():
				is, c.committing = exit, exitCommitted
			case running(status):
				is, c.committing = start, startCommitted
			case status.Claimed:
				is, c.committing = claim, claimCommitted
			}
		}
	}
	return is
}

func (c *cutter) intercept(ctx context.Context, desc *grpc.StreamDesc, conn *grpc.ClientConn, method string,
	open grpc.Streamer, options ...grpc.CallOption,
) (grpc.ClientStream, error) {
	ctx, cancel := context.WithCancel(ctx)
	stream, err := open(ctx, desc, conn, method, options...)
	return &cutStream{stream, c, cancel}, err
}

type cutStream struct {
	grpc.ClientStream
	cutter *cutter
	cancel context.CancelFunc
}

var errCut = errors.New("the stream was cut")

// SendMsg passes a message on by closing the stream after it. Cancelling might overtake it.
func (s *cutStream) SendMsg(message any) error {
	switch cut, lose := s.cutter.judge(message); {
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
	cut, lose := s.cutter.judge(message)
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
	var knife cutter
	c, config, conn := standIn(t, grpc.WithStreamInterceptor(knife.intercept))
	runAgent(t, config, conn)

	var tallies []tally
	for at := assign; at < steps; at++ {
		for _, lose := range []bool{true, false} {
			t.Logf("cutting at %q; the message is lost: %t", at, lose)
			starts, name := newTally(t), fmt.Sprint("work-", len(tallies))
			tallies = append(tallies, starts)
			knife.arm(at, lose)
			// The task outlasts the cut, unless that needs its end. Were it retried, the tally would show it.
			gate := string(starts) + ".gate"
			script := fmt.Sprintf("while [ ! -e %s ]; do sleep 0.02; done; echo result of %s", gate, name)
			c.Submit(starts.job(name, "batch", "", script), "--detach").Exits(0)
			if at < exit {
				expect.Eventually(t, "the cut", knife.hasCut)
			}
			expect.NoError(t, os.WriteFile(gate, nil, 0o644))
			expect.Eventually(t, "the cut", knife.hasCut)

			status := c.AwaitJob(name, "its end", func(s *pb.JobStatus) bool { return len(s.Runs) == 1 && !s.Runs[0].Live() })
			var runs pb.ListRunsResponse
			c.Read(&runs, "runs", name)
			if run := runs.Runs[0]; run.State != pb.Run_succeeded || run.Results[0].Attempts != 1 || len(status.Allocs) != 1 {
				t.Fatalf("want success at the first attempt, got %s", status)
			}
			expect.Contains(t, runs.Runs[0].Results[0].Output, "result of "+name)
		}
	}
	for i, starts := range tallies {
		if n := starts.starts(); n != 1 {
			t.Errorf("work-%d started %d times", i, n)
		}
	}
}

// The leader counts a tether from when it found the node silent, for as long as the node is not ready.
func TestNoLeaseIsGivenBeforeANodeHasReported(t *testing.T) {
	t.Parallel()
	_, _, conn := standIn(t)
	ctx, cancel := context.WithTimeout(t.Context(), expect.Patience)
	defer cancel()
	stream, err := pb.NewDispatcherClient(conn).Session(ctx)
	expect.NoError(t, err)
	receive := func() *pb.LeaderMessage {
		message, err := stream.Recv()
		expect.NoError(t, err)
		return message
	}
	report := func(number uint64, more bool) {
		expect.NoError(t, stream.Send(&pb.AgentMessage{Message: &pb.AgentMessage_Report{Report: &pb.Report{Number: number, More: more}}}))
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
		report(number, number < 20)
	}
	for message := receive(); message.GetHeartbeat().GetLease() != 1; {
		message = receive()
	}
}
