package store

import (
	"errors"
	"fmt"
	"slices"

	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"

	"muster/pb"
)

// txn is a transaction as plain data, which etcd or a Memory can apply.
type txn struct {
	guards []guard
	// prefixGuards hold if no key with that prefix has been put since that revision.
	prefixGuards []guard
	writes       []write
	// err holds any failure to encode a record. A transaction that has one is never sent.
	err error

	// quotaShare is how much of its quota the database may have in use for this
	// to be written. Zero is for what must be written however full it is.
	quotaShare float64
	// features holds the features that the records use.
	features []*pb.Feature
	// locks names the key locks that are needed besides those that the guards imply.
	locks []string
	// histories holds the event ids of each history that has been added to, as the transaction leaves it.
	histories map[historyKey][]int64
}

// guard holds if the key was last written at revision, where zero means that it
// does not exist, or with anyRevision if it exists at all.
type guard struct {
	key      string
	revision int64
}

const anyRevision = -1

// write puts a value. With no value it deletes the key, or all keys with that prefix.
type write struct {
	key    string
	value  string
	prefix bool
	// featureUser is the type of the value's record, if that uses a feature.
	featureUser protoreflect.MessageType
}

func (t *txn) require(key string, revision int64) {
	t.guards = append(t.guards, guard{key: key, revision: revision})
}

func (t *txn) requireUnchanged(prefix string, since int64) {
	t.prefixGuards = append(t.prefixGuards, guard{key: prefix, revision: since})
}

func (t *txn) put(key string, record proto.Message) {
	value, err := marshal(record)
	if err != nil {
		t.err = errors.Join(t.err, fmt.Errorf("encoding %s: %w", key, err))
	}
	t.putText(key, value)
	for _, f := range pb.FeaturesUsedBy(record) {
		t.writes[len(t.writes)-1].featureUser = record.ProtoReflect().Type()
		if !slices.Contains(t.features, f) {
			t.features = append(t.features, f)
		}
	}
}

func (t *txn) putText(key, value string) {
	t.writes = append(t.writes, write{key: key, value: value})
}

// putOrDelete puts a record, or deletes the key if the record is a nil pointer.
func (t *txn) putOrDelete(key string, record proto.Message) {
	if record.ProtoReflect().IsValid() {
		t.put(key, record)
	} else {
		t.delete(key)
	}
}

func (t *txn) delete(key string) {
	t.writes = append(t.writes, write{key: key})
}

func (t *txn) deletePrefix(prefix string) {
	t.writes = append(t.writes, write{key: prefix, prefix: true})
}

// creates puts the transaction under the quota that a kind has for new records.
// by names who asks, and is empty for the cluster itself.
func (t *txn) creates(k *kind, by string) {
	share := k.quota.cluster
	if by != "" {
		share = k.quota.people
	}
	if share != 0 {
		t.quotaShare = share
	}
}

func (t *txn) lock(name string) { t.locks = append(t.locks, name) }

// lockKeys returns, sorted, the key locks that the transaction's writer must
// hold. The record of a job or a node stands for all that belongs to it.
func (t *txn) lockKeys() []string {
	keys := slices.Clone(t.locks)
	for _, g := range t.guards {
		if k, _, _ := parseKey(g.key); k != nil && k.locked {
			keys = append(keys, g.key)
		}
	}
	slices.Sort(keys)
	return slices.Compact(keys)
}

func (t *txn) compares() []clientv3.Cmp {
	compares := make([]clientv3.Cmp, len(t.guards), len(t.guards)+1) // with room for the fence
	for i, g := range t.guards {
		if g.revision == anyRevision {
			compares[i] = clientv3.Compare(clientv3.ModRevision(g.key), ">", 0)
		} else {
			compares[i] = clientv3.Compare(clientv3.ModRevision(g.key), "=", g.revision)
		}
	}
	for _, g := range t.prefixGuards {
		compares = append(compares, clientv3.Compare(clientv3.ModRevision(g.key), "<", g.revision+1).WithPrefix())
	}
	return compares
}

func opsOf(writes []write) []clientv3.Op {
	ops := make([]clientv3.Op, len(writes))
	for i, w := range writes {
		switch {
		case w.value != "":
			ops[i] = clientv3.OpPut(w.key, w.value)
		case w.prefix:
			ops[i] = clientv3.OpDelete(w.key, clientv3.WithPrefix())
		default:
			ops[i] = clientv3.OpDelete(w.key)
		}
	}
	return ops
}

// requestSize returns about how many bytes the request for the transaction has.
func (t *txn) requestSize() int {
	const framing = 16
	size := 0
	for _, g := range t.guards {
		size += len(g.key) + framing
	}
	for _, w := range t.writes {
		size += len(w.key) + len(w.value) + framing
	}
	return size
}
