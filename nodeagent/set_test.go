package nodeagent_test

import (
	"errors"
	"fmt"
	"path/filepath"
	"testing"
	"time"

	"google.golang.org/grpc"

	"muster/internal/base/unixsock"
	"muster/internal/job/jobspec"
	"muster/internal/testing/expect"
	"muster/internal/testing/rig"
	"muster/nodeagent"
	"muster/pb"
)

const clusterID = "ours"

// puppet is a leader that says what its test tells it to, to a real agent.
type puppet struct {
	pb.UnimplementedDispatcherServer
	t        *testing.T
	config   nodeagent.Config
	conn     *grpc.ClientConn
	stop     func()
	sessions chan *session
}

// session is one of the agent's streams, which lasts until either side ends it.
type session struct {
	t      *testing.T
	stream pb.Dispatcher_SessionServer
	hangUp chan struct{}
	hello  *pb.Hello
	// statuses has the latest of each alloc, out of so many.
	statuses map[string]*pb.Status
	reported int
}

func newPuppet(t *testing.T) *puppet {
	t.Parallel()
	p := &puppet{t: t, sessions: make(chan *session), config: nodeagent.Config{DataDir: rig.TempDir(t), Name: "a", ClusterID: clusterID}}
	path := filepath.Join(rig.TempDir(t), "leader.sock")
	listener, err := unixsock.Listen(path)
	expect.NoError(t, err)
	server := grpc.NewServer()
	pb.RegisterDispatcherServer(server, p)
	go func() { _ = server.Serve(listener) }()
	t.Cleanup(server.Stop)
	p.conn, err = unixsock.NewClient(path)
	expect.NoError(t, err)
	t.Cleanup(func() { p.conn.Close() })
	p.stop = runAgent(t, p.config, p.conn)
	return p
}

func (p *puppet) Session(stream pb.Dispatcher_SessionServer) error {
	s := &session{t: p.t, stream: stream, hangUp: make(chan struct{}), statuses: map[string]*pb.Status{}}
	select {
	case p.sessions <- s:
	case <-stream.Context().Done():
	}
	select {
	case <-s.hangUp:
	case <-stream.Context().Done():
	}
	return errors.New("hung up")
}

// accept returns the next session, once its opening report is in.
func (p *puppet) accept() (s *session) {
	p.t.Helper()
	select {
	case s = <-p.sessions:
	case <-time.After(expect.Patience):
		p.t.Fatal("the agent opened no session")
	}
	s.hello = s.next().GetHello()
	s.next()
	return s
}

// next returns nil once the agent has ended the session, which it does by itself if it hears nothing.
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

