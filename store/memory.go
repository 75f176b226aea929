package store

import (
	"slices"
	"strings"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"

	"muster/pb"
)

// Memory is a store with no etcd, no clock and no goroutine, for driving the
// pure core step by step. It goes through the same transactions, keys and
// encodings as the real one.
type Memory struct {
	*State
	// MaxBytes is the size of the largest transaction that it takes. It begins as etcd's.
	MaxBytes int

	revisions map[string]int64
	delta     *Delta
	held      *txn // takes the next write in place of the keys, inside Delay
}

// NewMemory returns an empty Memory.
func NewMemory() *Memory {
	return &Memory{State: newState(), MaxBytes: MaxTxnBytes, revisions: map[string]int64{}, delta: NewDelta()}
}

// Commit is Store.Commit.
func (m *Memory) Commit(changes ...*Change) error { return m.commit(txnOf(changes)) }

// EditNodes is Store.EditNodes.
func (m *Memory) EditNodes(now time.Time, edits map[string]NodeEdit) error {
	var t txn
	if err := m.editNodes(&t, now, edits); err != nil {
		return err
	}
	return m.commit(&t)
}

// PutStatuses is Store.PutStatuses.
func (m *Memory) PutStatuses(reports []Report) error {
	var t txn
	m.putStatuses(&t, reports)
	return m.commit(&t)
}

// RemoveNode is Store.RemoveNode.
func (m *Memory) RemoveNode(name string, now time.Time, how Removal) error {
	var t txn
	if err := m.removeNode(&t, name, Act{Time: now}, how); err != nil {
		return err
	}
	return m.commit(&t)
}

// UpdateSettings is Store.UpdateSettings.
func (m *Memory) UpdateSettings(changed *pb.Settings) error {
	var t txn
	m.updateSettings(&t, Act{Time: time.Unix(0, 0)}, changed)
	return m.commit(&t)
}

// Elect is Claim: it forgets what only the last leader knew.
func (m *Memory) Elect(leader *pb.LeaderRecord) error {
	var t txn
	t.put(leaderKey, leader)
	return m.commit(&t)
}

// Note is Mirror.Note.
func (m *Memory) Note(notes ...Note) {
	for _, note := range notes {
		note(m.State, m.delta)
	}
}

// Take returns what has changed since the last call.
func (m *Memory) Take() *Delta {
	delta := m.delta
	m.delta = NewDelta()
	return delta
}

// Share is Take with a second reader, for whom the changes also pile up in pending.
func (m *Memory) Share(pending *Delta) *Delta {
	pending.merge(m.delta)
	return m.Take()
}

// Delay prepares the one write that write makes, and returns the function that
// applies it. Like a Store's, it is fenced by the leader key as that is now.
func (m *Memory) Delay(write func() error) (land func() error) {
	t, fence := &txn{}, m.leaderRevision
	m.held = t
	t.err = write()
	m.held = nil
	return func() error {
		if m.leaderRevision != fence {
			return ErrDeposed
		}
		return m.commit(t)
	}
}

// Keys returns every key, sorted.
func (m *Memory) Keys() []string { return sortedKeys(m.revisions) }

func (m *Memory) commit(t *txn) error {
	if t.err != nil || len(t.writes) == 0 {
		return t.err
	}
	if m.held != nil {
		*m.held = *t
		return nil
	}
	if max(len(t.guards), len(t.writes)) > MaxTxnOps {
		return rpctypes.ErrTooManyOps
	} else if t.bytes() > m.MaxBytes {
		return rpctypes.ErrRequestTooLarge
	}
	for _, g := range t.ranges {
		for key, at := range m.revisions {
			if at > g.revision && strings.HasPrefix(key, g.key) {
				return ErrConflict
			}
		}
	}
	for _, g := range t.guards {
		if at := m.revisions[g.key]; at != g.revision && (g.revision != anyRevision || at == 0) {
			return ErrConflict
		}
	}
	m.Revision++
	written := Set[string]{}
	for _, w := range t.writes {
		for _, kv := range m.expand(w) {
			if written.Has(kv.key) {
				return Refusal("one transaction writes twice to " + kv.key) // as etcd would refuse
			}
			written.Add(kv.key)
			e, err := decode(kv)
			if err != nil {
				return err
			}
			e(m.State, m.delta)
		}
	}
	return nil
}

// expand applies a write to the keys, and returns the events that a watch would.
func (m *Memory) expand(w write) []keyValue {
	if w.value != "" {
		m.revisions[w.key] = m.Revision
		return []keyValue{{w.key, []byte(w.value), m.Revision}}
	}
	if !w.prefix && m.revisions[w.key] == 0 {
		return nil
	} else if !w.prefix {
		delete(m.revisions, w.key)
		return []keyValue{{key: w.key, revision: m.Revision}}
	}
	var deleted []keyValue
	for key := range m.revisions {
		if strings.HasPrefix(key, w.key) {
			delete(m.revisions, key)
			deleted = append(deleted, keyValue{key: key, revision: m.Revision})
		}
	}
	slices.SortFunc(deleted, func(a, b keyValue) int { return strings.Compare(a.key, b.key) })
	return deleted
}
