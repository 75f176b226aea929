package dispatcher

import (
	"context"
	"crypto/rand"
	"fmt"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"muster/internal/auth/caller"
	"muster/pb"
)

// The leader does not dial a node for its logs or its tasks. It asks over the session for a stream, which
// the node opens, so this works wherever the node can reach the leader.

// summonsPatience is how long a node has to open the stream.
const summonsPatience = 5 * time.Second

// summons is a request that waits for the node's stream.
type summons struct {
	node    string
	streams chan grpc.ServerStream
	ctx     context.Context
}

// summon sends a node the message that ask makes of an id, and calls use with the stream that comes of it.
func summon[S grpc.ServerStream](ctx context.Context, d *Dispatcher, node string, ask func(id string) *pb.LeaderMessage, use func(S) error) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	id, waiting := rand.Text(), &summons{node, make(chan grpc.ServerStream), ctx}

	current := d.roster.linkOf(node)
	d.mu.Lock()
	s := d.sessions[current]
	d.summoned[id] = waiting
	d.mu.Unlock()
	defer func() {
		d.mu.Lock()
		defer d.mu.Unlock()
		delete(d.summoned, id)
	}()
	if s == nil {
		return fmt.Errorf("node %s is not connected", node)
	}
	defer context.AfterFunc(s.ctx, cancel)()
	s.post(ask(id))

	select {
	case stream := <-waiting.streams:
		if stream, ok := stream.(S); ok {
			return use(stream)
		}
		return fmt.Errorf("node %s has answered another question", node)
	case <-time.After(summonsPatience):
		return fmt.Errorf("node %s does not answer", node)
	case <-ctx.Done():
		return disconnected(node)
	}
}

func disconnected(node string) error { return fmt.Errorf("node %s has disconnected", node) }

// lend hands a node's stream to the call that summoned it, until that is done.
func (d *Dispatcher) lend(id string, stream grpc.ServerStream) error {
	d.mu.Lock()
	waiting := d.summoned[id]
	d.mu.Unlock()
	if waiting == nil || waiting.node != caller.Of(stream.Context()).Node {
		return status.Error(codes.NotFound, "nobody is waiting for this")
	}
	select {
	case waiting.streams <- stream:
		<-waiting.ctx.Done()
	case <-waiting.ctx.Done():
	}
	return status.Error(codes.Canceled, "the caller has what it wants")
}
