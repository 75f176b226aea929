package dispatcher

import (
	"context"
	"log/slog"
	"sync"
	"sync/atomic"
	"time"

	"muster/internal/auth/keyring"
	"muster/internal/base/groupcommit"
	"muster/internal/discovery"
	"muster/internal/metrics"
	"muster/internal/usage"
	"muster/pb"
	"muster/store"
)

// reconnectTimeout is how long a new leader waits for the nodes to reconnect
// before it offers any of them work. Otherwise the first would get all of it.
const reconnectTimeout = 500 * time.Millisecond

// Dispatcher serves the agents for one leadership.
type Dispatcher struct {
	pb.UnimplementedDispatcherServer

	// UsageTable holds what the nodes have reported that they use.
	UsageTable usage.Table

	store      *store.Store
	secretKeys func() keyring.Ring // opens sealed variables
	metrics    *metrics.Leader
	log        *slog.Logger

	tracker   *nodeTracker
	limiter   updateLimiter
	publisher *discovery.Publisher
	peers     peerHub
	// networkSettings is replaced, and never changed. It is nil until Run has begun.
	networkSettings atomic.Pointer[pb.NetworkSettings]

	// These let the writes of many sessions share a transaction.
	statuses  groupcommit.Batcher[store.StatusReport]
	nodeEdits groupcommit.Batcher[nodeEdit]

	mu             sync.Mutex // guards the fields below
	sessions       map[*sessionState]*session
	reverseStreams map[string]*reverseStream // by request id
}

// New returns a dispatcher for the store's leadership. self names the leader's
// own node, and secretKeys opens the variables.
func New(st *store.Store, self string, secretKeys func() keyring.Ring, leaderMetrics *metrics.Leader, log *slog.Logger) *Dispatcher {
	d := &Dispatcher{
		store:          st,
		secretKeys:     secretKeys,
		metrics:        leaderMetrics,
		log:            log,
		tracker:        newNodeTracker(self, time.Now(), log),
		publisher:      discovery.NewPublisher(st),
		sessions:       map[*sessionState]*session{},
		reverseStreams: map[string]*reverseStream{},
	}
	d.statuses.Flush = d.commitStatuses
	d.statuses.FullAt = maxStatusesPerTxn / 2
	d.nodeEdits.Flush = d.commitNodeEdits
	return d
}

// Run serves until the leadership ends. predecessor names the last leader's
// node. It has probably failed, so Run does not wait for it to reconnect.
func (d *Dispatcher) Run(predecessor string) error {
	leadership := d.store.Context()
	feed := d.store.Feed()
	defer feed.Close()

	var publishing sync.WaitGroup
	defer publishing.Wait()
	publishing.Go(d.publisher.Run)
	publishing.Go(d.sweepAddresses)

	var awaited store.Set[string]
	d.store.View(func(state *store.State) {
		awaited = nodesToAwait(state, predecessor)
		d.updateNetworkSettings(state, store.NewDelta())
	})
	stopAwaiting := time.After(reconnectTimeout)

	deadline := time.NewTimer(0)
	defer deadline.Stop()
	quiet := time.NewTimer(quietPeriod)
	defer quiet.Stop()

	for {
		select {
		case <-feed.Wake():
			feed.Take(func(state *store.State, delta *store.Delta) {
				d.tracker.applyDelta(state, delta, time.Now())
				d.peers.applyDelta(state, delta)
				d.updateNetworkSettings(state, delta)
			})
			quiet.Reset(quietPeriod)
		case <-quiet.C:
			d.limiter.reset()
		case <-deadline.C:
			next := d.enforceDeadlines()
			deadline.Reset(time.Until(next))
		case <-d.tracker.onlineChanged:
			d.noteOnline(awaited)
		case <-stopAwaiting:
			clear(awaited)
			d.noteOnline(awaited)
		case <-leadership.Done():
			return context.Cause(leadership)
		}
	}
}

// noteOnline tells the store which nodes can take work, unless some are still awaited.
func (d *Dispatcher) noteOnline(awaited store.Set[string]) {
	if notes := d.tracker.takeOnlineNotes(awaited); notes != nil {
		d.store.Note(notes...)
	}
}

// enforceDeadlines acts on the deadlines that have passed, and returns when to call it again.
func (d *Dispatcher) enforceDeadlines() time.Time {
	var due overdue
	d.store.View(func(state *store.State) { due = d.tracker.checkDeadlines(state, time.Now()) })

	if len(due.takeBack) > 0 {
		d.store.Note(store.NoteUnacknowledged(due.takeBack...))
	}
	if len(due.edits) > 0 {
		err := d.nodeEdits.Do(due.edits...)
		if err != nil && d.store.Context().Err() == nil {
			d.log.Error("cannot record that nodes are silent", "error", err)
		}
	}
	return due.nextCheck
}

// commitNodeEdits is the only way in which the dispatcher writes node records,
// so a node's return and its timeout are applied in the order in which they happened.
func (d *Dispatcher) commitNodeEdits(edits []nodeEdit) error {
	for len(edits) > 0 {
		txn, rest := splitNodeEdits(edits)
		if err := d.store.EditNodes(time.Now(), txn); err != nil {
			return err
		}
		edits = rest
	}
	return nil
}
