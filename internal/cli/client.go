package cli

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"strings"
	"sync/atomic"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/connectivity"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"muster/internal/auth/pki"
	"muster/pb"
)

const (
	// leaderTimeout is how long a command keeps trying while there is no leader.
	// It is enough for an election, and for another if the first is a tie.
	leaderTimeout = 5 * time.Second
	retryInterval = 20 * time.Millisecond
	// callTimeout ends a call that a leader has taken and does not answer.
	callTimeout = time.Minute
)

// client is a connection to a cluster: through the socket of a node on this
// machine, or with a token through any member. It is its own
// grpc.ClientConnInterface, so every call of the ControlClient is retried.
type client struct {
	pb.ControlClient
	// dataDir is the node's, if the connection is to its socket.
	dataDir string
	// header is the key and value that tell the node who calls.
	header []string
	conns  []*grpc.ClientConn
	// failovers counts the times that the client has moved on to the next of conns.
	failovers atomic.Uint32
}

func newClient(headerKey, headerValue string) *client {
	c := &client{header: []string{headerKey, headerValue}}
	c.ControlClient = pb.NewControlClient(c)
	return c
}

// newRequestID returns an id by which the leader recognizes a repeated request.
func newRequestID() string { return rand.Text()[:12] }

func (c *client) close() {
	for _, conn := range c.conns {
		conn.Close()
	}
}

func (c *client) currentConn() *grpc.ClientConn {
	return c.conns[int(c.failovers.Load())%len(c.conns)]
}

// Invoke repeats a call until there is a leader to take it. That is safe, because
// a call that changes something carries a request id.
func (c *client) Invoke(ctx context.Context, method string, req, reply any, opts ...grpc.CallOption) error {
	ctx = metadata.AppendToOutgoingContext(ctx, c.header...)
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()

	err := c.retry(ctx, func(func()) error {
		return c.currentConn().Invoke(ctx, method, req, reply, opts...)
	})
	return explainSendError(err, req)
}

// NewStream opens a stream once. To open it again after a failure, use readStream.
func (c *client) NewStream(
	ctx context.Context, desc *grpc.StreamDesc, method string, opts ...grpc.CallOption,
) (grpc.ClientStream, error) {
	ctx = metadata.AppendToOutgoingContext(ctx, c.header...)
	stream, err := c.currentConn().NewStream(ctx, desc, method, opts...)
	if err != nil {
		return nil, err
	}
	return clientStream{ClientStream: stream}, nil
}

// clientStream explains a request that cannot be sent, as Invoke does.
type clientStream struct{ grpc.ClientStream }

func (s clientStream) SendMsg(req any) error {
	return explainSendError(s.ClientStream.SendMsg(req), req)
}

// explainSendError replaces gRPC's error for a request that cannot be encoded.
// The only cause of that is a string, in whichever field, that is not UTF-8.
func explainSendError(err error, req any) error {
	if status.Code(err) != codes.Internal {
		return err
	}
	if _, marshalErr := proto.Marshal(req.(proto.Message)); marshalErr != nil {
		return exitf(exitUsage, "an argument is not UTF-8 text; check the encoding of the terminal or the script")
	}
	return err
}

// retry calls try again, on the next member, for as long as it fails with
// codes.Unavailable. It gives up once every member has been tried and
// leaderTimeout has passed. Both start anew if try calls progress, which a
// stream does to say that it had reached a leader.
func (c *client) retry(ctx context.Context, try func(progress func()) error) error {
	since := time.Now()
	tries := 0
	for {
		failovers := c.failovers.Load()
		progressed := false
		err := try(func() { progressed = true })
		if status.Code(err) != codes.Unavailable || ctx.Err() != nil {
			return err
		}

		tries++
		if progressed {
			since = time.Now()
			tries = 0
		}

		otherCluster := errors.Is(err, pki.ErrOtherCluster)
		// Waiting does not cure a token of another cluster, so one round is enough.
		hopeless := otherCluster && tries == len(c.conns)
		timedOut := tries >= len(c.conns) && time.Since(since) > leaderTimeout
		if hopeless || timedOut {
			return c.explainUnavailable(err, otherCluster)
		}

		// If several calls fail on one member, only the first of them moves on.
		c.failovers.CompareAndSwap(failovers, failovers+1)
		time.Sleep(retryInterval)
	}
}

// explainUnavailable says why no leader could be reached, and what to do about it.
func (c *client) explainUnavailable(err error, otherCluster bool) error {
	var addresses []string
	for _, conn := range c.conns {
		if conn.GetState() == connectivity.Ready {
			return fmt.Errorf("the cluster has no quorum (%s). Tasks keep running, but nothing can be read or changed "+
				"until more than half of the voters are up and can reach each other. "+
				"If they are gone for good, see `muster cluster recover --help`", status.Convert(err).Message())
		}
		addresses = append(addresses, strings.TrimPrefix(conn.Target(), passthroughScheme))
	}

	switch {
	case c.dataDir != "":
		return fmt.Errorf("the agent in %s does not answer; see that it is running", c.dataDir)
	case errors.Is(err, pki.ErrCertificateDates):
		return fmt.Errorf("the certificate of the member at %s has expired or is not yet valid by this machine's clock; "+
			"set the clock that is wrong", strings.Join(addresses, " or "))
	case otherCluster:
		return fmt.Errorf("the node at %s belongs to another cluster than MUSTER_TOKEN does, "+
			"or that is the second of its two ports; "+
			"use a token of that cluster, or set MUSTER_ADDR to a member's --listen", strings.Join(addresses, " or "))
	default:
		return fmt.Errorf("no member answers at %s; see that they are up and can be reached from here, "+
			"or name others in MUSTER_ADDR", strings.Join(addresses, ", "))
	}
}
