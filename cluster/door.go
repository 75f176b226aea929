package cluster

import (
	"cmp"
	"context"
	"errors"
	"net"
	"os"
	"runtime/debug"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/server/v3/etcdserver"
	"go.etcd.io/etcd/server/v3/etcdserver/api/v3rpc"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/keepalive"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/peer"
	"google.golang.org/grpc/status"

	"muster/internal/auth/caller"
	"muster/internal/auth/pki"
	"muster/internal/base/datadir"
	"muster/internal/base/textfmt"
	"muster/internal/base/throttle"
	"muster/internal/base/unixsock"
	"muster/pb"
)

// leaderPatience is how long a call waits for there to be a leader.
const leaderPatience = 2 * time.Second

// door takes every call to the node, from its socket and from the network.
type door struct {
	*node
	own    services
	etcd   atomic.Pointer[services] // while the node has a seat
	failed chan error
}

func (n *node) openDoor(local, remote net.Listener) (*door, func(), error) {
	d := &door{node: n, own: services{}, failed: make(chan error, 2)}
	pb.RegisterDirectoryServer(d.own, directory{node: n})
	n.registerProbes(d.own)

	endpoint, release, err := unixsock.Short(datadir.Socket(n.DataDir))
	if err == nil {
		err = os.WriteFile(datadir.EtcdEndpoint(n.DataDir), []byte("unix://"+endpoint), 0o600)
	}
	if err != nil {
		return nil, nil, errors.Join(err, local.Close())
	}

	var serving sync.WaitGroup
	serve := func(l net.Listener, identify entrance, options ...grpc.ServerOption) *grpc.Server {
		server := d.newServer(identify, options...)
		serving.Go(func() { d.failed <- server.Serve(l) })
		return server
	}
	inner := serve(local, d.neighbour)
	outer := serve(throttle.Listener{Listener: remote}, certified, throttle.Decoding(), grpc.Creds(credentials.NewTLS(n.tls)), grpc.ConnectionTimeout(10*time.Second),
		grpc.KeepaliveParams(keepalive.ServerParameters{Time: 30 * time.Second}),
		grpc.ReadBufferSize(0), grpc.StaticStreamWindowSize(window), grpc.StaticConnWindowSize(4*window))
	return d, func() {
		inner.Stop()
		outer.Stop()
		serving.Wait()
		release()
	}, nil
}

func (d *door) newServer(identify entrance, options ...grpc.ServerOption) *grpc.Server {
	admit := func(_ any, stream grpc.ServerStream) error { return d.admit(identify(stream.Context()), stream) }
	return grpc.NewServer(append(options, grpc.UnknownServiceHandler(admit), grpc.WaitForHandlers(true),
		grpc.KeepaliveEnforcementPolicy(keepalive.EnforcementPolicy{MinTime: time.Second, PermitWithoutStream: true}))...)
}

// An entrance returns what a caller has shown, by its call and by the way that it came.
type entrance func(context.Context) visitor

// stranger has proved nothing by coming.
func stranger(ctx context.Context) (v visitor) {
	if values := metadata.ValueFromIncomingContext(ctx, caller.UserHeader); len(values) > 0 {
		v.user = textfmt.Clip(values[0], 200)
	}
	if values := metadata.ValueFromIncomingContext(ctx, caller.TokenHeader); len(values) > 0 {
		v.token = new(strings.TrimPrefix(values[0], "Bearer "))
	}
	return v
}

// certified came over TLS, with a certificate or without.
func certified(ctx context.Context) visitor {
	v := stranger(ctx)
	v.Holder = farEnd(ctx)
	return v
}

// farEnd returns the node at the other end of a call over TLS.
func farEnd(call context.Context) pki.Holder {
	from, _ := peer.FromContext(call)
	return pki.HolderOf(from.AuthInfo.(credentials.TLSInfo).State)
}

// neighbour came by the socket, which only the node's own user and root can open.
func (d *door) neighbour(ctx context.Context) visitor {
	v := stranger(ctx)
	v.local, v.Worker, v.user = true, d.identity.worker(), cmp.Or(v.user, "someone")+"@"+d.Name
	return v
}

func (d *door) admit(v visitor, stream grpc.ServerStream) (err error) {
	method, _ := grpc.MethodFromServerStream(stream)
	defer func() { // or the caller's retries would bring down one leader after another
		if bug := recover(); bug != nil {
			d.Log.Error("a call met a bug", "method", method, "panic", bug, "stack", string(debug.Stack()))
			err = status.Errorf(codes.Internal, "this call met a bug in muster; the log of node %s has the details to report", d.Name)
		}
	}()
	ctx, r := stream.Context(), rules[method]
	who, err := v.screen(method, r)
	if err != nil {
		return err
	}
	stream = withContext{stream, caller.With(ctx, who)}

	if r.venue == here {
		return d.own.serve(method, stream)
	}
	if etcd := d.etcd.Load(); r.venue == anySeat && etcd != nil {
		if err := d.refuseRemoved(who); err != nil {
			return err
		}
		return etcd.serve(method, stream)
	}
	// A call with a certificate goes no further. A node has forwarded it already, and
	// under this one's certificate the leader could not see if that node is removed.
	mayForward := r.venue != leaderOnly && v.Name == ""
	patience, cancel := context.WithTimeout(ctx, leaderPatience)
	defer cancel()
	h, err := d.route.await(patience, func(h heading) bool { return h.term != nil || mayForward && h.conn != nil })
	switch {
	case err != nil && v.local && d.lockedOut.Load():
		return d.lockoutError()
	case err != nil:
		return status.Errorf(codes.Unavailable, "node %s sees no leader", d.Name)
	case h.term != nil:
		return h.term.serve(method, r, v, stream)
	}
	err = forward(h.conn, method, stream)
	if v.local && status.Code(err) == codes.Unavailable && pki.IsDateError(err) {
		return d.lockoutError()
	}
	return err
}

// openEtcd lets the door serve etcd's own API, as far as its rules allow. The
// function that it returns ends those calls, which must not outlive the server.
func (d *door) openEtcd(server *etcdserver.EtcdServer) (shut func()) {
	api := services{}
	etcdserverpb.RegisterKVServer(api, v3rpc.NewKVServer(server))
	etcdserverpb.RegisterWatchServer(api, v3rpc.NewWatchServer(server))
	etcdserverpb.RegisterClusterServer(api, v3rpc.NewClusterServer(server))
	etcdserverpb.RegisterMaintenanceServer(api, maintenanceServer{MaintenanceServer: v3rpc.NewMaintenanceServer(server, nil), server: server})
	guarded, drain := api.drainable()
	d.etcd.Store(&guarded)
	return func() {
		d.etcd.Store(nil)
		drain()
	}
}
