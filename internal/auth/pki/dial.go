package pki

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"net"
	"sync"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/status"
)

// ErrCertificateDates says that a handshake failed because one end found the
// other's certificate expired or not yet valid. The cause is usually a wrong clock.
var ErrCertificateDates = errors.New("a certificate has expired or is not yet valid")

// DialOptions returns the options for one gRPC client connection over TLS. They hold
// that connection's state, so each grpc.NewClient needs its own.
//
// gRPC keeps only the text of a failed handshake. With these options, the error of a
// call that fails for want of a connection also wraps that of the last handshake, so
// errors.Is finds ErrOtherCluster and ErrCertificateDates in it. Its status is unchanged.
func DialOptions(config *tls.Config) []grpc.DialOption {
	last := &lastAttempt{}
	return last.dialOptions(config)
}

// DirectDialOptions is like DialOptions, for a long-lived connection that uses no proxy. It
// sees a failure to connect too, so a server that has gone down is not blamed for an earlier handshake.
func DirectDialOptions(config *tls.Config) []grpc.DialOption {
	last := &lastAttempt{}
	return append(last.dialOptions(config), grpc.WithNoProxy(), grpc.WithContextDialer(last.dial))
}

// lastAttempt holds the outcome of a client's latest attempt to connect.
type lastAttempt struct {
	mu  sync.Mutex // guards err
	err error      // nil if the attempt succeeded
}

func (a *lastAttempt) dialOptions(config *tls.Config) []grpc.DialOption {
	return []grpc.DialOption{
		grpc.WithTransportCredentials(recordingCredentials{TransportCredentials: credentials.NewTLS(config), last: a}),
		grpc.WithChainUnaryInterceptor(a.interceptUnary),
		grpc.WithChainStreamInterceptor(a.interceptStream),
	}
}

func (a *lastAttempt) record(err error) {
	if isDateRefusal(err) {
		err = fmt.Errorf("%w: %w", ErrCertificateDates, err)
	}
	a.mu.Lock()
	defer a.mu.Unlock()
	a.err = err
}

func (a *lastAttempt) dial(ctx context.Context, address string) (net.Conn, error) {
	// Like gRPC's own dialer, this one leaves the timing of TCP keepalives to the system.
	dialer := net.Dialer{KeepAliveConfig: net.KeepAliveConfig{Enable: true, Idle: -1, Interval: -1, Count: -1}}
	conn, err := dialer.DialContext(ctx, "tcp", address)
	if err != nil {
		a.record(err)
	}
	return conn, err
}

func (a *lastAttempt) interceptUnary(
	ctx context.Context, method string, req, reply any, conn *grpc.ClientConn, invoke grpc.UnaryInvoker, opts ...grpc.CallOption,
) error {
	return a.explain(invoke(ctx, method, req, reply, conn, opts...))
}

func (a *lastAttempt) interceptStream(
	ctx context.Context, desc *grpc.StreamDesc, conn *grpc.ClientConn, method string, open grpc.Streamer, opts ...grpc.CallOption,
) (grpc.ClientStream, error) {
	stream, err := open(ctx, desc, conn, method, opts...)
	return stream, a.explain(err)
}

// explain adds the cause to the error of a call that found no connection.
func (a *lastAttempt) explain(err error) error {
	if status.Code(err) != codes.Unavailable {
		return err
	}
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.err == nil {
		return err
	}
	return &connectError{status: status.Convert(err), cause: a.err}
}

// connectError is a call's status, with the reason why the client could not connect.
type connectError struct {
	status *status.Status
	cause  error
}

func (e *connectError) Error() string              { return e.status.String() }
func (e *connectError) GRPCStatus() *status.Status { return e.status }
func (e *connectError) Unwrap() error              { return e.cause }

// recordingCredentials are TLS credentials that record the outcome of each handshake.
type recordingCredentials struct {
	credentials.TransportCredentials
	last *lastAttempt
}

func (c recordingCredentials) ClientHandshake(
	ctx context.Context, authority string, raw net.Conn,
) (net.Conn, credentials.AuthInfo, error) {
	conn, info, err := c.TransportCredentials.ClientHandshake(ctx, authority, raw)
	if err != nil {
		c.last.record(err)
		return nil, nil, err
	}
	return &recordingConn{Conn: conn, last: c.last}, info, nil
}

func (c recordingCredentials) Clone() credentials.TransportCredentials {
	return recordingCredentials{TransportCredentials: c.TransportCredentials.Clone(), last: c.last}
}

// recordingConn records the outcome of its first read. In TLS 1.3 a client's handshake
// ends before the server has checked the client's certificate, so a refusal arrives only then.
type recordingConn struct {
	net.Conn
	last      *lastAttempt
	firstRead sync.Once
}

func (c *recordingConn) Read(p []byte) (int, error) {
	n, err := c.Conn.Read(p)
	c.firstRead.Do(func() { c.last.record(err) })
	return n, err
}

// alertCertificateExpired is the TLS alert for a certificate that has expired or is not yet valid (RFC 8446, section 6.2).
const alertCertificateExpired = tls.AlertError(45)

// isDateRefusal reports whether this end or the other refused a certificate for its dates.
func isDateRefusal(err error) bool {
	if invalid, ok := errors.AsType[x509.CertificateInvalidError](err); ok {
		return invalid.Reason == x509.Expired
	}
	// crypto/tls gives an alert from the other end a type that it does not export, but prints it as it does an AlertError.
	remote, ok := errors.AsType[*net.OpError](err)
	return ok && remote.Err.Error() == alertCertificateExpired.Error()
}
