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

	revisions map[string]int64 // when each key was last written
	delta     *Delta
	// captured, while it is set, receives the next transaction, which is then not applied.
	captured *txn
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
	if err := m.editNodes(&t, Act{Attribution: Attribution{Time: now}}, edits); err != nil {
		return err
	}
	return m.commit(&t)
}

// PutStatuses is Store.PutStatuses.
func (m *Memory) PutStatuses(reports []StatusReport) error {
	var t txn
	m.putStatuses(&t, reports)
	return m.commit(&t)
}

// RemoveNode is Store.RemoveNode.
func (m *Memory) RemoveNode(name string, now time.Time, how RemovalOptions) error {
	var t txn
	if err := m.removeNode(&t, name, Attribution{Time: now}, how); err != nil {
		return err
	}
	return m.commit(&t)
}

// UpdateSettings is Store.UpdateSettings.
func (m *Memory) UpdateSettings(changed *pb.Settings) error {
	var t txn
	m.updateSettings(&t, Attribution{Time: time.Unix(0, 0)}, changed)
	return m.commit(&t)
}

// UpdateNamespace is Store.UpdateNamespace.
func (m *Memory) UpdateNamespace(name string, edit func(*pb.NamespaceRecord)) error {
	var t txn
	m.updateNamespace(&t, name, Attribution{Time: time.Unix(0, 0)}, func(record *pb.NamespaceRecord) string {
		edit(record)
		return ""
	})
	return m.commit(&t)
}

// Elect writes the leader key, as a new leader does. That forgets what only the last one knew.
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

// TakeShared is Take with a second reader, for whom the changes also pile up in pending.
func (m *Memory) TakeShared(pending *Delta) *Delta {
	pending.merge(m.delta)
	return m.Take()
}

// Prepare holds back the one transaction that write makes, and returns the function
// that applies it. Like a Store's, it is fenced by the leader key as that is now.
func (m *Memory) Prepare(write func() error) (apply func() error) {
	t, fence := &txn{}, m.leaderRevision
	m.captured = t
	t.err = write()
	m.captured = nil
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
	if m.captured != nil {
		*m.captured = *t
		return nil
	}
	if max(len(t.guards), len(t.writes)) > MaxTxnOps {
		return rpctypes.ErrTooManyOps
	}
	if t.requestSize() > m.MaxBytes {
		return rpctypes.ErrRequestTooLarge
	}
	if slices.ContainsFunc(t.guards, m.failsGuard) || slices.ContainsFunc(t.prefixGuards, m.failsPrefixGuard) {
		return ErrConflict
	}

	m.Revision++
	written := Set[string]{}
	for _, w := range t.writes {
		for _, kv := range m.write(w) {
			if written.Has(kv.key) {
				return Refusal("one transaction writes twice to " + kv.key) // as etcd would refuse
			}
			written.Add(kv.key)
			e, err := decode(kv)
			if err != nil {
				return err
			}
			m.apply(&e, m.delta)
		}
	}
	return nil
}

func (m *Memory) failsGuard(g guard) bool {
	if g.revision == anyRevision {
		return m.revisions[g.key] == 0
	}
	return m.revisions[g.key] != g.revision
}

func (m *Memory) failsPrefixGuard(g guard) bool {
	for key, revision := range m.revisions {
		if revision > g.revision && strings.HasPrefix(key, g.key) {
			return true
		}
	}
	return false
}

// write applies a write to the keys, and returns the events that a watch would.
func (m *Memory) write(w write) []keyValue {
	if w.value != "" {
		m.revisions[w.key] = m.Revision
		return []keyValue{{key: w.key, value: []byte(w.value), revision: m.Revision}}
	}

	var deleted []keyValue
	for _, key := range m.keysDeletedBy(w) {
		delete(m.revisions, key)
		deleted = append(deleted, keyValue{key: key, revision: m.Revision})
	}
	return deleted
}

func (m *Memory) keysDeletedBy(w write) []string {
	if !w.prefix {
		if m.revisions[w.key] == 0 {
			return nil
		}
		return []string{w.key}
	}
	var keys []string
	for key := range m.revisions {
		if strings.HasPrefix(key, w.key) {
			keys = append(keys, key)
		}
	}
	slices.Sort(keys)
	return keys
}
