package nodeagent_test

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"testing"
	"time"

	"muster/internal/testing/expect"
	"muster/internal/testing/rig"
	"muster/pb"
)

const idleScript = "exec sleep 900"

func TestOnlyAValidSetTouchesTasks(t *testing.T) {
	leader := newLeaderWithAgent(t)
	kept, unwanted := newStartCounter(t), newStartCounter(t)
	otherSet := func(at *pb.SetStamp, change func(*pb.SetUpdate)) *pb.SetUpdate {
		set := setOf(t, at, "bb", unwanted.job("unwanted", "service", "", idleScript))
		change(set)
		return set
	}
	unchanged := func(*pb.SetUpdate) {}

	s := leader.accept()
	s.send(setOf(t, stamp(1, 100), "aa", kept.job("kept", "service", "", idleScript)))
	pid := s.await("aa", running).Tasks[0].Pid

	// A gap in the numbers ends the session, and so does each of these sets.
	s.expectRefusal(&pb.SetUpdate{Number: 3, Stamp: stamp(1, 101), Remove: []string{"aa"}})
	for _, bad := range []*pb.SetUpdate{
		otherSet(stamp(1, 99), unchanged),
		otherSet(stamp(0, 500), unchanged),
		otherSet(&pb.SetStamp{Cluster: "theirs", Epoch: 1, Revision: 500}, unchanged),
		otherSet(nil, unchanged),
		otherSet(stamp(1, 500), func(u *pb.SetUpdate) { u.Number = 2 }),
		otherSet(stamp(1, 500), func(u *pb.SetUpdate) { u.Versions = nil }),
		otherSet(stamp(1, 500), func(u *pb.SetUpdate) { u.Put[0].Placed = nil }),
		otherSet(stamp(1, 500), func(u *pb.SetUpdate) { u.Put[0].Alloc = "not an id" }),
	} {
		leader.accept().expectRefusal(bad)
	}

	// A set whose last chunk never comes is not applied.
	s = leader.accept()
	s.send(otherSet(stamp(1, 500), func(u *pb.SetUpdate) { u.More = true }))
	close(s.hangUp)

	s = leader.accept()
	status := s.statuses["aa"]
	if len(s.hello.Kept) != 1 || !running(status) || status.Tasks[0].Pid != pid || !rig.Alive(int(pid)) {
		t.Fatalf("the agent holds %v, with %v; want only process %d", s.hello.Kept, s.statuses, pid)
	}
	if kept.starts() > 1 || unwanted.starts() > 0 {
		t.Errorf("the tasks started %d and %d times, want 1 and 0", kept.starts(), unwanted.starts())
	}

	// A restore sets revisions back. Its set comes in two chunks, and what it lacks runs on until it is dismissed.
	s.send(otherSet(stamp(2, 5), func(u *pb.SetUpdate) {
		u.Put = nil
		u.More = true
	}))
	s.send(otherSet(stamp(2, 5), func(u *pb.SetUpdate) {
		u.Versions = nil
		u.Number = 2
	}))
	s.await("bb", running)
	if !rig.Alive(int(pid)) {
		t.Errorf("process %d did not outlive the restore", pid)
	}

	s.send(&pb.SetUpdate{Number: 3, Stamp: stamp(2, 6), Dismiss: []string{"aa"}})
	s.await("aa", (*pb.Status).Ended)
	if rig.Alive(int(pid)) {
		t.Errorf("process %d outlived its alloc", pid)
	}
}

func TestWorkThatStillWaitsForItsClaimIsNoOrphan(t *testing.T) {
	leader := newLeaderWithAgent(t)
	set := setOf(t, stamp(1, 1), "aa", newStartCounter(t).job("once", "batch", "", idleScript))
	placed := set.Put[0].Placed
	placed.Claim = true
	set.Put = append(set.Put, &pb.Assignment{Alloc: "bb", Placed: placed})

	s := leader.accept()
	s.send(set)
	s.await("aa", (*pb.Status).GetClaimed)
	s.await("bb", (*pb.Status).GetClaimed)
	s.send(&pb.SetUpdate{Number: 2, Stamp: stamp(1, 2), Put: []*pb.Assignment{{Alloc: "aa", Placed: placed, Claimed: true}}})
	s.await("aa", running)

	s.send(&pb.SetUpdate{Number: 3, Stamp: stamp(2, 1), Remove: []string{"aa", "bb"}})
	if status := s.await("bb", (*pb.Status).Ended); status.Started != nil {
		t.Errorf("it was started: %s", status)
	}
	close(s.hangUp)
	if orphans := leader.accept().hello.Condition.Orphans; len(orphans) != 1 || orphans[0].Alloc != "aa" {
		t.Errorf("the orphans are %v, want only the one that runs", orphans)
	}
}

