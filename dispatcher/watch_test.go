package dispatcher

import (
	"context"
	"errors"
	"fmt"
	"testing"
	"time"

	"google.golang.org/grpc/metadata"

	"muster/internal/testing/expect"
	"muster/pb"
	"muster/store"
)

// onlooker is a node's end of Watch. It confirms a response only when the test says.
type onlooker struct {
	t      *testing.T
	stream pb.Dispatcher_WatchClient
	asked  uint64
}

func (l *leader) watch(node string) *onlooker {
	ctx, cancel := context.WithTimeout(metadata.AppendToOutgoingContext(l.t.Context(), "node", node, "node", node+"-id"), expect.Patience)
	l.t.Cleanup(cancel)
	stream, err := l.client.Watch(ctx)
	expect.NoError(l.t, err)
	return &onlooker{t: l.t, stream: stream}
}

func (o *onlooker) ask(q *pb.Query) *pb.Answer {
	o.asked++
	expect.NoError(o.t, o.stream.Send(&pb.WatchRequest{Add: map[uint64]*pb.Query{o.asked: q}}))
	defer o.confirm()
	return o.next()
}

func (o *onlooker) next() *pb.Answer {
	o.t.Helper()
	response, err := o.stream.Recv()
	expect.NoError(o.t, err)
	if len(response.Answers) != 1 {
		o.t.Fatalf("got %v, want one answer", response)
	}
	return response.Answers[0]
}

func (o *onlooker) confirm() { expect.NoError(o.t, o.stream.Send(&pb.WatchRequest{Applied: true})) }

// place returns the ids of a new job's allocs, all on the one node that takes work.
func (l *leader) place(job string, count int) (ids []string) {
	l.submit(job, "service", count)
	l.await("the allocs of "+job, func(s *store.State) bool {
		ids = nil
		for _, slot := range s.Job(keyOf(job)).Slots {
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
	a, ids, statuses := l.join("a", forever), l.place("web", 50), map[string]*pb.Status{}
	for _, id := range ids {
		statuses[id] = offering(80)
	}
	a.report(statuses, false)
	o := l.watch("a")
	if first := o.ask(&pb.Query{Kind: pb.Query_service, Name: "web-g"}); len(first.Instances) != 50 || first.Diff {
		t.Fatalf("the first answer has %d instances", len(first.Instances))
	}

	statuses[ids[0]].Cause = "nothing that discovery shows"
	a.report(statuses, false)
	a.report(map[string]*pb.Status{ids[1]: offering(81)}, false)
	if diff := o.next(); !diff.Diff || len(diff.Instances) != 1 || diff.Instances[0].Port != 81 {
		t.Errorf("after one change, got %v", diff)
	}
	o.confirm()

	l.change("web", func(c *store.Change) (pb.Receipt_Effect, error) { return c.StopJob() })
	for gone := 0; gone < 50; o.confirm() {
		gone += len(o.next().Gone)
	}
}

func TestAWithdrawalWaitsUntilEveryWatcherKnows(t *testing.T) {
	l := startLeader(t)
	a, id := l.join("a", forever), l.place("web", 1)[0]
	a.report(map[string]*pb.Status{id: offering(80)}, false)
	l.enrol("b")
	o := l.watch("b")
	o.ask(&pb.Query{Kind: pb.Query_service, Name: "web-g"})
	await := func(patience time.Duration) error {
		ctx, cancel := context.WithTimeout(t.Context(), patience)
		defer cancel()
		_, err := l.dispatcher.AwaitWithdrawal(ctx, &pb.Withdrawal{Alloc: id, Services: map[uint32]string{0: "web-g"}})
		return err
	}

	if err := await(0); !errors.Is(err, context.DeadlineExceeded) {
		t.Errorf("while the service is offered, got %v", err)
	}
	a.report(map[string]*pb.Status{id: {State: pb.Status_running}}, false)
	o.next()
	if err := await(0); !errors.Is(err, context.DeadlineExceeded) {
		t.Errorf("before the watcher has confirmed, got %v", err)
	}
	o.confirm()
	expect.NoError(t, await(expect.Patience))
}

func (l *leader) putVariable(namespace, path, value string, readers ...string) {
	key := store.VariableKey{Namespace: namespace, Path: path}
	sealed, err := secretKey.Seal(key.String(), map[string]string{"k": value})
	expect.NoError(l.t, err)
	_, err = l.PutVariable(l.t.Context(), key, store.Act{Time: time.Now()}, "", func(*pb.VariableRecord) (*pb.VariableRecord, error) {
		return &pb.VariableRecord{Sealed: sealed, Readers: readers}, nil
	})
	expect.NoError(l.t, err)
}

func TestVariablesGoOnlyToTheNodeOfALiveAllocThatMayReadThem(t *testing.T) {
	l := startLeader(t)
	a, id := l.join("a", forever), l.place("web", 1)[0]
	l.enrol("b")
	for _, path := range []string{"nomad/jobs/web", "nomad/jobs/web/g/t", "nomad/jobs/web2", "nomad/jobs", "closed"} {
		l.putVariable("default", path, "one")
	}
	l.putVariable("default", "open", "one", "api", "w*")
	l.putVariable("default", "others", "one", "api*")
	l.putVariable("elsewhere", "nomad/jobs/web/x", "one", "*")
	shown := func(answer *pb.Answer) (text string) {
		for _, v := range answer.Variables {
			text += fmt.Sprintf("%s=%s ", v.Path, v.Items["k"])
		}
		if answer.Refusal != "" {
			text += "refused"
		}
		return text
	}
	is := func(answer *pb.Answer, want string) {
		t.Helper()
		if got := shown(answer); got != want {
			t.Errorf("got %q, want %q", got, want)
		}
	}
	variable := func(path string) *pb.Query { return &pb.Query{Kind: pb.Query_variable, Name: path, Alloc: id} }

	is(l.watch("a").ask(&pb.Query{Kind: pb.Query_variables, Alloc: id}), "nomad/jobs/web= nomad/jobs/web/g/t= open= ")
	is(l.watch("b").ask(variable("open")), "refused")
	o := l.watch("a")
	for _, path := range []string{"nomad/jobs/web2", "nomad/jobs", "closed", "others", "nomad/jobs/web/x"} {
		is(o.ask(variable(path)), "")
	}
	is(o.ask(variable("nomad/jobs/web")), "nomad/jobs/web=one ")
	is(o.ask(variable("open")), "open=one ")

	l.putVariable("default", "open", "two", "web")
	is(o.next(), "open=two ")
	o.confirm()
	l.putVariable("default", "open", "three")
	is(o.next(), "")
	o.confirm()
	a.report(map[string]*pb.Status{id: {State: pb.Status_failed}}, false)
	l.putVariable("default", "nomad/jobs/web", "four")
	is(o.next(), "refused")
}
