// Package ingress is the leader's side of the ingress. It works out the table from the state, sends it to the
// ingress nodes, obtains the certificates, and sums up what the nodes have served.
//
// [Server.Run] has three goroutines. One follows the state and keeps the sites (sites.go), one follows the instances
// and keeps the backends (backends.go), and one places ACME orders (orders.go). None starts before the cluster has
// an ingress node or a route. Only what an ACME authority has issued is stored.
package ingress

import (
	"context"
	"errors"
	"log/slog"
	"sync"
	"time"

	"golang.org/x/sync/semaphore"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"muster/internal/auth/caller"
	"muster/internal/auth/keyring"
	"muster/internal/base/loop"
	"muster/internal/discovery"
	"muster/internal/ingress"
	"muster/pb"
	"muster/store"
)

// Config is what a Server needs.
type Config struct {
	Store *store.Store
	// Credentials returns the leader's, which hold the cluster's keys.
	Credentials func() *pb.Credentials
	// NewWatcher returns a watcher of instances.
	NewWatcher func() *discovery.Watcher
	Log        *slog.Logger
}

// Server implements pb.IngressFeedServer.
type Server struct {
	pb.UnimplementedIngressFeedServer
	Config

	hub         *ingress.Hub
	isWhole     chan struct{} // closed once the hub has the table
	traffic     trafficTable
	accountLock *semaphore.Weighted
	// refreshes go to the goroutine that keeps the sites. ordersChanged wakes the one that places orders.
	refreshes     chan refresh
	ordersChanged chan struct{}

	mu sync.Mutex // guards the fields below
	// certificates has the certificate of each site that has TLS.
	certificates map[string]*certificate
	// challenges has the key authorization of each host that an authority is about to call.
	challenges map[string]string
	// ordering has the hosts for which an order is under way.
	ordering store.Set[string]
}

// New returns a server that works until the store's leadership ends. The caller must call Run.
func New(config Config) *Server {
	return &Server{
		Config:        config,
		hub:           ingress.NewHub(),
		isWhole:       make(chan struct{}),
		accountLock:   semaphore.NewWeighted(1),
		refreshes:     make(chan refresh),
		ordersChanged: make(chan struct{}, 1),
		certificates:  map[string]*certificate{},
		challenges:    map[string]string{},
		ordering:      store.Set[string]{},
	}
}

func (s *Server) secrets() keyring.Ring { return s.Credentials().SecretKeys() }

// Run returns store.ErrDeposed when the leadership ends.
func (s *Server) Run() error {
	ctx := s.Store.Context()
	if err := s.Store.Await(ctx, (*store.State).UsesIngress); err != nil {
		return store.ErrDeposed
	}
	var workers sync.WaitGroup
	defer workers.Wait()
	sites := newSiteKeeper(s)
	defer sites.feed.Close()
	sites.update(store.Set[string]{})

	workers.Go(func() { s.followBackends(ctx) })
	workers.Go(func() { s.placeOrders(ctx) })
	sites.run(ctx)
	return store.ErrDeposed
}

// AwaitTable returns once the table has the routes of all that the state had at the call.
func (s *Server) AwaitTable(ctx context.Context) error {
	var isUsed bool
	s.Store.View(func(state *store.State) { isUsed = state.UsesIngress() })
	if !isUsed {
		return nil
	}
	s.refresh(ctx, "")
	select {
	case <-s.isWhole:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

// Follow implements pb.IngressFeedServer.
func (s *Server) Follow(stream pb.IngressFeed_FollowServer) error {
	ctx, end := context.WithCancelCause(stream.Context())
	defer end(nil)
	defer context.AfterFunc(s.Store.Context(), func() { end(store.ErrDeposed) })()

	// These two may be blocked in the stream, which closes only when this function returns.
	who := caller.Of(ctx)
	go func() {
		for ctx.Err() == nil {
			report, err := stream.Recv()
			if err != nil {
				end(err)
				return
			}
			s.hub.Pass(who.Node, report.Passed)
			s.traffic.add(report.Traffic, s.hub, time.Now())
		}
	}()
	go func() {
		end(s.hub.Serve(ctx, who.Node, func(update *pb.IngressUpdate) error {
			if err := s.awaitIngressNode(ctx, who); err != nil {
				return err
			}
			if update.Ends {
				loop.Notify(s.ordersChanged)
			}
			return stream.Send(update)
		}))
	}()
	<-ctx.Done()
	return status.Error(codes.Unavailable, context.Cause(ctx).Error())
}

var errRemoved = errors.New("the node has been removed from the cluster")

// awaitIngressNode returns once the state has the caller as an ingress node, since no other is sent the certificates' keys.
func (s *Server) awaitIngressNode(ctx context.Context, who caller.Caller) error {
	var isEnrolled bool
	err := s.Store.Await(ctx, func(state *store.State) bool {
		n := state.Node(who.Node)
		isEnrolled = n != nil && n.Record.Id == who.NodeID
		return !isEnrolled || n.Record.Info.HasIngress()
	})
	if err == nil && !isEnrolled {
		return errRemoved
	}
	return err
}

// AwaitRequests implements pb.IngressFeedServer.
func (s *Server) AwaitRequests(ctx context.Context, req *pb.Barrier) (*pb.BarrierPassed, error) {
	if !s.await(ctx, req.Backends, min(req.Timeout.AsDuration(), pb.MaxDrainTimeout)) {
		return nil, status.Error(codes.Unavailable, "an ingress node has yet to answer")
	}
	return &pb.BarrierPassed{}, nil
}

// await waits for every ingress node that is ready, also for one whose agent is restarting.
func (s *Server) await(ctx context.Context, backends []string, timeout time.Duration) bool {
	return s.hub.Await(ctx, backends, timeout, func() (names []string) {
		s.Store.View(func(state *store.State) {
			for _, n := range state.IngressNodes() {
				if n.Ready() {
					names = append(names, n.Name)
				}
			}
		})
		return names
	})
}
