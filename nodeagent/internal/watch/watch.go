// Package watch keeps what a node's templates and DNS need to know of the
// cluster. One stream to the leader carries all their queries. The answers are
// held in memory alone, and stay as they were while there is no leader.
package watch

import (
	"context"
	"errors"
	"maps"
	"slices"
	"strings"
	"sync"

	"google.golang.org/grpc"
	"google.golang.org/protobuf/proto"

	"muster/internal/base/loop"
	"muster/pb"
)

// Query is a pb.Query that can be compared.
type Query struct {
	Kind        pb.Query_Kind
	Name, Alloc string
}

// Client is a node's end of the stream.
type Client struct {
	leader func(context.Context) (*grpc.ClientConn, error)
	news   chan struct{} // receives when there may be something to send

	mu      sync.Mutex // guards the fields below, and every entry and Interest
	entries map[Query]*entry
	byID    map[uint64]*entry
	lastID  uint64
	outbox  *outbox // nil while there is no stream
}

// entry is a query that someone holds.
type entry struct {
	Query
	id        uint64
	holders   map[*Interest]struct{}
	waiters   int
	known     chan struct{} // closed by the first answer
	answer    *pb.Answer    // without its instances
	instances map[string]*pb.Instance
	whole     *pb.Answer // with them, once it has been asked for
}

// New returns a client. leader waits until there is one.
func New(leader func(context.Context) (*grpc.ClientConn, error)) *Client {
	return &Client{leader: leader, news: make(chan struct{}, 1), entries: map[Query]*entry{}, byID: map[uint64]*entry{}}
}

func (c *Client) entry(q Query) *entry {
	e := c.entries[q]
	if e == nil {
		c.lastID++
		e = &entry{Query: q, id: c.lastID, holders: map[*Interest]struct{}{}, known: make(chan struct{})}
		c.entries[q], c.byID[e.id] = e, e
		if c.outbox != nil {
			c.outbox.add[e.id] = e
		}
		loop.Poke(c.news)
	}
	return e
}

func (c *Client) dropIfUnused(e *entry) {
	if len(e.holders)+e.waiters > 0 {
		return
	}
	delete(c.entries, e.Query)
	delete(c.byID, e.id)
	if c.outbox != nil {
		delete(c.outbox.add, e.id)
		c.outbox.drop = append(c.outbox.drop, e.id)
		loop.Poke(c.news)
	}
}

// take tells the holders only of an answer that differs, which the first from a new leader seldom does.
func (e *entry) take(answer *pb.Answer) {
	first, changed, next := e.answer == nil, len(answer.Gone) > 0, e.instances
	if !answer.Diff {
		next = make(map[string]*pb.Instance, len(answer.Instances))
	}
	for _, i := range answer.Instances {
		changed = changed || !proto.Equal(i, e.instances[i.Id])
		next[i.Id] = i
	}
	for _, id := range answer.Gone {
		delete(next, id)
	}
	rest := &pb.Answer{Refusal: answer.Refusal, Services: answer.Services, Variables: answer.Variables}
	changed = changed || len(next) != len(e.instances) || !proto.Equal(rest, e.answer)
	if e.answer, e.instances = rest, next; first {
		close(e.known)
	} else if changed {
		e.whole = nil
		for holder := range e.holders {
			loop.Poke(holder.changed)
		}
	}
}

func (e *entry) read() (*pb.Answer, error) {
	if e.answer.Refusal != "" {
		return nil, errors.New(e.answer.Refusal)
	}
	if e.whole == nil {
		byID := func(a, b *pb.Instance) int { return strings.Compare(a.Id, b.Id) }
		e.whole = &pb.Answer{Services: e.answer.Services, Variables: e.answer.Variables, Instances: slices.SortedFunc(maps.Values(e.instances), byID)}
	}
	return e.whole, nil
}

// Interest is the queries that one user has asked, whose answers are kept up for it.
type Interest struct {
	client  *Client
	changed chan struct{}
	held    map[*entry]bool // true if asked since the last sweep
}

// Interest returns one that holds nothing. It must be closed.
func (c *Client) Interest() *Interest {
	return &Interest{client: c, changed: make(chan struct{}, 1), held: map[*entry]bool{}}
}

// Changed receives when an answer that is held has changed.
func (i *Interest) Changed() <-chan struct{} { return i.changed }

// Ask returns the latest answer, which the caller must not change. It waits only if there has never been one.
func (i *Interest) Ask(ctx context.Context, q Query) (*pb.Answer, error) {
	c := i.client
	c.mu.Lock()
	defer c.mu.Unlock()
	q.Name = strings.ToValidUTF8(q.Name, "?") // or it could not be sent, and neither could any other
	e := c.entry(q)
	if e.answer == nil {
		e.waiters++
		c.mu.Unlock()
		select {
		case <-e.known:
		case <-ctx.Done():
		}
		c.mu.Lock()
		e.waiters--
	}
	if e.answer == nil {
		c.dropIfUnused(e)
		return nil, context.Cause(ctx)
	}
	i.held[e], e.holders[i] = true, struct{}{}
	return e.read()
}

// Len returns how many queries are held.
func (i *Interest) Len() int {
	i.client.mu.Lock()
	defer i.client.mu.Unlock()
	return len(i.held)
}

// Sweep lets go of what has not been asked since the last sweep.
func (i *Interest) Sweep() {
	i.client.mu.Lock()
	defer i.client.mu.Unlock()
	for e, asked := range i.held {
		if i.held[e] = false; !asked {
			delete(i.held, e)
			delete(e.holders, i)
			i.client.dropIfUnused(e)
		}
	}
}

// Close lets go of everything.
func (i *Interest) Close() {
	i.Sweep()
	i.Sweep()
}
