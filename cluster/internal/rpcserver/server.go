package rpcserver

import (
	"context"
	"errors"
	"log/slog"
	"math"
	"net"
	"runtime/debug"
	"sync"
	"sync/atomic"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/keepalive"
	"google.golang.org/grpc/status"
	"google.golang.org/grpc/test/bufconn"

	"muster/cluster/internal/authz"
	"muster/cluster/internal/leaderconn"
	"muster/cluster/internal/transport"
	"muster/internal/auth/caller"
	"muster/internal/auth/pki"
	"muster/internal/base/throttle"
	"muster/pb"
)

// Config is what a Server needs.
type Config struct {
	NodeName string
	// Worker says that the node is one, so that its socket gives no rights in the cluster.
	Worker     bool
	Tracker    *leaderconn.Tracker
	Lockout    *leaderconn.Lockout
	LocalState *authz.LocalState
	// Rekey serves the Directory's call of that name.
	Rekey func(context.Context) (*pb.Credentials, error)
	Log   *slog.Logger
}

// Server routes a node's calls.
type Server struct {
	config Config
	own    Services                // what this node always serves itself
	etcd   atomic.Pointer[drainer] // nil while the node runs no etcd

	stalledReaders atomic.Int32
}

// New returns a Server that listens nowhere yet.
func New(config Config) *Server {
	own := Services{}
	pb.RegisterDirectoryServer(own, &leaderconn.Directory{Tracker: config.Tracker, LocalState: config.LocalState, GiveKeys: config.Rekey})
	registerProbes(own, config.Tracker)
	return &Server{config: config, own: own}
}

// Start serves on the node's socket and on its port. It calls onFailure if either
// listener fails. stop closes both listeners, ends their calls and waits for them.
func (s *Server) Start(socket, port net.Listener, gate *transport.Gate, onFailure func(error)) (stop func()) {
	socketServer := s.newGRPCServer(s.authenticateSocket)
	portServer := s.newGRPCServer(authenticateTLS,
		throttle.ServerCodec(),
		grpc.Creds(gate),
		grpc.ConnectionTimeout(10*time.Second),
		grpc.KeepaliveParams(keepalive.ServerParameters{Time: 30 * time.Second}),
		grpc.ReadBufferSize(0), // TLS has a buffer of its own.
		grpc.StaticStreamWindowSize(transport.StreamWindow),
		grpc.StaticConnWindowSize(transport.ConnWindow),
	)

	var serving sync.WaitGroup
	serve := func(server *grpc.Server, listener net.Listener) {
		if err := server.Serve(listener); err != nil && !errors.Is(err, grpc.ErrServerStopped) {
			onFailure(err)
		}
	}
	serving.Go(func() { serve(socketServer, socket) })
	serving.Go(func() { serve(portServer, throttle.Listener{Listener: port}) })

	return func() {
		socketServer.Stop()
		portServer.Stop()
		serving.Wait()
	}
}

// inProcessWindow is the least that gRPC allows. With no network in between, more would only hold what a slow client has not read.
const inProcessWindow = 64 << 10

// DialInProcess returns a connection for the HTTP front. It gives no rights of
// its own, so each call has only those of its token. stop closes it.
func (s *Server) DialInProcess() (conn *grpc.ClientConn, stop func(), err error) {
	listener := bufconn.Listen(transport.StreamWindow)
	conn, err = grpc.NewClient("passthrough:///in-process",
		grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithContextDialer(func(ctx context.Context, _ string) (net.Conn, error) { return listener.DialContext(ctx) }),
		grpc.WithStaticStreamWindowSize(inProcessWindow),
		grpc.WithStaticConnWindowSize(transport.ConnWindow),
		grpc.WithDefaultCallOptions(grpc.MaxCallRecvMsgSize(math.MaxInt32)),
	)
	if err != nil {
		return nil, nil, err
	}

	server := s.newGRPCServer(authenticateHeaders)
	var serving sync.WaitGroup
	serving.Go(func() { _ = server.Serve(listener) }) // It ends only when it is stopped.
	stop = func() {
		conn.Close()
		server.Stop()
		serving.Wait()
	}
	return conn, stop, nil
}

