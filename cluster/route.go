package cluster

import (
	"context"
	"crypto/tls"
	"math"
	"slices"
	"sync"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/keepalive"

	"muster/internal/auth/pki"
	"muster/pb"
)

// route is this node's way to the leader.
type route struct {
	tls *tls.Config

	mu      sync.Mutex // guards the fields below
	now     heading
	changed chan struct{} // closed and replaced when now is
}

// heading is what a node knows of the leader at one time.
type heading struct {
	view *pb.LeaderView
	// conn goes to the leader, even if that is this node. It is nil if there is
	// none, and is closed when there is another, which ends the calls on it.
	conn *grpc.ClientConn
	// term is set while this node leads.
	term *term
	// hearsay says that the view is another member's, and so not to be passed on.
	hearsay bool
}

func newRoute(config *tls.Config) *route {
	return &route{tls: config, now: heading{view: &pb.LeaderView{}}, changed: make(chan struct{})}
}

// window is fixed, because gRPC sizes one by pinging after each message, which
// doubles what a leader must read from its nodes. It has no read buffers either, as TLS has its own.
const window = 512 << 10

// unacknowledged is how long data may go unacknowledged before its connection is
// dropped for a new one. TCP's own retries grow so rare that a node would be late back from a partition.
const unacknowledged = 5 * time.Second

func dial(address string, config *tls.Config) (*grpc.ClientConn, error) {
	return grpc.NewClient("passthrough:///"+address,
		grpc.WithTransportCredentials(credentials.NewTLS(config)),
		grpc.WithNoProxy(),
		grpc.WithKeepaliveParams(keepalive.ClientParameters{Time: time.Minute, Timeout: unacknowledged}),
		grpc.WithStaticStreamWindowSize(window), grpc.WithStaticConnWindowSize(4*window),
		grpc.WithDefaultCallOptions(grpc.MaxCallRecvMsgSize(math.MaxInt32)),
		grpc.WithConnectParams(grpc.ConnectParams{
			Backoff:           backoff.Config{BaseDelay: 20 * time.Millisecond, Multiplier: 1.6, Jitter: 0.2, MaxDelay: 500 * time.Millisecond},
			MinConnectTimeout: 3 * time.Second,
		}))
}

// set points the route at the leader in next's view, by way of address.
func (r *route) set(next heading, address string) {
	r.mu.Lock()
	defer r.mu.Unlock()
	old := r.now
	sameLeader := next.view.Leader == old.view.Leader && next.term == old.term
	if sameLeader && next.hearsay == old.hearsay && slices.Equal(next.view.Members, old.view.Members) {
		return
	}
	r.now, r.now.conn = next, old.conn
	if !sameLeader {
		if r.now.conn = nil; next.view.Leader != "" {
			r.now.conn, _ = dial(address, r.tls) // only bad options make it fail
		}
		if old.conn != nil {
			old.conn.Close()
		}
	}
	close(r.changed)
	r.changed = make(chan struct{})
}

func (r *route) close() { r.set(heading{view: &pb.LeaderView{}}, "") }

func (r *route) get() (heading, <-chan struct{}) {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.now, r.changed
}

// await returns the first heading that is good.
func (r *route) await(ctx context.Context, good func(heading) bool) (heading, error) {
	for {
		h, changed := r.get()
		if good(h) {
			return h, nil
		}
		select {
		case <-changed:
		case <-ctx.Done():
			return h, ctx.Err()
		}
	}
}

func (r *route) leader(ctx context.Context) (*grpc.ClientConn, error) {
	h, err := r.await(ctx, func(h heading) bool { return h.conn != nil })
	return h.conn, err
}

func (n *node) dialNode(address string, worker bool) (*grpc.ClientConn, error) {
	if worker {
		return dial(address, pki.ToWorker(n.tls))
	}
	return dial(address, n.tls)
}
