package watch

import (
	"context"
	"strings"

	"muster/pb"
)

// Interest holds the queries that one user has asked. Their answers are kept current until it releases them.
type Interest struct {
	client  *Client
	changed chan struct{}
	held    map[*entry]bool // the value is true if the query was asked since the last Sweep
}

// NewInterest returns an Interest that holds nothing yet. It must be closed.
func (c *Client) NewInterest() *Interest {
	return &Interest{client: c, changed: make(chan struct{}, 1), held: map[*entry]bool{}}
}

// Changed is signalled when the answer to a query that is held has changed.
func (i *Interest) Changed() <-chan struct{} { return i.changed }

// Ask returns the latest answer to q, which the caller must not change, and
// holds the query. It waits only if the query has had no answer yet.
func (i *Interest) Ask(ctx context.Context, q Query) (*pb.Answer, error) {
	// Protobuf refuses invalid UTF-8, so one such name would hold back every query in its request.
	q.Name = strings.ToValidUTF8(q.Name, "?")

	c := i.client
	c.mu.Lock()
	defer c.mu.Unlock()
	e := c.entryLocked(q)
	if e.answer == nil {
		e.waiters++
		c.mu.Unlock()
		select {
		case <-e.answered:
		case <-ctx.Done():
		}
		c.mu.Lock()
		e.waiters--
	}
	if e.answer == nil {
		c.dropIfUnusedLocked(e)
		return nil, context.Cause(ctx)
	}

	i.holdLocked(e)
	return e.read()
}

// Peek is Ask that never waits. It returns nil until there is an answer, and Changed is then signalled.
func (i *Interest) Peek(q Query) *pb.Answer {
	q.Name = strings.ToValidUTF8(q.Name, "?")
	i.client.mu.Lock()
	defer i.client.mu.Unlock()
	e := i.client.entryLocked(q)
	i.holdLocked(e)
	if e.answer == nil {
		return nil
	}
	answer, _ := e.read() // A refusal is no answer.
	return answer
}

func (i *Interest) holdLocked(e *entry) {
	i.held[e] = true
	e.interests[i] = struct{}{}
}

// Len returns how many queries are held.
func (i *Interest) Len() int {
	i.client.mu.Lock()
	defer i.client.mu.Unlock()
	return len(i.held)
}

// Sweep releases the queries that have not been asked since the last Sweep.
func (i *Interest) Sweep() {
	i.client.mu.Lock()
	defer i.client.mu.Unlock()
	for e, asked := range i.held {
		if asked {
			i.held[e] = false
		} else {
			i.releaseLocked(e)
		}
	}
}

// Close releases every query.
func (i *Interest) Close() {
	i.client.mu.Lock()
	defer i.client.mu.Unlock()
	for e := range i.held {
		i.releaseLocked(e)
	}
}

func (i *Interest) releaseLocked(e *entry) {
	delete(i.held, e)
	delete(e.interests, i)
	i.client.dropIfUnusedLocked(e)
}

// maxFollowedServices is how many services a ServiceLookUp keeps up with before it drops those that are no longer asked for.
const maxFollowedServices = 10_000

// ServiceLookUp returns a function that looks a service up, and follows it from then on.
func (c *Client) ServiceLookUp() func(ctx context.Context, name string) (*pb.Answer, error) {
	services := c.NewInterest()
	return func(ctx context.Context, name string) (*pb.Answer, error) {
		if services.Len() >= maxFollowedServices {
			services.Sweep()
		}
		return services.Ask(ctx, Query{Kind: pb.Query_service, Name: name})
	}
}
