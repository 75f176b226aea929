package store

import (
	"context"
	"iter"
	"time"

	"google.golang.org/protobuf/proto"

	"muster/pb"
)

// Trigger asks for one run of a job.
type Trigger struct {
	Job JobKey
	By  string
	// Confined says that a token of the job's namespace asks.
	Confined bool
	// Run holds the request's id and its inputs.
	Run *pb.Run
	// Check may refuse the trigger, given the state that it would be committed
	// in. It may be called more than once, and from another goroutine.
	Check func(*State) error
}

// queuedTrigger is a Trigger with its outcome.
type queuedTrigger struct {
	Trigger
	noRoom  error // why the store can take no new run, if it cannot
	receipt *pb.Receipt
	err     error
}

// Trigger launches a run, in one transaction with the job's other triggers that
// are waiting. If ctx ends while it waits, nothing is written.
func (s *Store) Trigger(ctx context.Context, trigger Trigger) (*pb.Receipt, error) {
	q := &queuedTrigger{Trigger: trigger, noRoom: s.makeRoom(runKind.quota.people)}
	err := commitInBatch(ctx, s, trigger.Job.key(jobKind), q, func(triggers iter.Seq[*queuedTrigger]) (bool, error) {
		var t txn
		s.View(func(state *State) {
			c := state.Change(trigger.Job, time.Now(), "")
			c.triggerAll(triggers)
			c.addTo(&t)
		})
		return len(t.writes) > 0, s.send(&t)
	})
	if err != nil {
		return nil, err
	}
	return q.receipt, q.err
}

// triggerAll adds triggers until the change is large enough. They share the
// change, so each sees the runs of those before it.
func (c *Change) triggerAll(triggers iter.Seq[*queuedTrigger]) {
	var size int
	for q := range triggers {
		runsBefore := len(c.Runs)
		c.by = q.By
		q.receipt, q.err = c.ApplyOnce(q.Run.Request, func() (pb.Receipt_Effect, error) { return c.triggerOne(q) })
		for _, run := range c.Runs[runsBefore:] {
			size += proto.Size(run.Record)
		}
		if size >= maxBatchBytes {
			return
		}
	}
}

func (c *Change) triggerOne(q *queuedTrigger) (pb.Receipt_Effect, error) {
	if err := q.Check(c.state); err != nil {
		return pb.Receipt_no_effect, err
	}
	if c.job == nil {
		return refuse("job %s has been purged", c.Key.Name)
	}
	// A retry adds nothing, so it succeeds however full the store is.
	if q.noRoom != nil && c.runOfRequest(q.Run.Request) == nil {
		return pb.Receipt_no_effect, q.noRoom
	}
	if !q.Confined {
		return c.Trigger(proto.CloneOf(q.Run))
	}

	// The change is shared with other triggers, so a denial must come before anything is added.
	if err := c.state.CheckAllowed(c.spec()); err != nil {
		return pb.Receipt_no_effect, err
	}
	effect, err := c.Trigger(proto.CloneOf(q.Run))
	if err == nil {
		c.markConfined()
	}
	return effect, err
}