// refuses checks that the agent ends the session, and does not confirm the update.
func (s *session) refuses(update *pb.SetUpdate) {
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

// setOf returns a full set with one alloc of a job file.
func setOf(t *testing.T, at *pb.SetStamp, alloc, file string) *pb.SetUpdate {
	job, err := jobspec.Parse(&pb.Source{Filename: "job.hcl", Text: file})
	expect.NoError(t, err)
	return &pb.SetUpdate{
		Number: 1, Stamp: at,
		Versions: []*pb.AssignedVersion{{JobId: job.Spec.Name, Spec: job.Spec}},
		Put:      []*pb.Assignment{{Alloc: alloc, Placed: &pb.Placed{JobId: job.Spec.Name, Group: "app"}}},
	}
}

const idle = "exec sleep 900"

func TestOnlyASoundSetTouchesTasks(t *testing.T) {
	p, kept, unwanted := newPuppet(t), newTally(t), newTally(t)
	good := setOf(t, stamp(1, 100), "aa", kept.job("kept", "service", "", idle))
	other := func(at *pb.SetStamp, change func(*pb.SetUpdate)) *pb.SetUpdate {
		set := setOf(t, at, "bb", unwanted.job("unwanted", "service", "", idle))
		change(set)
		return set
	}
	asItIs := func(*pb.SetUpdate) {}
	s := p.accept()
	s.send(good)
	pid := s.await("aa", running).Tasks[0].Pid

	// After a gap the agent begins again, and tells all that it has.
	s.refuses(&pb.SetUpdate{Number: 3, Stamp: stamp(1, 101), Remove: []string{"aa"}})
	for _, bad := range []*pb.SetUpdate{
		other(stamp(1, 99), asItIs),
		other(stamp(0, 500), asItIs),
		other(&pb.SetStamp{Cluster: "theirs", Epoch: 1, Revision: 500}, asItIs),
		other(nil, asItIs),
		other(stamp(1, 500), func(u *pb.SetUpdate) { u.Number = 2 }),
		other(stamp(1, 500), func(u *pb.SetUpdate) { u.Versions = nil }),
		other(stamp(1, 500), func(u *pb.SetUpdate) { u.Put[0].Placed = nil }),
		other(stamp(1, 500), func(u *pb.SetUpdate) { u.Put[0].Alloc = "not an id" }),
	} {
		p.accept().refuses(bad)
	}
	s = p.accept()
	s.send(other(stamp(1, 500), func(u *pb.SetUpdate) { u.More = true }))
	close(s.hangUp)

	s = p.accept()
	if status := s.statuses["aa"]; len(s.hello.Kept) != 1 || !running(status) || status.Tasks[0].Pid != pid || !rig.Alive(int(pid)) {
		t.Fatalf("the agent holds %v, with %v; want only process %d", s.hello.Kept, s.statuses, pid)
	}
	if kept.starts() > 1 || unwanted.starts() > 0 {
		t.Errorf("the tasks started %d and %d times, want 1 and 0", kept.starts(), unwanted.starts())
	}

	// A restore sets revisions back. Its set comes in two chunks, and what it lacks runs on until it is dismissed.
	s.send(other(stamp(2, 5), func(u *pb.SetUpdate) { u.Put, u.More = nil, true }))
	s.send(other(stamp(2, 5), func(u *pb.SetUpdate) { u.Versions, u.Number = nil, 2 }))
	if s.await("bb", running); !rig.Alive(int(pid)) {
		t.Errorf("process %d did not outlive the restore", pid)
	}
	s.send(&pb.SetUpdate{Number: 3, Stamp: stamp(2, 6), Dismiss: []string{"aa"}})
	if s.await("aa", (*pb.Status).Ended); rig.Alive(int(pid)) {
		t.Errorf("process %d outlived its alloc", pid)
	}
}

func TestWorkThatStillWaitsForLeaveToStartIsNoOrphan(t *testing.T) {
	p := newPuppet(t)
	set, s := setOf(t, stamp(1, 1), "aa", newTally(t).job("once", "batch", "", idle)), p.accept()
	set.Put[0].Placed.Claim = true
	set.Put = append(set.Put, &pb.Assignment{Alloc: "bb", Placed: set.Put[0].Placed})
	s.send(set)
	s.await("aa", (*pb.Status).GetClaimed)
	s.await("bb", (*pb.Status).GetClaimed)
	s.send(&pb.SetUpdate{Number: 2, Stamp: stamp(1, 2), Put: []*pb.Assignment{{Alloc: "aa", Placed: set.Put[0].Placed, Claimed: true}}})
	s.await("aa", running)

	s.send(&pb.SetUpdate{Number: 3, Stamp: stamp(2, 1), Remove: []string{"aa", "bb"}})
	if status := s.await("bb", (*pb.Status).Ended); status.Started != nil {
		t.Errorf("it was started: %s", status)
	}
	close(s.hangUp)
	if orphans := p.accept().hello.Condition.Orphans; len(orphans) != 1 || orphans[0].Alloc != "aa" {
		t.Errorf("the orphans are %v, want only the one that runs", orphans)
	}
}

func TestWorkThatComesBackWhileItsFilesGoIsNotStartedAgain(t *testing.T) {
	const allocs = 500 // so that files are cleared several times while they come back
	p, done := newPuppet(t), newTally(t)
	set, s := setOf(t, stamp(1, 1), "", done.job("once", "batch", "", "true")), p.accept()
	placed := set.Put[0].Placed
	var ids []string
	for set.Put = nil; len(ids) < allocs; {
		ids = append(ids, fmt.Sprintf("%02x", len(ids)))
		set.Put = append(set.Put, &pb.Assignment{Alloc: ids[len(ids)-1], Placed: placed})
	}
	s.send(set)
	for _, id := range ids {
		if status := s.await(id, (*pb.Status).Ended); status.State != pb.Status_complete {
			t.Fatalf("alloc %s: %s", id, status)
		}
	}
	clear(s.statuses)

	s.send(&pb.SetUpdate{Number: 2, Stamp: stamp(1, 2), Forget: ids[:1]})
	for i, id := range ids {
		s.send(&pb.SetUpdate{
			Number: uint64(3 + i), Stamp: stamp(1, 3), Versions: set.Versions,
			Put: []*pb.Assignment{{Alloc: id, Placed: placed, Claimed: true}}, Forget: ids[i+1 : min(i+2, allocs)],
		})
	}
	for _, id := range ids {
		s.await(id, (*pb.Status).Ended)
	}
	if done.starts() != allocs {
		t.Errorf("%d allocs started %d times", allocs, done.starts())
	}
}

func TestARestartedAgentStillRefusesAnOlderSet(t *testing.T) {
	p := newPuppet(t)
	s := p.accept()
	s.send(&pb.SetUpdate{Number: 1, Stamp: stamp(0, 100)})
	if message := s.next(); message.GetApplied() != 1 {
		t.Fatalf("the agent answered with %s", message)
	}
	p.stop()
	runAgent(t, p.config, p.conn)
	p.accept().refuses(&pb.SetUpdate{Number: 1, Stamp: stamp(0, 99)})
}

func TestACrashLoopIsReportedAtABoundedRate(t *testing.T) {
	p, crashes := newPuppet(t), newTally(t)
	s, began := p.accept(), time.Now()
	s.send(setOf(t, stamp(0, 1), "aa", crashes.job("loop", "service", "restart {\nattempts = 1000\ndelay = \"0s\"\n}", "exit 1")))
	s.await("aa", func(s *pb.Status) bool { return len(s.GetTasks()) > 0 && s.Tasks[0].Restarts >= 30 })

	// A burst of ten, and then one in two seconds. Each crash is two changes.
	if allowed := 11 + int(time.Since(began)/(2*time.Second)); s.reported > allowed {
		t.Errorf("%d starts caused %d reports in %s, want at most %d", crashes.starts(), s.reported, time.Since(began), allowed)
	}
}