func TestWorkThatComesBackWhileItsFilesGoIsNotStartedAgain(t *testing.T) {
	const allocs = 500 // so that the collector makes several passes while they come back
	leader := newLeaderWithAgent(t)
	counter := newStartCounter(t)
	set := setOf(t, stamp(1, 1), "", counter.job("once", "batch", "", "true"))
	placed := set.Put[0].Placed
	set.Put = nil
	var ids []string
	for i := range allocs {
		id := fmt.Sprintf("%02x", i)
		ids = append(ids, id)
		set.Put = append(set.Put, &pb.Assignment{Alloc: id, Placed: placed})
	}

	s := leader.accept()
	s.send(set)
	for _, id := range ids {
		if status := s.await(id, (*pb.Status).Ended); status.State != pb.Status_complete {
			t.Fatalf("alloc %s: %s", id, status)
		}
	}
	clear(s.statuses)

	// Each update brings back the alloc that the one before had the agent forget.
	s.send(&pb.SetUpdate{Number: 2, Stamp: stamp(1, 2), Forget: ids[:1]})
	for i, id := range ids {
		s.send(&pb.SetUpdate{
			Number:   uint64(3 + i),
			Stamp:    stamp(1, 3),
			Versions: set.Versions,
			Put:      []*pb.Assignment{{Alloc: id, Placed: placed, Claimed: true}},
			Forget:   ids[i+1 : min(i+2, allocs)],
		})
	}
	for _, id := range ids {
		s.await(id, (*pb.Status).Ended)
	}
	if counter.starts() != allocs {
		t.Errorf("%d allocs started %d times", allocs, counter.starts())
	}
}

func TestARestartedAgentStillRefusesAnOlderSet(t *testing.T) {
	leader := newFakeLeader(t)
	stop := runAgent(t, leader.config, leader.conn)
	s := leader.accept()
	s.send(&pb.SetUpdate{Number: 1, Stamp: stamp(0, 100)})
	if message := s.next(); message.GetApplied() != 1 {
		t.Fatalf("the agent answered with %s", message)
	}

	stop()
	runAgent(t, leader.config, leader.conn)
	leader.accept().expectRefusal(&pb.SetUpdate{Number: 1, Stamp: stamp(0, 99)})
}

func TestACrashLoopIsReportedAtABoundedRate(t *testing.T) {
	leader := newLeaderWithAgent(t)
	crashes := newStartCounter(t)
	s := leader.accept()
	began := time.Now()
	s.send(setOf(t, stamp(0, 1), "aa", crashes.job("loop", "service", "restart {\nattempts = 1000\ndelay = \"0s\"\n}", "exit 1")))
	s.await("aa", func(s *pb.Status) bool { return len(s.GetTasks()) > 0 && s.Tasks[0].Restarts >= 30 })

	// The agent may send a burst of ten, and then one in two seconds. Each crash is two changes.
	if allowed := 11 + int(time.Since(began)/(2*time.Second)); s.reported > allowed {
		t.Errorf("%d starts caused %d reports in %s, want at most %d", crashes.starts(), s.reported, time.Since(began), allowed)
	}
}

func TestARestartedAgentRemovesTheSecretsThatTheLastOneLeft(t *testing.T) {
	leader := newFakeLeader(t)
	stop := runAgent(t, leader.config, leader.conn)
	s := leader.accept()
	s.send(setOf(t, stamp(1, 1), "aa", newStartCounter(t).job("once", "batch", "", "true")))
	task := s.await("aa", (*pb.Status).Ended).Tasks[0].Name
	stop()

	// This is how the directory is if the agent dies just after it has recorded the end.
	own := filepath.Join(leader.config.DataDir, "allocs", "aa", task)
	_, err := os.Stat(filepath.Join(own, "local"))
	expect.NoError(t, err)
	expect.NoError(t, os.MkdirAll(filepath.Join(own, "secrets"), 0o700))
	expect.NoError(t, os.WriteFile(filepath.Join(own, "secrets", "key"), []byte("hunter2"), 0o600))

	runAgent(t, leader.config, leader.conn)
	leader.accept()
	if _, err := os.Stat(filepath.Join(own, "secrets")); !errors.Is(err, os.ErrNotExist) {
		t.Errorf("the secrets are still there: %v", err)
	}
}
