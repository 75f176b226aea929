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

func says(alloc string, state pb.Status_State) map[string]*pb.Status {
	return map[string]*pb.Status{alloc: {State: state}}
}

func TestTheStreamIsADiffOfTheSetAndANewSessionRepairsIt(t *testing.T) {
	l := startLeader(t)
	a := l.join("a", forever)

	l.submit("probe", "system", 1)
	first := a.apply()[0]
	if first.Number != 2 || len(first.Put) != 1 || len(first.Versions) != 1 {
		t.Fatalf("a new alloc came as %v", first)
	}
	probe := first.Put[0].Alloc
	a.report(says(probe, pb.Status_running), false)

	l.submit("web", "service", 1)
	second := a.apply()[0]
	if second.Number != 3 || len(second.Put) != 1 || len(second.Versions) != 1 || second.Versions[0].JobId != "web-id" {
		t.Fatalf("a report and a second alloc came as %v", second)
	}
	web := second.Put[0].Alloc

	l.change("probe", (*store.Change).StopJob)
	if missed := a.take()[0]; len(missed.Put) != 1 || !missed.Put[0].Stop || len(missed.Versions) > 0 {
		t.Fatalf("a stop came as %v", missed)
	}
	again := l.dial("a", "a-id", forever, probe, web, "collected")
	again.report(nil, false)
	full, stops := again.apply()[0], map[string]bool{}
	for _, put := range full.Put {
		stops[put.Alloc] = put.Stop
	}
	if full.Number != 1 || !maps.Equal(stops, map[string]bool{probe: true, web: false}) || len(full.Versions) != 2 || !slices.Equal(full.Forget, []string{"collected"}) {
		t.Fatalf("a new session began with %v", full)
	}
	expect.Contains(t, a.end().Error(), errSuperseded.Error())

	again.report(says(probe, pb.Status_stopped), false)
	if last := again.apply()[0]; !slices.Equal(last.Remove, []string{probe}) || len(last.Put) > 0 {
		t.Errorf("an alloc's end came as %v", last)
	}
}

func TestWhatIsNotAcknowledgedIsTakenBackAndPlacedElsewhere(t *testing.T) {
	l := startLeader(t)
	a := l.join("a", 3*time.Second)
	l.submit("web", "service", 1)
	unheard := a.take()[0].Put[0].Alloc

	if put := l.join("b", forever).apply()[0].Put; len(put) != 1 || put[0].Placed.Attempt != 2 {
		t.Errorf("the other node was given %v", put)
	}
	expect.Contains(t, a.end().Error(), "assignments were not acknowledged within 3s")
	l.View(func(s *store.State) {
		alloc := s.Alloc(unheard)
		if expect.Contains(t, alloc.Cause(), "node a did not acknowledge it in time"); alloc.State() != pb.Alloc_lost || s.Node("a").Online {
			t.Errorf("the alloc is %s, and its node may be offered more: %t", alloc.State(), s.Node("a").Online)
		}
	})
}

func TestAFullSetComesInChunksAndLeavesOutHistory(t *testing.T) {
	const count, finished = 2000, 500
	l := startLeader(t)
	a := l.join("a", forever)
	l.submit("many", "batch", count)
	live, results := store.Set[string]{}, map[string]*pb.Status{}
	for len(live)+len(results) < count {
		for _, chunk := range a.apply() {
			for _, put := range chunk.Put {
				if len(results) < finished {
					results[put.Alloc] = &pb.Status{State: pb.Status_complete, Claimed: true}
				} else {
					live.Add(put.Alloc)
				}
			}
		}
	}
	a.report(results, false)
	a.hangUp()

	a = l.dial("a", "a-id", forever, slices.Collect(maps.Keys(results))...)
	a.report(nil, false)
	chunks, sent, versions := a.apply(), store.Set[string]{}, 0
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
	web := a.apply()[0].Put[0].Alloc
	a.report(says(web, pb.Status_running), false)
	a.hangUp()
	l.await("the alloc to be unknown", func(s *store.State) bool { return s.Alloc(web).State() == pb.Alloc_unknown })

	a = l.dial("a", "a-id", forever, web)
	a.beat(1)
	for range 10 { // each round is a chance for the leader to get ahead of itself
		a.report(map[string]*pb.Status{web: {State: pb.Status_running, Cause: "fresh word"}}, true)
	}
	if state := l.record("a").State; len(a.updates) > 0 || a.leases > 0 || state != pb.NodeRecord_disconnected || l.status(web).Cause != "fresh word" {
		t.Fatalf("amid its reports the node is %s, with %d updates and %d leases, and its alloc has %v", state, len(a.updates), a.leases, l.status(web))
	}

	a.report(nil, false)
	if put := a.apply()[0].Put; len(put) != 1 || put[0].Alloc != web || put[0].Stop {
		t.Errorf("the node came back to %v", put)
	}
	for a.leases == 0 {
		a.receive()
	}
	l.await("the original to be the only alloc", func(s *store.State) bool {
		return s.Node("a").Online && s.Alloc(web).State() == pb.Alloc_running && s.Job(keyOf("web")).Live() == 1
	})
}

func TestANodeSpeaksOnlyForItself(t *testing.T) {
	l := startLeader(t)
	a := l.join("a", forever)
	l.submit("web", "service", 1)
	web := a.apply()[0].Put[0].Alloc

	l.join("b", forever).report(map[string]*pb.Status{web: {State: pb.Status_failed}, "none": {State: pb.Status_running}}, false)
	if got := l.status(web); got != nil {
		t.Errorf("another node gave the alloc the status %v", got)
	}
	for name, id := range map[string]string{"a": "b-id", "stranger": "stranger-id"} {
		if err := l.dial(name, id, forever).end(); status.Code(err) != codes.PermissionDenied {
			t.Errorf("a session as %s with the id %s gave %v", name, id, err)
		}
	}
	if a.report(says(web, pb.Status_running), false); l.status(web).GetState() != pb.Status_running {
		t.Errorf("its own node left the alloc with the status %v", l.status(web))
	}

	expect.NoError(t, l.RemoveNode(t.Context(), "a", store.Act{}, store.Removal{Force: true}, "", nil))
	expect.Contains(t, a.end().Error(), errRemoved.Error())
}

func TestANodeThatSaysGoodbyeHasLongerToComeBack(t *testing.T) {
	l := startLeader(t)
	polite, abrupt := l.join("polite", 2*time.Second), l.join("abrupt", 3*time.Second)
	began := time.Now().Truncate(time.Millisecond)
	polite.send(&pb.AgentMessage{Message: &pb.AgentMessage_Goodbye{Goodbye: &pb.Goodbye{}}})
	if err := polite.end(); !errors.Is(err, io.EOF) {
		t.Fatalf("a goodbye gave %v", err)
	}
	abrupt.hangUp()

	l.await("the abrupt node to time out", func(s *store.State) bool { return !s.Node("abrupt").Ready() })
	l.View(func(s *store.State) {
		if n := s.Node("polite"); time.Since(began) < awayGrace && (!n.Ready() || n.Online || pb.AsTime(n.Record.AwayUntil).Sub(began) < awayGrace) {
			t.Errorf("the node that said goodbye has the record %v, and is offered work: %t", n.Record, n.Online)
		}
	})

	polite = l.dial("polite", "polite-id", forever)
	polite.report(nil, false)
	if polite.apply(); l.record("polite").AwayUntil != nil {
		t.Error("the grace outlasts the node's return")
	}
}
