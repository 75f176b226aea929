// Package watch keeps what a node's templates and DNS need to know of the
// cluster. One stream to the leader carries all their queries. The answers are
// held in memory alone, and stay as they were while there is no leader.
//
// Each user has an [Interest], through which it asks its queries and hears of
// changes. A query stays on the stream for as long as some Interest holds it.
// The leader answers it at once and again at each change, and sends no further
// response until the client has said that it has applied the last one. A new
// stream begins with all the queries that are held.
//
// [Client.Run] receives on the stream, and starts one goroutine that sends on it.
// Client.mu is the only lock.
package watch

import (
	"context"
	"sync"

	"google.golang.org/grpc"

	"muster/internal/base/loop"
	"muster/pb"
)

// Query is a pb.Query that can be the key of a map.
type Query struct {
	Kind        pb.Query_Kind
	Name, Alloc string
}

// Client is a node's end of the stream.
type Client struct {
	// AfterUpdate, if set before Run, is called once new answers can be read, and before the leader is told so.
	AfterUpdate func()

	leader func(context.Context) (*grpc.ClientConn, error)
	wake   chan struct{} // signalled when there may be something to send

	mu      sync.Mutex // guards the fields below, and every entry and Interest
	entries map[Query]*entry
	byID    map[uint64]*entry
	lastID  uint64
	outbox  *outbox // nil while there is no stream
}

// New returns a client. leader returns a connection to the leader, and blocks until there is one.
func New(leader func(context.Context) (*grpc.ClientConn, error)) *Client {
	return &Client{
		leader:  leader,
		wake:    make(chan struct{}, 1),
		entries: map[Query]*entry{},
		byID:    map[uint64]*entry{},
	}
}

// entryLocked returns the entry for q. If it is new, the query is queued for the leader.
func (c *Client) entryLocked(q Query) *entry {
	if e := c.entries[q]; e != nil {
		return e
	}
	c.lastID++
	e := &entry{Query: q, id: c.lastID, interests: map[*Interest]struct{}{}, answered: make(chan struct{})}
	c.entries[q] = e
	c.byID[e.id] = e
	if c.outbox != nil {
		c.outbox.add[e.id] = e
	}
	loop.Notify(c.wake)
	return e
}

// dropIfUnusedLocked forgets an entry that nobody holds or waits for, and tells the leader.
func (c *Client) dropIfUnusedLocked(e *entry) {
	if len(e.interests) > 0 || e.waiters > 0 {
		return
	}
	delete(c.entries, e.Query)
	delete(c.byID, e.id)
	if c.outbox != nil {
		delete(c.outbox.add, e.id)
		c.outbox.drop = append(c.outbox.drop, e.id)
		loop.Notify(c.wake)
	}
}
