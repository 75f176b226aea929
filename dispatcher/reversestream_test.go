package dispatcher

import (
	"context"
	"fmt"
	"io"
	"testing"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"muster/internal/testing/expect"
	"muster/pb"
)

// awaitTaskRequest returns the next task request on the agent's session.
func (a *testAgent) awaitTaskRequest() *pb.Visit {
	for {
		if req := a.receive().GetVisit(); req != nil {
			return req
		}
	}
}

// answerAs opens the stream that answers a task request, as a node.
func (l *testLeader) answerAs(node string, req *pb.Visit) pb.Dispatcher_AttendClient {
	ctx, _ := l.contextAs(node, node+"-id")
	stream, err := l.client.Attend(ctx)
	expect.NoError(l.t, err)
	expect.NoError(l.t, stream.Send(&pb.VisitReply{Request: req.Id}))
	return stream
}

// testExecUser is the leader's end of a user's exec stream.
type testExecUser struct {
	pb.Control_ExecServer
	ctx    context.Context
	input  chan *pb.ExecInput
	output []*pb.ExecOutput
}

func (u *testExecUser) Context() context.Context { return u.ctx }

func (u *testExecUser) Recv() (*pb.ExecInput, error) {
	input, ok := <-u.input
	if !ok {
		return nil, io.EOF
	}
	return input, nil
}

func (u *testExecUser) Send(output *pb.ExecOutput) error {
	u.output = append(u.output, output)
	return nil
}

func TestExecConnectsTheUserToTheNodeThatWasAsked(t *testing.T) {
	l := startLeader(t)
	a := l.join("a", noTimeout)
	user := &testExecUser{ctx: t.Context(), input: make(chan *pb.ExecInput, 1)}
	user.input <- &pb.ExecInput{Stdin: []byte("hello")}
	close(user.input)
	done := make(chan error, 1)
	go func() { done <- l.dispatcher.Exec("a", &pb.Visit{Alloc: "web"}, user) }()
	req := a.awaitTaskRequest()

	_, err := l.answerAs("b", req).Recv()
	if status.Code(err) != codes.NotFound {
		t.Errorf("another node's answer gave %v", err)
	}

	stream := l.answerAs("a", req)
	input, err := stream.Recv()
	expect.NoError(t, err)
	expect.NoError(t, stream.Send(&pb.VisitReply{Output: &pb.ExecOutput{Stdout: input.Stdin}}))
	expect.NoError(t, stream.Send(&pb.VisitReply{Output: &pb.ExecOutput{End: &pb.ExecEnd{Code: 3}}}))
	expect.NoError(t, <-done)
	if len(user.output) != 2 || string(user.output[0].Stdout) != "hello" || user.output[1].End.GetCode() != 3 {
		t.Errorf("the user got %v", user.output)
	}

	_, err = stream.Recv()
	if status.Code(err) != codes.Canceled {
		t.Errorf("after the command's end, the node's stream gave %v", err)
	}
}

func TestATaskRequestFailsWithoutASession(t *testing.T) {
	l := startLeader(t)
	_, err := l.dispatcher.Usage(t.Context(), "a", "web")
	expect.Contains(t, fmt.Sprint(err), "node a is not connected")

	a := l.join("a", noTimeout)
	done := make(chan error, 1)
	go func() {
		_, err := l.dispatcher.Usage(t.Context(), "a", "web")
		done <- err
	}()
	a.awaitTaskRequest()
	a.hangUp()
	expect.Contains(t, fmt.Sprint(<-done), "node a has disconnected")
}
