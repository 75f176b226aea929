package store

import (
	"fmt"
	"slices"
	"sync"

	"muster/pb"
)

// This file is for the features that a leader uses unasked, and so cannot refuse.
//
// While a member lacks such a feature, its fields are withheld: etcd gets each record
// without them, and only the leader's own mirror gets it whole. So the leader works as it
// always does, and an older build that takes over finds nothing that it would drop. Another member of
// this build that takes over finds records as the older one writes them, as at any upgrade.
//
// A new kind of record is stored whole, since an older build leaves its keys alone.

// withheldRecords are the whole values of the writes that are under way. The zero value is ready for use.
type withheldRecords struct {
	mu    sync.Mutex // guards whole
	whole map[storedValue]string
}

// storedValue is a key with the value that etcd has for it.
type storedValue struct{ key, value string }

// withhold returns the writes without what those features store. Until done is called, the mirror gets them whole.
func (w *withheldRecords) withhold(writes []write, features []*pb.Feature) (partial []write, done func(), err error) {
	partial = slices.Clone(writes)
	for i := range partial {
		if err := partial[i].clear(features); err != nil {
			return nil, nil, fmt.Errorf("encoding %s: %w", partial[i].key, err)
		}
	}

	w.mu.Lock()
	defer w.mu.Unlock()
	if w.whole == nil {
		w.whole = map[storedValue]string{}
	}
	for i, sent := range partial {
		if sent.value != writes[i].value {
			w.whole[storedValue{key: sent.key, value: sent.value}] = writes[i].value
		}
	}
	return partial, func() { w.forget(partial) }, nil
}

func (w *withheldRecords) forget(writes []write) {
	w.mu.Lock()
	defer w.mu.Unlock()
	for _, sent := range writes {
		delete(w.whole, storedValue{key: sent.key, value: sent.value})
	}
}

// restore gives back what was withheld from the values that a watch has brought.
func (w *withheldRecords) restore(kvs []keyValue) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if len(w.whole) == 0 {
		return
	}
	for i, kv := range kvs {
		if whole, ok := w.whole[storedValue{key: kv.key, value: string(kv.value)}]; ok {
			kvs[i].value = []byte(whole)
			kvs[i].withheld = true
		}
	}
}

// clear takes from a write's record what those features store.
func (w *write) clear(features []*pb.Feature) error {
	if w.featureUser == nil {
		return nil
	}
	record := w.featureUser.New().Interface()
	if err := unmarshal([]byte(w.value), record); err != nil {
		return err
	}
	for _, f := range features {
		f.ClearFrom(record)
	}
	var err error
	w.value, err = marshal(record)
	return err
}

// NodesToRewrite returns the nodes whose records etcd has only in part, once it may have them whole. Any
// edit then writes them. Other records wait for their next change, since their revisions have a meaning.
func (s *State) NodesToRewrite() []string {
	if len(s.partialNodes) == 0 || s.withholdsAny() {
		return nil
	}
	return sortedKeys(s.partialNodes)
}

// withholds reports whether a feature's fields are being withheld. A member that
// is not connected counts as lacking it, since it may have been put back on an older build.
func (s *State) withholds(f *pb.Feature) bool {
	return f.Unasked && s.features[f.Name] == nil && s.anyMemberMayLack(f.Name)
}

// anyMemberMayLack reports whether some member lacks a feature, or is away and could come back without it.
func (s *State) anyMemberMayLack(feature string) bool {
	return slices.ContainsFunc(s.Nodes(), func(n *Node) bool {
		hasFeature := n.Online && n.Record.AwayUntil == nil && n.Record.Info.HasFeature(feature)
		return n.Record.Role != pb.NodeRecord_worker && !hasFeature
	})
}

func (s *State) withholdsAny() bool {
	return slices.ContainsFunc(pb.Features, func(f pb.Feature) bool { return s.withholds(&f) })
}
