// Package transport opens a node's ports and its socket, works out its addresses, and dials other nodes.
package transport

import (
	"context"
	"crypto/tls"
	"math"
	"strings"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/keepalive"
	"google.golang.org/grpc/peer"
	"google.golang.org/grpc/status"

	"muster/internal/auth/pki"
	"muster/pb"
)

// These are the sizes of gRPC's flow control windows. They are fixed, because gRPC
// sizes a window by pinging after each message, which doubles what a leader must read from its nodes.
const (
	StreamWindow = 512 << 10
	ConnWindow   = 4 * StreamWindow
)

// ackTimeout is how long data may go unacknowledged before its connection is dropped
// for a new one. TCP's own retries grow so rare that a node would be late back from a partition.
const ackTimeout = 5 * time.Second

// Dialer makes connections to other nodes. If a handshake fails, the errors of
// the calls on that connection wrap the cause, as pki.DialOptions describes.
type Dialer struct {
	tls *tls.Config
}

// NewDialer returns a Dialer that uses the given settings. With those from pki, it accepts only members.
func NewDialer(config *tls.Config) Dialer { return Dialer{tls: config} }

// ForRole returns a Dialer that accepts a node with the given role, which may be a worker.
func (d Dialer) ForRole(role pb.NodeRecord_Role) Dialer {
	if role == pb.NodeRecord_worker {
		return Dialer{tls: pki.ToWorker(d.tls)}
	}
	return d
}

// Dial returns a connection to the node at HOST:PORT. It connects at the first call.
func (d Dialer) Dial(address string) (*grpc.ClientConn, error) {
	options := append(pki.DirectDialOptions(d.tls),
		grpc.WithKeepaliveParams(keepalive.ClientParameters{Time: time.Minute, Timeout: ackTimeout}),
		grpc.WithStaticStreamWindowSize(StreamWindow),
		grpc.WithStaticConnWindowSize(ConnWindow),
		grpc.WithDefaultCallOptions(grpc.MaxCallRecvMsgSize(math.MaxInt32)),
		grpc.WithConnectParams(grpc.ConnectParams{
			Backoff: backoff.Config{
				BaseDelay:  20 * time.Millisecond,
				Multiplier: 1.6,
				Jitter:     0.2,
				MaxDelay:   500 * time.Millisecond,
			},
			MinConnectTimeout: 3 * time.Second,
		}),
	)
	return grpc.NewClient("passthrough:///"+address, options...)
}

// Peer returns the node that makes a call over TLS, given the call's context.
func Peer(ctx context.Context) pki.Subject {
	from, _ := peer.FromContext(ctx)
	return pki.PeerSubject(from.AuthInfo.(credentials.TLSInfo).State)
}

// KeyHolder is Peer for a server that has been dialled, or for a client that proves only its key. See pki.KeyHolder.
func KeyHolder(ctx context.Context) pki.Subject {
	from, _ := peer.FromContext(ctx)
	info, _ := from.AuthInfo.(credentials.TLSInfo) // A call on the socket has none.
	return pki.KeyHolder(info.State)
}

// Describe returns the message of a call's error for a person to read. Of an error
// about the connection it keeps only the last part, such as "connection refused".
func Describe(err error) string {
	message := status.Convert(err).Message()
	if !strings.HasPrefix(message, "connection error") {
		return message
	}
	return strings.Trim(message[strings.LastIndex(message, ": ")+1:], ` "`)
}
