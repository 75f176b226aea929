package cluster

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"sync"
	"time"

	"google.golang.org/grpc"

	"muster/cluster/internal/authz"
	"muster/cluster/internal/rpcserver"
	"muster/internal/metrics"
	"muster/store"
)

// founderTimeout is how long a new cluster's first commands wait for its first node to describe itself.
const founderTimeout = 10 * time.Second

// controller is a loop that runs on the leader.
type controller struct {
	name string
	// run returns store.ErrDeposed when leadership ends. If it returns earlier, that ends the leadership.
	run func() error
}

// leadership is one period in which this node leads. It implements member.Leadership.
type leadership struct {
	store        *store.Store
	handler      *rpcserver.LeaderHandler
	clusterStats func() *metrics.ClusterStats
	goroutines   sync.WaitGroup
}

// newLeadership returns a leadership of the named node that serves the given services, and has no controllers yet.
func newLeadership(st *store.Store, nodeName string, services rpcserver.Services, clusterStats func() *metrics.ClusterStats) *leadership {
	ready := make(chan struct{})
	l := &leadership{store: st, handler: rpcserver.NewLeaderHandler(st, services, ready), clusterStats: clusterStats}
	l.goroutines.Go(func() {
		defer close(ready)
		l.awaitDescribed(nodeName)
	})
	return l
}

// awaitDescribed waits until a founder has said what it offers. Until then the
// cluster has no node, and would tell users that none suits their work.
func (l *leadership) awaitDescribed(nodeName string) {
	ctx, cancel := context.WithTimeout(l.store.Context(), founderTimeout)
	defer cancel()
	// After a timeout commands are served anyway, because they can show what is wrong.
	_ = l.store.Await(ctx, func(state *store.State) bool {
		node := state.Node(nodeName)
		return node == nil || node.HasInfo()
	})
}

// start runs a controller. An error is logged only while ctx lasts, because errors are expected as the node stops.
func (l *leadership) start(ctx context.Context, c controller, log *slog.Logger) {
	l.goroutines.Go(func() {
		defer l.store.Resign()
		err := c.run()
		if !errors.Is(err, store.ErrDeposed) && ctx.Err() == nil {
			log.Error("a part of the leader failed; starting over", "error", fmt.Errorf("%s: %w", c.name, err))
		}
	})
}

func (l *leadership) Serve(call authz.Call, stream grpc.ServerStream) error {
	return l.handler.Serve(call, stream)
}

func (l *leadership) Done() <-chan struct{} { return l.store.Context().Done() }

func (l *leadership) End() {
	l.store.Resign()
	l.handler.Drain()
	l.goroutines.Wait()
}
