package control

import (
	"context"
	"time"

	"muster/internal/job/logline"
	"muster/pb"
)

// backlogTimeout is how long the merge waits for a node. What that sends later comes after the others' output.
const backlogTimeout = 5 * time.Second

// logBacklog merges by time the output that several nodes had when a call began.
type logBacklog struct {
	forward func(*pb.LogChunk) error
	feeds   []*logFeed
	merged  chan struct{} // closed when the merge is over
}

func newLogBacklog(forward func(*pb.LogChunk) error) *logBacklog {
	return &logBacklog{forward: forward, merged: make(chan struct{})}
}

// logFeed takes the replies to one request.
type logFeed struct {
	backlog *logBacklog
	chunks  chan *pb.LogChunk // to the merge, which takes nil for the end
}

// newFeed returns a feed. Unless it is to be merged, its chunks wait until the others' have been.
func (b *logBacklog) newFeed(merged bool) *logFeed {
	f := &logFeed{backlog: b}
	if merged {
		f.chunks = make(chan *pb.LogChunk)
		b.feeds = append(b.feeds, f)
	}
	return f
}

// take gives a reply's chunk to the merge, or sends it on if that is over.
func (f *logFeed) take(reply *pb.LogReply) error {
	if reply.CaughtUp {
		f.catchUp()
		return nil
	}
	select {
	case f.chunks <- reply.Chunk:
		return nil
	case <-f.backlog.merged:
		return f.backlog.forward(reply.Chunk)
	}
}

// catchUp ends the feed's part in the merge, and waits until that is over.
func (f *logFeed) catchUp() {
	select {
	case f.chunks <- nil:
	case <-f.backlog.merged:
	}
	<-f.backlog.merged
}

// merge sends the feeds' chunks until each has caught up.
func (b *logBacklog) merge(ctx context.Context) error {
	defer close(b.merged)
	// The nodes work at the same time, so they share the wait for their first chunks.
	firstDue, cancel := context.WithTimeout(ctx, backlogTimeout)
	defer cancel()

	var sources []logline.Source
	for _, f := range b.feeds {
		overdue := firstDue.Done()
		sources = append(sources, func() *pb.LogChunk {
			defer func() { overdue = ctx.Done() }()
			return f.next(overdue)
		})
	}
	return logline.Merge(sources, b.forward)
}

// next returns the feed's next chunk, or nil if it has caught up or is too slow. A chunk that is ready is always taken.
func (f *logFeed) next(overdue <-chan struct{}) *pb.LogChunk {
	select {
	case chunk := <-f.chunks:
		return chunk
	default:
	}
	select {
	case chunk := <-f.chunks:
		return chunk
	case <-overdue:
	case <-time.After(backlogTimeout):
	}
	return nil
}
