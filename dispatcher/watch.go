package dispatcher

import (
	"context"
	"slices"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"muster/internal/auth/caller"
	"muster/internal/discovery"
	"muster/pb"
	"muster/store"
)

// watchStream connects one node's Watch call to a discovery.Watcher.
type watchStream struct {
	d       *Dispatcher
	caller  caller.Caller
	stream  pb.Dispatcher_WatchServer
	watcher *discovery.Watcher
}

// Watch implements pb.DispatcherServer.
func (d *Dispatcher) Watch(stream pb.Dispatcher_WatchServer) error {
	ctx, end := context.WithCancelCause(stream.Context())
	defer end(nil)
	stop := context.AfterFunc(d.store.Context(), func() { end(store.ErrDeposed) })
	defer stop()

	w := &watchStream{d: d, caller: caller.Of(ctx), stream: stream, watcher: d.publisher.NewWatcher()}
	defer w.watcher.Close()

	// These two may be blocked in the stream, which closes only when this
	// function returns. So it cannot wait for them.
	go func() { end(w.receiveLoop()) }()
	go func() { end(w.sendLoop(ctx)) }()
	<-ctx.Done()
	return status.Error(codes.Unavailable, context.Cause(ctx).Error())
}

func (w *watchStream) receiveLoop() error {
	for {
		req, err := w.stream.Recv()
		if err != nil {
			return err
		}
		w.watcher.Unsubscribe(req.Drop...)
		if err := w.subscribe(req.Add); err != nil {
			return err
		}
		// This releases the next response. It comes last, so that the response
		// follows the queries as this request leaves them.
		if req.Applied {
			w.watcher.Ack()
		}
	}
}

// subscribe adds a node's queries. One that names an alloc or a pull is for variables in the namespace of its job.
func (w *watchStream) subscribe(add map[uint64]*pb.Query) error {
	if len(add) == 0 {
		return nil
	}
	queries := make(map[uint64]discovery.Query, len(add))
	for id, q := range add {
		topic := discovery.Topic{Kind: q.Kind, Name: q.Name}
		w.d.store.View(func(state *store.State) {
			if a := state.Alloc(q.Alloc); a != nil {
				topic.Namespace = a.Job.Key.Namespace
			} else if pull := state.PullsOn(w.caller.Node)[q.Alloc]; pull != nil {
				topic.Namespace = pull.Job.Namespace
			}
		})
		queries[id] = discovery.Query{Topic: topic, Alloc: q.Alloc}
	}
	return w.watcher.Subscribe(queries)
}

func (w *watchStream) sendLoop(ctx context.Context) error {
	for {
		select {
		case <-w.watcher.Ready():
		case <-ctx.Done():
			return nil
		}
		updates, err := w.watcher.Next()
		if err != nil {
			return err
		}
		if len(updates) == 0 {
			continue
		}

		var response *pb.WatchResponse
		w.d.store.View(func(state *store.State) { response, err = w.respond(state, updates) })
		if err != nil {
			return err
		}
		if err := w.stream.Send(response); err != nil {
			return err
		}
	}
}

// respond answers each query that has an update, unless the node has been removed.
func (w *watchStream) respond(state *store.State, updates []discovery.Update) (*pb.WatchResponse, error) {
	if !isEnrolled(state, w.caller) {
		return nil, errRemoved
	}
	response := &pb.WatchResponse{Answers: make([]*pb.Answer, 0, len(updates))}
	for _, update := range updates {
		var answer *pb.Answer
		switch update.Query.Kind {
		case pb.Query_service, pb.Query_services, pb.Query_cluster_port:
			answer = update.Answer
		case pb.Query_variable, pb.Query_variables:
			answer = w.d.answerVariables(state, w.caller.Node, update.Query)
		default:
			answer = &pb.Answer{Refusal: "the leader does not know this kind of query; it may be an older muster"}
		}
		answer.Query = update.ID
		response.Answers = append(response.Answers, answer)
	}
	return response, nil
}

// AwaitWithdrawal implements pb.DispatcherServer. It returns once an alloc no
// longer offers some of its services, and every watcher of those knows.
func (d *Dispatcher) AwaitWithdrawal(ctx context.Context, req *pb.Withdrawal) (*pb.Withdrawn, error) {
	isWithdrawing := func(offer *pb.Offer) bool { return req.Services[offer.Index] != "" }
	var group *pb.Group
	err := d.store.Await(ctx, func(state *store.State) bool {
		a := state.Alloc(req.Alloc)
		if a != nil {
			group = a.Group()
		}
		return a == nil || !slices.ContainsFunc(discovery.Offers(a), isWithdrawing)
	})
	if err != nil {
		return nil, err
	}

	var topics []discovery.Topic
	for index, service := range req.Services {
		topics = append(topics, discovery.ServiceTopic(service))
		for port := range group.ClusterPortsOf(int(index)) {
			topics = append(topics, discovery.ClusterPortTopic(port))
		}
	}
	for _, topic := range topics {
		if err := d.publisher.AwaitAcks(ctx, topic); err != nil {
			return nil, err
		}
	}
	return &pb.Withdrawn{}, nil
}

// ReadCatalog calls read with the services as the store has them now.
func (d *Dispatcher) ReadCatalog(read func(*discovery.Catalog)) error {
	return d.publisher.ReadCatalog(read)
}

// NewWatcher returns a watcher of the catalog, for a part of the leader itself.
func (d *Dispatcher) NewWatcher() *discovery.Watcher { return d.publisher.NewWatcher() }
