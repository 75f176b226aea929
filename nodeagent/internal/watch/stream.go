package watch

import (
	"context"
	"maps"
	"math/rand/v2"
	"sync"
	"time"

	"muster/internal/base/loop"
	"muster/pb"
)

const (
	// maxQueriesPerRequest keeps a request within what the leader accepts in one message.
	maxQueriesPerRequest = 1000

	minBackoff = 10 * time.Millisecond
	maxBackoff = 500 * time.Millisecond
)

// outbox is what has yet to be sent on the current stream.
type outbox struct {
	add     map[uint64]*entry // new queries, by id
	drop    []uint64          // the ids of queries that are no longer wanted
	applied bool              // the last response has been applied, so the leader may send the next
}

// Run keeps a stream to the leader open until ctx ends, but opens none while there is no query.
func (c *Client) Run(ctx context.Context) {
	for backoff := minBackoff; ctx.Err() == nil; backoff = min(2*backoff, maxBackoff) {
		if c.idle() {
			select {
			case <-c.wake:
			case <-ctx.Done():
			}
			continue
		}
		if answered := c.runStream(ctx); answered {
			backoff = minBackoff
		}
		loop.Sleep(ctx, backoff/2+rand.N(backoff))
	}
}

func (c *Client) idle() bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	return len(c.entries) == 0
}

// runStream serves one stream until it breaks, and reports whether the leader answered on it at all.
// The error is dropped, because the node's session meets the same trouble and reports it.
func (c *Client) runStream(ctx context.Context) (answered bool) {
	conn, err := c.leader(ctx)
	if err != nil {
		return false
	}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	stream, err := pb.NewDispatcherClient(conn).Watch(ctx)
	if err != nil {
		return false
	}

	c.openOutbox()
	defer c.closeOutbox()
	var sender sync.WaitGroup
	sender.Go(func() {
		defer cancel()
		c.sendRequests(ctx, stream)
	})
	defer sender.Wait()

	for {
		response, err := stream.Recv()
		if err != nil {
			cancel()
			return answered
		}
		answered = true
		c.apply(response)
		if c.AfterUpdate != nil {
			c.AfterUpdate()
		}
		c.acknowledge()
	}
}

// openOutbox queues every query, since the leader knows none on a new stream.
func (c *Client) openOutbox() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.outbox = &outbox{add: maps.Clone(c.byID)}
}

func (c *Client) closeOutbox() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.outbox = nil
}

// sendRequests sends what comes into the outbox, until ctx ends or the stream breaks.
func (c *Client) sendRequests(ctx context.Context, stream pb.Dispatcher_WatchClient) {
	for ctx.Err() == nil {
		req := c.nextRequest()
		if req == nil {
			select {
			case <-c.wake:
			case <-ctx.Done():
			}
			continue
		}
		if err := stream.Send(req); err != nil {
			return
		}
	}
}

// nextRequest takes one request's worth out of the outbox. It returns nil if the outbox is empty.
func (c *Client) nextRequest() *pb.WatchRequest {
	c.mu.Lock()
	defer c.mu.Unlock()
	o := c.outbox
	if len(o.add) == 0 && len(o.drop) == 0 && !o.applied {
		return nil
	}

	req := &pb.WatchRequest{Add: map[uint64]*pb.Query{}, Drop: o.drop, Applied: o.applied}
	o.drop = nil
	o.applied = false
	for id, e := range o.add {
		req.Add[id] = &pb.Query{Kind: e.Kind, Name: e.Name, Alloc: e.Alloc}
		delete(o.add, id)
		if len(req.Add) == maxQueriesPerRequest {
			break
		}
	}
	return req
}

// apply takes in a response.
func (c *Client) apply(response *pb.WatchResponse) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, answer := range response.Answers {
		if e := c.byID[answer.Query]; e != nil {
			e.update(answer)
		}
	}
}

// acknowledge lets the leader send the next response.
func (c *Client) acknowledge() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.outbox.applied = true
	loop.Notify(c.wake)
}
