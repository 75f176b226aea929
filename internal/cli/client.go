package cli

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"strings"
	"sync/atomic"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/connectivity"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"muster/internal/auth/pki"
	"muster/pb"
)

const (
	// patience is how long a command keeps trying while there is no leader. It
	// is enough for an election, and for a second if the first is a tie.
	patience = 5 * time.Second
	// callLimit ends a call that a leader has taken and does not answer.
	callLimit = time.Minute

	defaultPort = "7460"
)

// client is a connection to a cluster: through one node's socket, or with a token through any member.
type client struct {
	pb.ControlClient
	dir     string // of the node, if it is on this machine
	header  []string
	conns   []*grpc.ClientConn
	current atomic.Uint32 // counts the times that it has moved on to the next of conns
}

func (c *client) close() {
	for _, conn := range c.conns {
		conn.Close()
	}
}

func (c *client) conn() *grpc.ClientConn { return c.conns[int(c.current.Load())%len(c.conns)] }

// Invoke repeats a call until there is a leader to take it. Calls that change
// something carry an id, so that is safe.
func (c *client) Invoke(ctx context.Context, method string, req, reply any, opts ...grpc.CallOption) error {
	ctx, cancel := context.WithTimeout(metadata.AppendToOutgoingContext(ctx, c.header...), callLimit)
	defer cancel()
	return c.persist(ctx, func(func()) error { return c.conn().Invoke(ctx, method, req, reply, opts...) })
}

// NewStream implements grpc.ClientConnInterface, with Invoke.
func (c *client) NewStream(ctx context.Context, desc *grpc.StreamDesc, method string, opts ...grpc.CallOption) (grpc.ClientStream, error) {
	return c.conn().NewStream(metadata.AppendToOutgoingContext(ctx, c.header...), desc, method, opts...)
}

// persist calls try until it ends in anything but the cluster's being
// unavailable, or until patience has passed, and every member has been tried, with no call of progress.
func (c *client) persist(ctx context.Context, try func(progress func()) error) error {
	for since, tries := time.Now(), 1; ; tries++ {
		progressed, tried := false, c.current.Load()
		err := try(func() { progressed = true })
		if status.Code(err) != codes.Unavailable || ctx.Err() != nil {
			return err
		}
		if progressed {
			since, tries = time.Now(), 0
		}
		foreign := strings.Contains(err.Error(), pki.ErrOtherCluster.Error()) // gRPC keeps only the text
		if tries >= len(c.conns) && (time.Since(since) > patience || foreign && tries == len(c.conns)) {
			return c.unavailable(err, foreign)
		}
		c.current.CompareAndSwap(tried, tried+1)
		time.Sleep(20 * time.Millisecond)
	}
}

func (c *client) unavailable(err error, foreign bool) error {
	var addresses []string
	for _, conn := range c.conns {
		if addresses = append(addresses, strings.TrimPrefix(conn.Target(), "passthrough:///")); conn.GetState() == connectivity.Ready {
			return fmt.Errorf("the cluster has no quorum (%s). Tasks keep running, but nothing can be read or changed "+
				"until more than half of the voters are up and can reach each other. If they are gone for good, see `muster cluster recover --help`",
				status.Convert(err).Message())
		}
	}
	switch {
	case c.dir != "":
		return fmt.Errorf("the agent in %s does not answer; see that it is running", c.dir)
	case pki.IsDateError(err):
		return fmt.Errorf("the certificate of the member at %s has expired or is not yet valid by this machine's clock; set the clock that is wrong",
			strings.Join(addresses, " or "))
	case foreign:
		return fmt.Errorf("the node at %s belongs to another cluster than MUSTER_TOKEN does, or that is the second of its two ports; "+
			"use a token of that cluster, or set MUSTER_ADDR to a member's --listen", strings.Join(addresses, " or "))
	}
	return fmt.Errorf("no member answers at %s; see that they are up and can be reached from here, or name others in MUSTER_ADDR", strings.Join(addresses, ", "))
}

// receive calls take for each message of a stream, and opens it again if the leader changes.
func receive[T any](ctx context.Context, c *client, open func() (grpc.ServerStreamingClient[T], error), take func(*T) error) error {
	return c.persist(ctx, func(progress func()) error {
		stream, err := open()
		if err != nil {
			return err
		}
		for opened := time.Now(); ; {
			message, err := stream.Recv()
			// A quiet stream that lasted longer than a node waits for a leader had one.
			if err == nil || time.Since(opened) > patience/2 {
				progress()
			}
			if err == nil {
				err = take(message)
			}
			if errors.Is(err, io.EOF) {
				return nil
			} else if err != nil {
				return err
			}
		}
	})
}

func (in *invocation) jobRef(name string) *pb.JobRef {
	return &pb.JobRef{Namespace: in.String("namespace"), Name: name}
}

func requestID() string { return rand.Text()[:12] }
