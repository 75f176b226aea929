package pki

import (
	"crypto/tls"
	"errors"
	"net"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials"
	healthpb "google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/status"

	"muster/internal/testing/expect"
	"muster/pb"
)

// serve starts a gRPC server that answers every call with Unavailable, as a node that has no leader does.
func serve(t *testing.T, config *tls.Config) (address string, stop func()) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	expect.NoError(t, err)
	refuse := func(any, grpc.ServerStream) error { return status.Error(codes.Unavailable, "no leader") }
	server := grpc.NewServer(grpc.Creds(credentials.NewTLS(config)), grpc.UnknownServiceHandler(refuse))

	var serving sync.WaitGroup
	serving.Go(func() { _ = server.Serve(listener) }) // It ends only when it is stopped.
	stop = func() {
		server.Stop()
		serving.Wait()
	}
	t.Cleanup(stop)
	return listener.Addr().String(), stop
}

func dial(t *testing.T, address string, options []grpc.DialOption) *grpc.ClientConn {
	conn, err := grpc.NewClient("passthrough:///"+address, options...)
	expect.NoError(t, err)
	t.Cleanup(func() { conn.Close() })
	return conn
}

// awaitError makes calls, unary and streaming, until both kinds fail with an error that is wanted.
func awaitError(t *testing.T, conn *grpc.ClientConn, what string, wanted func(error) bool) {
	t.Helper()
	client := healthpb.NewHealthClient(conn)
	expect.Eventually(t, what, func() bool {
		conn.ResetConnectBackoff()
		_, unaryErr := client.Check(t.Context(), &healthpb.HealthCheckRequest{})
		stream, streamErr := client.Watch(t.Context(), &healthpb.HealthCheckRequest{})
		if streamErr == nil {
			_, streamErr = stream.Recv()
		}
		if status.Code(unaryErr) != codes.Unavailable || status.Code(streamErr) != codes.Unavailable {
			t.Fatalf("the calls fail with %v and %v", unaryErr, streamErr)
		}
		return wanted(unaryErr) && wanted(streamErr)
	})
}

func isDateError(err error) bool { return errors.Is(err, ErrCertificateDates) }

func TestACallSaysWhyItsHandshakeFailed(t *testing.T) {
	a := newMember(t, nil, "a")
	expired, err := Issue(a.Credentials, a.subject(), -time.Hour)
	expect.NoError(t, err)
	validTLS := a.tlsWith(t, a.Certificate, a.Ca)
	expiredTLS := a.tlsWith(t, expired.Certificate, a.Ca)

	for name, c := range map[string]struct {
		client, server *tls.Config
		want, not      error
	}{
		"the client refuses the dates":    {validTLS, expiredTLS, ErrCertificateDates, ErrOtherCluster},
		"the server refuses the dates":    {expiredTLS, validTLS, ErrCertificateDates, ErrOtherCluster},
		"a token refuses the dates":       {PinnedTLS(Hash(a.Ca)), expiredTLS, ErrCertificateDates, ErrOtherCluster},
		"a token is from another cluster": {PinnedTLS(Hash(nil)), validTLS, ErrOtherCluster, ErrCertificateDates},
	} {
		t.Run(name, func(t *testing.T) {
			address, _ := serve(t, c.server)
			awaitError(t, dial(t, address, DialOptions(c.client)), c.want.Error(), func(err error) bool {
				return errors.Is(err, c.want) && !errors.Is(err, c.not)
			})
		})
	}
}

func TestAFailedHandshakeIsNotBlamedForLaterErrors(t *testing.T) {
	a := newMember(t, nil, "a")
	expired, err := Issue(a.Credentials, a.subject(), -time.Hour)
	expect.NoError(t, err)
	var served atomic.Pointer[pb.Credentials]
	served.Store(expired)
	serverTLS, err := NodeTLS(a.key, served.Load)
	expect.NoError(t, err)
	address, stop := serve(t, serverTLS)

	renewed := dial(t, address, DialOptions(PinnedTLS(Hash(a.Ca))))
	down := dial(t, address, DirectDialOptions(PinnedTLS(Hash(a.Ca))))
	awaitError(t, renewed, "a date error", isDateError)
	awaitError(t, down, "a date error", isDateError)

	served.Store(a.Credentials)
	awaitError(t, renewed, "the server's own error", func(err error) bool {
		return status.Convert(err).Message() == "no leader" && !isDateError(err)
	})

	stop()
	awaitError(t, down, "a refused connection", func(err error) bool {
		return errors.Is(err, syscall.ECONNREFUSED) && !isDateError(err)
	})
}
