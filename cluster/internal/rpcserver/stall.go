package rpcserver

import (
	"context"
	"sync/atomic"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

// A reader of logs that has stopped reading holds a full window at each hop between it and the task's node.
// A few may, as a pager does. The calls of any more are ended, which frees all but their last few messages.

const (
	// stallTime is how long a message must wait for its reader to count as stalled.
	stallTime = 200 * time.Millisecond
	// maxStalledReaders is how many such calls a node keeps.
	maxStalledReaders = 16
)

// errStalled has the code on which a client asks again, from where it has got to.
var errStalled = status.Error(codes.Unavailable, "this reader has stalled while many others had; resume from the last cursors")

// stallGuard is a stream that gives up on its reader if too many others have stalled.
type stallGuard struct {
	grpc.ServerStream
	ctx     context.Context
	giveUp  context.CancelCauseFunc
	stalled *atomic.Int32 // counts the node's stalled readers
}

// guardAgainstStall calls serve with a stallGuard.
func guardAgainstStall(stream grpc.ServerStream, stalled *atomic.Int32, serve func(grpc.ServerStream) error) error {
	ctx, giveUp := context.WithCancelCause(stream.Context())
	defer giveUp(nil)
	err := serve(&stallGuard{ServerStream: stream, ctx: ctx, giveUp: giveUp, stalled: stalled})
	if stream.Context().Err() == nil && ctx.Err() != nil {
		return errStalled
	}
	return err
}

func (g *stallGuard) Context() context.Context { return g.ctx }

func (g *stallGuard) SendMsg(message any) error {
	if g.ctx.Err() != nil {
		return context.Cause(g.ctx)
	}
	// A send that is given up on cannot be waited for. It ends only once the handler has returned.
	sent := make(chan error, 1)
	go func() { sent <- g.ServerStream.SendMsg(message) }()
	select {
	case err := <-sent:
		return err
	case <-time.After(stallTime):
	}

	defer g.stalled.Add(-1)
	if g.stalled.Add(1) > maxStalledReaders {
		g.giveUp(errStalled)
		return errStalled
	}
	return <-sent
}
