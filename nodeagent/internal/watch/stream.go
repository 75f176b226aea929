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

// perRequest keeps a request within what the leader takes in one message.
const perRequest = 1000

// outbox is what the stream has yet to send.
type outbox struct {
	add     map[uint64]*entry
	drop    []uint64
	applied bool
}

// Run holds one stream after another until ctx ends, but opens none while there is no query.
func (c *Client) Run(ctx context.Context) {
	const shortest, longest = 10 * time.Millisecond, 500 * time.Millisecond
	for pause := shortest; ctx.Err() == nil; pause = min(2*pause, longest) {
		var wake <-chan struct{}
		var retry <-chan time.Time
		c.mu.Lock()
		idle := len(c.entries) == 0
		c.mu.Unlock()
		if idle {
			wake = c.news
		} else {
			if c.stream(ctx) {
				pause = shortest
			}
			retry = time.After(pause/2 + rand.N(pause))
		}
		select {
		case <-wake:
		case <-retry:
		case <-ctx.Done():
		}
	}
}

// stream reports whether it got any answer. Why it ended is no news: the node's session meets the same.
func (c *Client) stream(ctx context.Context) (answered bool) {
	conn, err := c.leader(ctx)
	if err != nil {
		return false
	}
	ctx, end := context.WithCancel(ctx)
	var sending sync.WaitGroup
	defer c.setOutbox(false)
	defer sending.Wait()
	defer end()
	stream, err := pb.NewDispatcherClient(conn).Watch(ctx)
	if err != nil {
		return false
	}
	c.setOutbox(true)
	sending.Go(func() {
		for ctx.Err() == nil {
			if req := c.nextRequest(); req == nil {
				select {
				case <-c.news:
				case <-ctx.Done():
				}
			} else if stream.Send(req) != nil {
				end()
			}
		}
	})
	for ; ; answered = true {
		response, err := stream.Recv()
		if err != nil {
			return answered
		}
		c.apply(response)
	}
}

func (c *Client) setOutbox(open bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.outbox = nil; open {
		c.outbox = &outbox{add: maps.Clone(c.byID)}
	}
}

// nextRequest returns nil if there is nothing to say.
func (c *Client) nextRequest() *pb.WatchRequest {
	c.mu.Lock()
	defer c.mu.Unlock()
	o := c.outbox
	if len(o.add)+len(o.drop) == 0 && !o.applied {
		return nil
	}
	req := &pb.WatchRequest{Add: map[uint64]*pb.Query{}, Drop: o.drop, Applied: o.applied}
	o.drop, o.applied = nil, false
	for id, e := range o.add {
		req.Add[id] = &pb.Query{Kind: e.Kind, Name: e.Name, Alloc: e.Alloc}
		if delete(o.add, id); len(req.Add) == perRequest {
			break
		}
	}
	return req
}

func (c *Client) apply(response *pb.WatchResponse) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, answer := range response.Answers {
		if e := c.byID[answer.Query]; e != nil {
			e.take(answer)
		}
	}
	c.outbox.applied = true
	loop.Poke(c.news)
}
