package dispatcher

import (
	"errors"
	"io"
	"maps"
	"slices"
	"testing"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"muster/internal/testing/expect"
	"muster/pb"
	"muster/store"
)

// inState returns the statuses of a report about one alloc.
func inState(alloc string, state pb.Status_State) map[string]*pb.Status {
	return map[string]*pb.Status{alloc: {State: state}}
}

func TestTheStreamIsADiffOfTheSetAndANewSessionRepairsIt(t *testing.T) {
	l := startLeader(t)
	a := l.join("a", noTimeout)

	l.submit("probe", "system", 1)
	first := a.applyUpdate()[0]
	if first.Number != 2 || len(first.Put) != 1 || len(first.Versions) != 1 {
		t.Fatalf("a new alloc came as %v", first)
	}
	probe := first.Put[0].Alloc
	a.report(inState(probe, pb.Status_running))

	l.submit("web", "service", 1)
	second := a.applyUpdate()[0]
	if second.Number != 3 || len(second.Put) != 1 || len(second.Versions) != 1 || second.Versions[0].JobId != "web-id" {
		t.Fatalf("a report and a second alloc came as %v", second)
	}
	web := second.Put[0].Alloc

	l.changeJob("probe", (*store.Change).StopJob)
	missed := a.nextUpdate()[0]
	if len(missed.Put) != 1 || !missed.Put[0].Stop || len(missed.Versions) > 0 {
		t.Fatalf("a stop came as %v", missed)
	}

	again := l.dial("a", "a-id", noTimeout, probe, web, "collected")
	again.report(nil)
	full := again.applyUpdate()[0]
	stops := map[string]bool{}
	for _, put := range full.Put {
		stops[put.Alloc] = put.Stop
	}
	hasBoth := maps.Equal(stops, map[string]bool{probe: true, web: false})
	if full.Number != 1 || !hasBoth || len(full.Versions) != 2 || !slices.Equal(full.Forget, []string{"collected"}) {
		t.Fatalf("a new session began with %v", full)
	}
	expect.Contains(t, a.awaitEnd().Error(), errSuperseded.Error())

	again.report(inState(probe, pb.Status_stopped))
	last := again.applyUpdate()[0]
	if !slices.Equal(last.Remove, []string{probe}) || len(last.Put) > 0 {
		t.Errorf("an alloc's end came as %v", last)
	}
}

func TestWhatIsNotAcknowledgedIsTakenBackAndPlacedElsewhere(t *testing.T) {
	l := startLeader(t)
	a := l.join("a", 3*time.Second)
	l.submit("web", "service", 1)
	unacked := a.nextUpdate()[0].Put[0].Alloc

	b := l.join("b", noTimeout)
	put := b.applyUpdate()[0].Put
	if len(put) != 1 || put[0].Placed.Attempt != 2 {
		t.Errorf("the other node was given %v", put)
	}
	expect.Contains(t, a.awaitEnd().Error(), "assignments were not acknowledged within 3s")
	l.View(func(s *store.State) {
		alloc := s.Alloc(unacked)
		expect.Contains(t, alloc.Cause(), "node a did not acknowledge it in time")
		if alloc.State() != pb.Alloc_lost || s.Node("a").Online {
			t.Errorf("the alloc is %s, and its node may be offered more: %t", alloc.State(), s.Node("a").Online)
		}
	})
}

func TestAFullSetComesInChunksAndLeavesOutHistory(t *testing.T) {
	const count, finished = 2000, 500
	l := startLeader(t)
	a := l.join("a", noTimeout)
	l.submit("many", "batch", count)

	live := store.Set[string]{}
	results := map[string]*pb.Status{}
	for len(live)+len(results) < count {
		for _, chunk := range a.applyUpdate() {
			for _, put := range chunk.Put {
				if len(results) < finished {
					results[put.Alloc] = &pb.Status{State: pb.Status_complete, Claimed: true}
				} else {
					live.Add(put.Alloc)
				}
			}
		}
	}
	a.report(results)
	a.hangUp()

	a = l.dial("a", "a-id", noTimeout, slices.Collect(maps.Keys(results))...)
	a.report(nil)
	chunks := a.applyUpdate()
	sent := store.Set[string]{}
	versions := 0
	for i, chunk := range chunks {
		if size := proto.Size(chunk); chunk.Number != uint64(i+1) || size > chunkBytes*5/4 {
			t.Errorf("chunk %d has the number %d and %d bytes", i+1, chunk.Number, size)
		}
		versions += len(chunk.Versions)
		for _, put := range chunk.Put {
			sent.Add(put.Alloc)
		}
	}
	if len(chunks) < 2 || versions != 1 || !maps.Equal(sent, live) {
		t.Errorf("%d chunks held %d versions and %d allocs, of which %d are live", len(chunks), versions, len(sent), len(live))
	}
}