// ServeEtcd serves the etcd API that register adds, as far as the rules allow.
// stop ends those calls, which must not outlive that etcd.
func (s *Server) ServeEtcd(register func(grpc.ServiceRegistrar)) (stop func()) {
	services := Services{}
	register(services)
	etcd := newDrainer(services)
	s.etcd.Store(etcd)
	return func() {
		s.etcd.Store(nil)
		etcd.drain()
	}
}

func (s *Server) newGRPCServer(authenticate authenticator, options ...grpc.ServerOption) *grpc.Server {
	handler := func(_ any, stream grpc.ServerStream) error {
		return s.handle(authenticate(stream.Context()), stream)
	}
	options = append(options,
		grpc.UnknownServiceHandler(handler),
		grpc.WaitForHandlers(true),
		grpc.KeepaliveEnforcementPolicy(keepalive.EnforcementPolicy{MinTime: time.Second, PermitWithoutStream: true}),
	)
	return grpc.NewServer(options...)
}

// handle is where every call to the node begins.
func (s *Server) handle(shown authz.Credentials, stream grpc.ServerStream) (err error) {
	method, _ := grpc.MethodFromServerStream(stream)

	// If a panic ended the process, the caller's retries would bring down one leader after another.
	defer func() {
		if cause := recover(); cause != nil {
			s.config.Log.Error("a call met a bug", "method", method, "panic", cause, "stack", string(debug.Stack()))
			err = status.Errorf(codes.Internal,
				"this call met a bug in muster; the log of node %s has the details to report", s.config.NodeName)
		}
	}()

	call, err := authz.Precheck(method, shown)
	if err != nil {
		return err
	}
	stream = withContext(caller.With(stream.Context(), call.Caller), stream)

	if call.Rule.Routing == authz.ThisNode {
		return s.own.serve(method, stream)
	}
	if etcd := s.etcd.Load(); etcd != nil && call.Rule.Routing == authz.AnyEtcd {
		if err := s.config.LocalState.RefuseRemoved(call.Caller); err != nil {
			return err
		}
		return etcd.serve(method, stream)
	}
	if method == pb.Control_ReadLogs_FullMethodName {
		return guardAgainstStall(stream, &s.stalledReaders, func(guarded grpc.ServerStream) error { return s.routeToLeader(call, guarded) })
	}
	return s.routeToLeader(call, stream)
}

// routeToLeader serves a call if this node leads, and otherwise forwards it if it may.
func (s *Server) routeToLeader(call authz.Call, stream grpc.ServerStream) error {
	// A call with a certificate is not forwarded. A node may have forwarded it already, and
	// under this node's certificate the leader could not see whether that node has been removed.
	mayForward := call.Rule.Routing != authz.LeaderOnly && !call.Credentials.HasCertificate()
	usable := func(leader leaderconn.Info) bool {
		canForward := mayForward && leader.Conn != nil
		return leader.Local != nil || canForward
	}

	ctx, cancel := context.WithTimeout(stream.Context(), leaderconn.ElectionTimeout)
	defer cancel()
	leader, err := s.config.Tracker.Await(ctx, usable)
	if err != nil {
		if call.Credentials.OnSocket && s.config.Lockout.IsActive() {
			return s.config.Lockout.Err()
		}
		return status.Errorf(codes.Unavailable, "node %s sees no leader", s.config.NodeName)
	}
	if leader.Local != nil {
		return leader.Local.Serve(call, stream)
	}

	err = forward(leader.Conn, call.Method, stream)
	if call.Credentials.OnSocket && errors.Is(err, pki.ErrCertificateDates) {
		return s.config.Lockout.Err()
	}
	return err
}
