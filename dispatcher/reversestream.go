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

// reverseStreamTimeout is how long a node has to open a stream that it is asked for.
const reverseStreamTimeout = 5 * time.Second

// reverseStream is a stream that the leader has asked a node to open. It joins
// two calls: the one that wants something of the node, in withReverseStream, and
// the node's own, in acceptReverseStream.
type reverseStream struct {
	node   string                 // the only node that may answer
	opened chan grpc.ServerStream // hands the node's stream over
	done   <-chan struct{}        // closed when the stream is no longer wanted
}

// withReverseStream asks a node to open a stream of type S, and calls use with
// it. newRequest builds the message that asks, around the id that the node must
// quote. The stream is closed when use returns, or ctx or the node's session ends.
func withReverseStream[S grpc.ServerStream](
	ctx context.Context,
	d *Dispatcher,
	node string,
	newRequest func(id string) *pb.LeaderMessage,
	use func(S) error,
) error {
	s := d.sessionOf(node)
	if s == nil {
		return fmt.Errorf("node %s is not connected", node)
	}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	stop := context.AfterFunc(s.ctx, cancel)
	defer stop()

	id := rand.Text()
	pending := &reverseStream{node: node, opened: make(chan grpc.ServerStream), done: ctx.Done()}
	d.addReverseStream(id, pending)
	defer d.removeReverseStream(id)
	s.enqueue(newRequest(id))

	select {
	case opened := <-pending.opened:
		stream, ok := opened.(S)
		if !ok {
			return fmt.Errorf("node %s has answered another question", node)
		}
		return use(stream)
	case <-time.After(reverseStreamTimeout):
		return fmt.Errorf("node %s does not answer", node)
	case <-ctx.Done():
		return disconnectedError(node)
	}
}

// acceptReverseStream hands a node's stream to the call that asked for it. It
// returns, and so closes the stream, when that call is done with it.
func (d *Dispatcher) acceptReverseStream(id string, stream grpc.ServerStream) error {
	d.mu.Lock()
	pending := d.reverseStreams[id]
	d.mu.Unlock()
	if pending == nil || pending.node != caller.Of(stream.Context()).Node {
		return status.Error(codes.NotFound, "nobody is waiting for this")
	}

	select {
	case pending.opened <- stream:
		<-pending.done
	case <-pending.done:
	}
	return status.Error(codes.Canceled, "the caller has what it wants")
}

func (d *Dispatcher) addReverseStream(id string, pending *reverseStream) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.reverseStreams[id] = pending
}

func (d *Dispatcher) removeReverseStream(id string) {
	d.mu.Lock()
	defer d.mu.Unlock()
	delete(d.reverseStreams, id)
}

func disconnectedError(node string) error { return fmt.Errorf("node %s has disconnected", node) }
