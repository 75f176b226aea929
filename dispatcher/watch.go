package dispatcher

import (
	"context"
	"errors"
	"slices"
	"strings"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"muster/internal/auth/caller"
	"muster/internal/base/loop"
	"muster/internal/discovery"
	"muster/pb"
	"muster/store"
)

// maxSubscriptions bounds what one node may watch.
const maxSubscriptions = 100_000

// watcher is one node's stream of queries. One response is in flight at a time,
// and the next takes all that has piled up, so a slow node holds nothing up.
type watcher struct {
	*hub
	node caller.Caller
	wake chan struct{}

	subscriptions map[uint64]*subscription // nil once the stream has ended
	owed          store.Set[*subscription]
	inFlight      map[*subscription]uint64 // with the changes that its answer covers
}

type subscription struct {
	watcher *watcher
	id      uint64
	key     topicKey
	alloc   string
	topic   *topic
	heard   uint64
	// instances holds the ids that have changed since the last answer. It is nil until the first.
	instances store.Set[string]
}

// Watch implements pb.DispatcherServer.
func (d *Dispatcher) Watch(stream pb.Dispatcher_WatchServer) error {
	ctx, end := context.WithCancelCause(stream.Context())
	defer end(nil)
	defer context.AfterFunc(d.store.Term(), func() { end(store.ErrDeposed) })()
	w := &watcher{
		hub: d.hub, node: caller.Of(ctx), wake: make(chan struct{}, 1),
		subscriptions: map[uint64]*subscription{}, owed: store.Set[*subscription]{}, inFlight: map[*subscription]uint64{},
	}
	defer w.close()
	// These two may be blocked in the stream, which only our return closes.
	go func() { end(w.receive(stream)) }()
	go func() { end(w.send(ctx, stream)) }()
	<-ctx.Done()
	return status.Error(codes.Unavailable, context.Cause(ctx).Error())
}

func (w *watcher) owe(s *subscription) {
	w.owed.Add(s)
	loop.Poke(w.wake)
}

func (w *watcher) close() {
	w.mu.Lock()
	defer w.mu.Unlock()
	for _, s := range w.subscriptions {
		w.unsubscribe(s)
	}
	w.subscriptions = nil
}

// enrolled reports whether the cluster has the node under this certificate.
func (w *watcher) enrolled(state *store.State) bool {
	n := state.Node(w.node.Node)
	return n != nil && n.Record.Id == w.node.NodeID
}

func (w *watcher) receive(stream pb.Dispatcher_WatchServer) error {
	for {
		req, err := stream.Recv()
		if err == nil {
			err = w.take(req)
		}
		if err != nil {
			return err
		}
	}
}

func (w *watcher) take(req *pb.WatchRequest) error {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.subscriptions == nil {
		return nil
	}
	if req.Applied {
		for s, changes := range w.inFlight {
			if w.subscriptions[s.id] == s {
				s.topic.heard[changes]++
				s.topic.release(s.heard)
				s.heard = changes
			}
		}
		clear(w.inFlight)
		loop.Poke(w.wake)
	}
	for _, id := range req.Drop {
		if s := w.subscriptions[id]; s != nil {
			w.unsubscribe(s)
		}
	}
	if len(req.Add) == 0 {
		return nil
	} else if err := w.use(); err != nil {
		return err
	}
	for id, q := range req.Add {
		if w.subscriptions[id] != nil || len(w.subscriptions) == maxSubscriptions {
			return errors.New("the node has too many queries, or two with one number")
		}
		s := &subscription{watcher: w, id: id, key: topicKey{kind: q.Kind, name: q.Name}, alloc: q.Alloc}
		w.store.View(func(state *store.State) {
			if a := state.Alloc(q.Alloc); a != nil {
				s.key.namespace = a.Job.Key.Namespace
			}
		})
		w.subscriptions[id] = s
		w.subscribe(s)
	}
	return nil
}

func (w *watcher) send(ctx context.Context, stream pb.Dispatcher_WatchServer) error {
	for {
		select {
		case <-w.wake:
		case <-ctx.Done():
			return nil
		}
		answers, err := w.answers()
		if len(answers) > 0 {
			err = stream.Send(&pb.WatchResponse{Answers: answers})
		}
		if err != nil {
			return err
		}
	}
}

func (w *watcher) answers() (answers []*pb.Answer, err error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if len(w.inFlight) > 0 || len(w.owed) == 0 {
		return nil, nil
	} else if err := w.use(); err != nil {
		return nil, err
	}
	w.store.View(func(state *store.State) {
		if !w.enrolled(state) {
			err = errRemoved
			return
		}
		for s := range w.owed {
			answer := w.answer(state, s)
			answer.Query, w.inFlight[s] = s.id, s.topic.changes
			answers = append(answers, answer)
		}
	})
	clear(w.owed)
	return answers, err
}

func (w *watcher) answer(state *store.State, s *subscription) *pb.Answer {
	switch s.key.kind {
	case pb.Query_service:
		answer := &pb.Answer{Diff: s.instances != nil}
		if !answer.Diff {
			answer.Instances = w.catalog.Instances(s.key.name)
		}
		for id := range s.instances {
			if i := w.catalog.Instance(s.key.name, id); i != nil {
				answer.Instances = append(answer.Instances, i)
			} else {
				answer.Gone = append(answer.Gone, id)
			}
		}
		s.instances = store.Set[string]{}
		return answer
	case pb.Query_services:
		answer := &pb.Answer{Services: w.catalog.Services()}
		for _, service := range answer.Services {
			service.Instances, service.Healthy = 0, 0
		}
		return answer
	case pb.Query_variable, pb.Query_variables:
		return w.variables(state, s)
	}
	return &pb.Answer{Refusal: "the leader does not know this kind of query; it may be an older muster"}
}

// AwaitWithdrawal implements pb.DispatcherServer.
func (d *Dispatcher) AwaitWithdrawal(ctx context.Context, req *pb.Withdrawal) (*pb.Withdrawn, error) {
	err := d.store.Await(ctx, func(state *store.State) bool {
		a := state.Alloc(req.Alloc)
		return a == nil || !slices.ContainsFunc(discovery.Offers(a), func(o *pb.Offer) bool { return req.Services[o.Index] != "" })
	})
	for _, name := range req.Services {
		if err == nil {
			err = d.hub.awaitHeard(ctx, strings.ToLower(name))
		}
	}
	return &pb.Withdrawn{}, err
}
