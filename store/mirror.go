package store

import (
	"context"
	"errors"
	"fmt"
	"sync"

	"go.etcd.io/etcd/api/v3/mvccpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
)

// keysPerRead is how many keys one read of a listing returns.
const keysPerRead = 50_000

// ErrFellBehind says that the changes which a Mirror lacks have been compacted
// away, as happens to a member that was off for a while. It must be loaded anew.
var ErrFellBehind = errors.New("this member fell behind a compaction")

// Mirror is a State that one watch keeps in step with this member's etcd.
// Every member has one, so a new leader starts warm.
type Mirror struct {
	client   *clientv3.Client
	withheld withheldRecords

	mu      sync.RWMutex // guards the fields below, and everything in state
	state   *State
	changed chan struct{} // closed and replaced at each change
	feeds   Set[*Feed]
}

// Load lists the store as this member has it, which needs no quorum.
func Load(ctx context.Context, client *clientv3.Client) (*Mirror, error) {
	m := &Mirror{client: client, state: newState(), changed: make(chan struct{}), feeds: Set[*Feed]{}}
	return m, listKeys(ctx, client, m.apply)
}

// listKeys hands every key to handle, a page at a time, at one revision.
func listKeys(ctx context.Context, client *clientv3.Client, handle func(kvs []keyValue, revision int64) error) error {
	// The format comes first, because a newer one may not decode at all.
	format, err := client.Get(ctx, formatKey, clientv3.WithSerializable())
	if err != nil {
		return fmt.Errorf("reading the storage format: %w", err)
	}
	if len(format.Kvs) > 0 {
		if err := checkFormat(format.Kvs[0].Value); err != nil {
			return err
		}
	}

	revision := format.Header.Revision
	from := Prefix
	for {
		page, err := client.Get(ctx, from, clientv3.WithRange(clientv3.GetPrefixRangeEnd(Prefix)),
			clientv3.WithRev(revision), clientv3.WithLimit(keysPerRead), clientv3.WithSerializable())
		if errors.Is(err, rpctypes.ErrCompacted) {
			return ErrFellBehind
		}
		if err != nil {
			return fmt.Errorf("listing the store: %w", err)
		}

		kvs := make([]keyValue, len(page.Kvs))
		for i, kv := range page.Kvs {
			kvs[i] = keyValue{key: string(kv.Key), value: kv.Value, revision: kv.ModRevision}
		}
		if err := handle(kvs, revision); err != nil {
			return err
		}
		if !page.More {
			return nil
		}
		from = kvs[len(kvs)-1].key + "\x00"
	}
}

// Run follows the store until ctx ends or the watch breaks.
func (m *Mirror) Run(ctx context.Context) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	for response := range m.client.Watch(ctx, Prefix, clientv3.WithPrefix(), clientv3.WithRev(m.revision()+1)) {
		if response.CompactRevision != 0 {
			return ErrFellBehind
		}
		if err := response.Err(); err != nil {
			return fmt.Errorf("watching the store: %w", err)
		}
		if len(response.Events) == 0 {
			continue
		}

		kvs := make([]keyValue, len(response.Events))
		for i, event := range response.Events {
			kvs[i] = keyValue{key: string(event.Kv.Key), revision: event.Kv.ModRevision}
			if event.Type == mvccpb.PUT {
				kvs[i].value = event.Kv.Value
			}
		}
		m.withheld.restore(kvs)
		if err := m.apply(kvs, kvs[len(kvs)-1].revision); err != nil {
			return err
		}
	}
	if err := ctx.Err(); err != nil {
		return err
	}
	return errors.New("the watch on the store was closed")
}

// apply brings the state up to a revision in one step, so that no reader sees half of a transaction.
func (m *Mirror) apply(kvs []keyValue, revision int64) error {
	edits := make([]edit, len(kvs))
	for i, kv := range kvs {
		e, err := decode(kv)
		if err != nil {
			return err
		}
		edits[i] = e
	}
	m.mutate(func(s *State, d *Delta) {
		for i := range edits {
			s.apply(&edits[i], d)
		}
		s.Revision = revision
	})
	return nil
}

// mutate changes the state, and wakes the feeds and all who wait for a change.
func (m *Mirror) mutate(change func(*State, *Delta)) {
	m.mu.Lock()
	defer m.mu.Unlock()

	var delta *Delta
	if len(m.feeds) > 0 {
		delta = NewDelta()
	}
	change(m.state, delta)
	m.state.Edits++

	for feed := range m.feeds {
		feed.add(delta)
	}
	close(m.changed)
	m.changed = make(chan struct{})
}

// Note records something that only the leader knows.
func (m *Mirror) Note(notes ...Note) {
	m.mutate(func(s *State, d *Delta) {
		for _, note := range notes {
			note(s, d)
		}
	})
}

// View calls read with the state held still. Every write waits for that, so read
// must be brief, and must not open another view. The channel that View returns
// is closed at the next change.
func (m *Mirror) View(read func(*State)) <-chan struct{} {
	m.mu.RLock()
	defer m.mu.RUnlock()
	read(m.state)
	return m.changed
}

// Await blocks until done is true of the state.
func (m *Mirror) Await(ctx context.Context, done func(*State) bool) error {
	for {
		var ok bool
		changed := m.View(func(s *State) { ok = done(s) })
		if ok {
			return nil
		}
		select {
		case <-changed:
		case <-ctx.Done():
			return context.Cause(ctx)
		}
	}
}

func (m *Mirror) awaitRevision(ctx context.Context, revision int64) error {
	return m.Await(ctx, func(s *State) bool { return s.Revision >= revision })
}

func (m *Mirror) revision() (revision int64) {
	m.View(func(s *State) { revision = s.Revision })
	return revision
}
