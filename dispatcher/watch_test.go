package dispatcher

import (
	"context"
	"errors"
	"fmt"
	"testing"
	"time"

	"muster/internal/testing/expect"
	"muster/pb"
	"muster/store"
)

// testWatcher is a node's end of Watch. It acknowledges a response only when the test says.
type testWatcher struct {
	t      *testing.T
	stream pb.Dispatcher_WatchClient
	lastID uint64
}

func (l *testLeader) watch(node string) *testWatcher {
	ctx, _ := l.contextAs(node, node+"-id")
	stream, err := l.client.Watch(ctx)
	expect.NoError(l.t, err)
	return &testWatcher{t: l.t, stream: stream}
}

// subscribe adds a query, and returns and acknowledges its first answer.
func (w *testWatcher) subscribe(q *pb.Query) *pb.Answer {
	w.lastID++
	expect.NoError(w.t, w.stream.Send(&pb.WatchRequest{Add: map[uint64]*pb.Query{w.lastID: q}}))
	defer w.ack()
	return w.next()
}

// next returns the one answer of the next response.
func (w *testWatcher) next() *pb.Answer {
	w.t.Helper()
	response, err := w.stream.Recv()
	expect.NoError(w.t, err)
	if len(response.Answers) != 1 {
		w.t.Fatalf("got %v, want one answer", response)
	}
	return response.Answers[0]
}

func (w *testWatcher) ack() { expect.NoError(w.t, w.stream.Send(&pb.WatchRequest{Applied: true})) }

// place returns the ids of a new job's allocs, all on the one node that takes work.
func (l *testLeader) place(job string, count int) (ids []string) {
	l.submit(job, "service", count)
	l.await("the allocs of "+job, func(s *store.State) bool {
		ids = nil
		for _, slot := range s.Job(jobKey(job)).Slots {
			ids = append(ids, slot.Last().ID)
		}
		return len(ids) == count
	})
	return ids
}

func offering(port uint32) *pb.Status {
	return &pb.Status{State: pb.Status_running, Services: []*pb.Offer{{Address: "192.0.2.1", Port: port}}}
}

func TestAWatcherHearsOnlyOfWhatChanged(t *testing.T) {
	l := startLeader(t)
	a := l.join("a", noTimeout)
	ids := l.place("web", 50)
	statuses := map[string]*pb.Status{}
	for _, id := range ids {
		statuses[id] = offering(80)
	}
	a.report(statuses)
	w := l.watch("a")
	first := w.subscribe(&pb.Query{Kind: pb.Query_service, Name: "web-g"})
	if len(first.Instances) != 50 || first.Diff {
		t.Fatalf("the first answer has %d instances", len(first.Instances))
	}

	statuses[ids[0]].Cause = "nothing that discovery shows"
	a.report(statuses)
	a.report(map[string]*pb.Status{ids[1]: offering(81)})
	diff := w.next()
	if !diff.Diff || len(diff.Instances) != 1 || diff.Instances[0].Port != 81 {
		t.Errorf("after one change, got %v", diff)
	}
	w.ack()

	l.changeJob("web", (*store.Change).StopJob)
	gone := 0
	for gone < 50 {
		gone += len(w.next().Gone)
		w.ack()
	}
}

func TestAWithdrawalWaitsUntilEveryWatcherKnows(t *testing.T) {
	l := startLeader(t)
	a := l.join("a", noTimeout)
	id := l.place("web", 1)[0]
	a.report(map[string]*pb.Status{id: offering(80)})
	l.enroll("b")
	w := l.watch("b")
	w.subscribe(&pb.Query{Kind: pb.Query_service, Name: "web-g"})
	await := func(timeout time.Duration) error {
		ctx, cancel := context.WithTimeout(t.Context(), timeout)
		defer cancel()
		_, err := l.dispatcher.AwaitWithdrawal(ctx, &pb.Withdrawal{Alloc: id, Services: map[uint32]string{0: "web-g"}})
		return err
	}

	if err := await(0); !errors.Is(err, context.DeadlineExceeded) {
		t.Errorf("while the service is offered, got %v", err)
	}
	a.report(map[string]*pb.Status{id: {State: pb.Status_running}})
	w.next()
	if err := await(0); !errors.Is(err, context.DeadlineExceeded) {
		t.Errorf("before the watcher has acknowledged, got %v", err)
	}
	w.ack()
	expect.NoError(t, await(expect.Timeout))
}

func (l *testLeader) putVariable(namespace, path, value string, readers ...string) {
	key := store.VariableKey{Namespace: namespace, Path: path}
	sealed, err := testSecretKey.Seal(key.String(), map[string]string{"k": value})
	expect.NoError(l.t, err)
	edit := func(*store.State, []store.VariableVersion) (store.VariableWrite, error) {
		return store.VariableWrite{Record: &pb.VariableRecord{Sealed: sealed, Readers: readers}}, nil
	}
	_, err = l.PutVariable(l.t.Context(), key, store.Attribution{Time: time.Now()}, "", edit)
	expect.NoError(l.t, err)
}

func TestVariablesGoOnlyToTheNodeOfALiveAllocThatMayReadThem(t *testing.T) {
	l := startLeader(t)
	a := l.join("a", noTimeout)
	id := l.place("web", 1)[0]
	l.enroll("b")
	for _, path := range []string{"nomad/jobs/web", "nomad/jobs/web/g/t", "nomad/jobs/web2", "nomad/jobs", "closed"} {
		l.putVariable("default", path, "one")
	}
	l.putVariable("default", "open", "one", "api", "w*")
	l.putVariable("default", "others", "one", "api*")
	l.putVariable("elsewhere", "nomad/jobs/web/x", "one", "*")

	describe := func(answer *pb.Answer) (text string) {
		for _, v := range answer.Variables {
			text += fmt.Sprintf("%s=%s ", v.Path, v.Items["k"])
		}
		if answer.Refusal != "" {
			text += "refused"
		}
		return text
	}
	expectAnswer := func(answer *pb.Answer, want string) {
		t.Helper()
		if got := describe(answer); got != want {
			t.Errorf("got %q, want %q", got, want)
		}
	}
	variable := func(path string) *pb.Query { return &pb.Query{Kind: pb.Query_variable, Name: path, Alloc: id} }

	list := &pb.Query{Kind: pb.Query_variables, Alloc: id}
	expectAnswer(l.watch("a").subscribe(list), "nomad/jobs/web= nomad/jobs/web/g/t= open= ")
	expectAnswer(l.watch("b").subscribe(variable("open")), "refused")
	w := l.watch("a")
	for _, path := range []string{"nomad/jobs/web2", "nomad/jobs", "closed", "others", "nomad/jobs/web/x"} {
		expectAnswer(w.subscribe(variable(path)), "")
	}
	expectAnswer(w.subscribe(variable("nomad/jobs/web")), "nomad/jobs/web=one ")
	expectAnswer(w.subscribe(variable("open")), "open=one ")

	l.putVariable("default", "open", "two", "web")
	expectAnswer(w.next(), "open=two ")
	w.ack()
	l.putVariable("default", "open", "three")
	expectAnswer(w.next(), "")
	w.ack()
	a.report(map[string]*pb.Status{id: {State: pb.Status_failed}})
	l.putVariable("default", "nomad/jobs/web", "four")
	expectAnswer(w.next(), "refused")
}