func TestAReturningNodeReportsBeforeItGetsWorkOrALease(t *testing.T) {
	l := startLeader(t)
	a := l.join("a", 3*time.Second)
	l.submit("web", "service", 1)
	web := a.applyUpdate()[0].Put[0].Alloc
	a.report(inState(web, pb.Status_running))
	a.hangUp()
	l.await("the alloc to be unknown", func(s *store.State) bool { return s.Alloc(web).State() == pb.Alloc_unknown })

	a = l.dial("a", "a-id", noTimeout, web)
	a.sendHeartbeat(&pb.Heartbeat{Lease: 1})
	for range 10 { // Each round is a chance for the leader to send something too early.
		a.commit(&pb.Report{Statuses: map[string]*pb.Status{web: {State: pb.Status_running, Cause: "fresh"}}, More: true})
	}
	state := l.nodeRecord("a").State
	if len(a.chunks) > 0 || a.leases > 0 || state != pb.NodeRecord_disconnected || l.allocStatus(web).Cause != "fresh" {
		t.Fatalf("amid its reports the node is %s, with %d updates and %d leases, and its alloc has %v",
			state, len(a.chunks), a.leases, l.allocStatus(web))
	}

	a.report(nil)
	put := a.applyUpdate()[0].Put
	if len(put) != 1 || put[0].Alloc != web || put[0].Stop {
		t.Errorf("the node came back to %v", put)
	}
	for a.leases == 0 {
		a.receive()
	}
	l.await("the original to be the only alloc", func(s *store.State) bool {
		return s.Node("a").Online && s.Alloc(web).State() == pb.Alloc_running && s.Job(jobKey("web")).LiveCount() == 1
	})
}

func TestANodeSpeaksOnlyForItself(t *testing.T) {
	l := startLeader(t)
	a := l.join("a", noTimeout)
	l.submit("web", "service", 1)
	web := a.applyUpdate()[0].Put[0].Alloc

	b := l.join("b", noTimeout)
	b.report(map[string]*pb.Status{web: {State: pb.Status_failed}, "none": {State: pb.Status_running}})
	if got := l.allocStatus(web); got != nil {
		t.Errorf("another node gave the alloc the status %v", got)
	}
	for name, id := range map[string]string{"a": "b-id", "stranger": "stranger-id"} {
		err := l.dial(name, id, noTimeout).awaitEnd()
		if status.Code(err) != codes.PermissionDenied {
			t.Errorf("a session as %s with the id %s gave %v", name, id, err)
		}
	}
	a.report(inState(web, pb.Status_running))
	if l.allocStatus(web).GetState() != pb.Status_running {
		t.Errorf("its own node left the alloc with the status %v", l.allocStatus(web))
	}

	expect.NoError(t, l.RemoveNode(t.Context(), "a", store.Attribution{}, store.RemovalOptions{Force: true}, "", nil))
	expect.Contains(t, a.awaitEnd().Error(), errRemoved.Error())
}

func TestANodeThatSaysGoodbyeHasLongerToComeBack(t *testing.T) {
	l := startLeader(t)
	polite := l.join("polite", 2*time.Second)
	abrupt := l.join("abrupt", 3*time.Second)
	began := time.Now().Truncate(time.Millisecond)
	polite.send(&pb.AgentMessage{Message: &pb.AgentMessage_Goodbye{Goodbye: &pb.Goodbye{}}})
	if err := polite.awaitEnd(); !errors.Is(err, io.EOF) {
		t.Fatalf("a goodbye gave %v", err)
	}
	abrupt.hangUp()

	l.await("the abrupt node to time out", func(s *store.State) bool { return !s.Node("abrupt").Ready() })
	l.View(func(s *store.State) {
		n := s.Node("polite")
		awaited := n.Ready() && !n.Online && pb.AsTime(n.Record.AwayUntil).Sub(began) >= awayTimeout
		if time.Since(began) < awayTimeout && !awaited {
			t.Errorf("the node that said goodbye has the record %v, and is offered work: %t", n.Record, n.Online)
		}
	})

	polite = l.dial("polite", "polite-id", noTimeout)
	polite.report(nil)
	polite.applyUpdate()
	if l.nodeRecord("polite").AwayUntil != nil {
		t.Error("the node still counts as away after its return")
	}
}
