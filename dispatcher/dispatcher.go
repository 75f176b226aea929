// Package dispatcher is the leader's side of the node agents: their sessions
// and heartbeats, the stream of each node's assignment set, and the intake of
// their statuses. It decides nothing about what runs where. It also answers
// what nodes ask about services and variables, in watch.go and hub.go.
//
// Its own decisions have no clock and no I/O, and are in roster.go, liveness.go
// and set.go. dispatcher.go and session.go are the goroutines around them.
package dispatcher

import (
	"context"
	"log/slog"
	"sync"
	"time"

	"muster/internal/auth/keyring"
	"muster/internal/base/groupcommit"
	"muster/internal/metrics"
	"muster/pb"
	"muster/store"
)

// Dispatcher serves the agents for one term of leadership.
type Dispatcher struct {
	pb.UnimplementedDispatcherServer

	store     *store.Store
	meter     *metrics.Leader
	log       *slog.Logger
	statuses  groupcommit.Batcher[store.Report]
	nodeEdits groupcommit.Batcher[nodeEdit]
	roster    *roster
	pace      pace
	hub       *hub

	mu       sync.Mutex // guards the fields below
	sessions map[*link]*session
	summoned map[string]*summons
}

// New returns a dispatcher for the store's term. self names the leader's own node,
// and secret opens the variables.
func New(st *store.Store, self string, secret keyring.Key, meter *metrics.Leader, log *slog.Logger) *Dispatcher {
	d := &Dispatcher{
		store: st, meter: meter, log: log, roster: newRoster(self, time.Now(), log),
		sessions: map[*link]*session{}, summoned: map[string]*summons{},
	}
	d.hub = newHub(st, secret)
	d.statuses.Flush, d.statuses.Enough = d.commitStatuses, statusesPerTxn/2
	d.nodeEdits.Flush = d.commitNodeEdits
	return d
}

// Run serves until the term ends. predecessor names the last leader's node,
// which is not waited for.
func (d *Dispatcher) Run(predecessor string) error {
	ctx := d.store.Term()
	feed := d.store.Feed()
	defer feed.Close()
	var watching sync.WaitGroup
	defer watching.Wait()
	watching.Go(func() { d.hub.run(ctx) })

	var expected store.Set[string]
	d.store.View(func(state *store.State) { expected = expectedBack(state, predecessor) })
	gathering := time.After(gatherPatience)
	deadlines := time.NewTimer(0)
	defer deadlines.Stop()
	still := time.NewTimer(lull)
	defer still.Stop()
	for {
		select {
		case <-feed.Wake():
			feed.Take(func(state *store.State, delta *store.Delta) { d.roster.changed(state, delta, time.Now()) })
			still.Reset(lull)
			continue
		case <-still.C:
			d.pace.endRests()
			continue
		case <-deadlines.C:
			deadlines.Reset(d.enforceDeadlines())
			continue
		case <-d.roster.moved:
		case <-gathering:
			clear(expected)
		case <-ctx.Done():
			return context.Cause(ctx)
		}
		if notes := d.roster.takeFlipped(expected); notes != nil {
			d.store.Note(notes...)
		}
	}
}

// enforceDeadlines returns how long nothing more can fall due.
func (d *Dispatcher) enforceDeadlines() time.Duration {
	var due overdue
	d.store.View(func(state *store.State) { due = d.roster.review(state, time.Now()) })
	if len(due.unheard) > 0 {
		d.store.Note(store.NoteUnheard(due.unheard...))
	}
	if len(due.edits) > 0 {
		if err := d.nodeEdits.Do(due.edits...); err != nil && d.store.Term().Err() == nil {
			d.log.Error("cannot record that nodes are silent", "error", err)
		}
	}
	return time.Until(due.next)
}

// commitNodeEdits is the one way in which the dispatcher writes nodes, so a
// node's return and its timeout are applied in the order in which they happened.
func (d *Dispatcher) commitNodeEdits(all []nodeEdit) error {
	for len(all) > 0 {
		var edits map[string]store.NodeEdit
		edits, all = oneTransaction(all)
		if err := d.store.EditNodes(time.Now(), edits); err != nil {
			return err
		}
	}
	return nil
}
