package nodeagent_test

import (
	"errors"
	"path/filepath"
	"testing"
	"time"

	"google.golang.org/grpc"

	"muster/internal/base/unixsock"
	"muster/internal/job/hcl"
	"muster/internal/testing/expect"
	"muster/internal/testing/rig"
	"muster/nodeagent"
	"muster/pb"
)

const clusterID = "ours"

// fakeLeader says to a real agent what its test tells it to.
type fakeLeader struct {
	pb.UnimplementedDispatcherServer
	t        *testing.T
	sessions chan *session

	// These are for running an agent against it.
	config nodeagent.Config
	conn   *grpc.ClientConn
}

// session is the leader's end of one of the agent's streams, which lasts until either side ends it.
type session struct {
	t      *testing.T
	stream pb.Dispatcher_SessionServer
	hangUp chan struct{}

	hello    *pb.Hello
	statuses map[string]*pb.Status // the latest of each alloc
	reported int                   // how many statuses have come in all
}

// newFakeLeader returns a leader that has no agent yet, and makes its test parallel.
func newFakeLeader(t *testing.T) *fakeLeader {
	t.Parallel()
	l := &fakeLeader{
		t:        t,
		sessions: make(chan *session),
		config:   nodeagent.Config{DataDir: rig.TempDir(t), Name: "a", ClusterID: clusterID},
	}

	path := filepath.Join(rig.TempDir(t), "leader.sock")
	listener, err := unixsock.Listen(path)
	expect.NoError(t, err)
	server := grpc.NewServer()
	pb.RegisterDispatcherServer(server, l)
	go func() { _ = server.Serve(listener) }()
	t.Cleanup(server.Stop)

	l.conn, err = unixsock.NewClient(path)
	expect.NoError(t, err)
	t.Cleanup(func() { l.conn.Close() })
	return l
}

// newLeaderWithAgent is newFakeLeader, with an agent that runs until the test ends.
func newLeaderWithAgent(t *testing.T) *fakeLeader {
	l := newFakeLeader(t)
	runAgent(t, l.config, l.conn)
	return l
}

func (l *fakeLeader) Session(stream pb.Dispatcher_SessionServer) error {
	s := &session{t: l.t, stream: stream, hangUp: make(chan struct{}), statuses: map[string]*pb.Status{}}
	select {
	case l.sessions <- s:
	case <-stream.Context().Done():
	}
	select {
	case <-s.hangUp:
	case <-stream.Context().Done():
	}
	return errors.New("hung up")
}

// accept returns the next session, once its hello and its opening report are in.
func (l *fakeLeader) accept() *session {
	l.t.Helper()
	select {
	case s := <-l.sessions:
		s.hello = s.next().GetHello()
		s.next()
		return s
	case <-time.After(expect.Timeout):
		l.t.Fatal("the agent opened no session")
		return nil
	}
}

// next receives a message, and commits it if it is a report. It returns nil once the
// agent has ended the session, which that does by itself if it hears nothing.
func (s *session) next() *pb.AgentMessage {
	message, _ := s.stream.Recv()
	if report := message.GetReport(); report != nil {
		for id, status := range report.Statuses {
			s.statuses[id] = status
			s.reported++
		}
		_ = s.stream.Send(&pb.LeaderMessage{Message: &pb.LeaderMessage_Committed{Committed: report.Number}})
	}
	return message
}

func (s *session) send(update *pb.SetUpdate) {
	s.t.Helper()
	expect.NoError(s.t, s.stream.Send(&pb.LeaderMessage{Message: &pb.LeaderMessage_Update{Update: update}}))
}

// await returns the first status of an alloc of which holds is true.
func (s *session) await(alloc string, holds func(*pb.Status) bool) *pb.Status {
	s.t.Helper()
	for !holds(s.statuses[alloc]) {
		if s.next() == nil {
			s.t.Fatalf("the session ended with %v", s.statuses)
		}
	}
	return s.statuses[alloc]
}

// expectRefusal sends an update, and checks that the agent ends the session without acknowledging it.
func (s *session) expectRefusal(update *pb.SetUpdate) {
	s.t.Helper()
	s.send(update)
	for message := s.next(); message != nil; message = s.next() {
		if message.GetApplied() == update.Number {
			s.t.Fatalf("the agent applied %s", update)
		}
	}
}

func running(s *pb.Status) bool { return s.GetState() == pb.Status_running }

func stamp(epoch uint32, revision int64) *pb.SetStamp {
	return &pb.SetStamp{Cluster: clusterID, Epoch: epoch, Revision: revision}
}

// setOf returns a full set with one alloc, of the group "app" in a job file.
func setOf(t *testing.T, at *pb.SetStamp, alloc, file string) *pb.SetUpdate {
	job, err := hcl.Parse(&pb.Source{Filename: "job.hcl", Text: file})
	expect.NoError(t, err)
	return &pb.SetUpdate{
		Number:   1,
		Stamp:    at,
		Versions: []*pb.AssignedVersion{{JobId: job.Spec.Name, Spec: job.Spec}},
		Put:      []*pb.Assignment{{Alloc: alloc, Placed: &pb.Placed{JobId: job.Spec.Name, Group: "app"}}},
	}
}
