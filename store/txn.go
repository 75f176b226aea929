package store

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/protobuf/proto"

	"muster/pb"
)

// txn is a transaction as plain data, which etcd or a Memory can apply.
type txn struct {
	guards []guard
	// ranges hold if no key with that prefix has been put since that revision.
	ranges []guard
	writes []write
	err    error
	// share is how much of its quota the database may have in use for this to
	// be written. Zero is for what must be written however full it is.
	share float64
	// locks names what must be locked besides the jobs and nodes that are guarded.
	locks []string
	// histories holds the event ids of each history that has been added to, as the transaction leaves it.
	histories map[string][]int64
}

// guard holds if the key was last written at revision, where zero means that it
// does not exist, or with anyRevision if it exists at all.
type guard struct {
	key      string
	revision int64
}

const anyRevision = -1

// write puts a value, or with none deletes the key or all keys with that prefix.
type write struct {
	key    string
	value  string
	prefix bool
}

func (t *txn) require(key string, revision int64) { t.guards = append(t.guards, guard{key, revision}) }
func (t *txn) delete(key string)                  { t.writes = append(t.writes, write{key: key}) }
func (t *txn) deletePrefix(prefix string) {
	t.writes = append(t.writes, write{key: prefix, prefix: true})
}

func (t *txn) lock(name string) { t.locks = append(t.locks, name) }

// lockKeys returns, sorted, the keys that the transaction's writer must hold.
// The record of a job or a node stands for all that belongs to it.
func (t *txn) lockKeys() []string {
	keys := slices.Clone(t.locks)
	for _, g := range t.guards {
		if strings.HasPrefix(g.key, Prefix+"jobs/") || strings.HasPrefix(g.key, Prefix+"nodes/") {
			keys = append(keys, g.key)
		}
	}
	if t.histories[clusterEvents] != nil {
		keys = append(keys, clusterEvents)
	}
	slices.Sort(keys)
	return slices.Compact(keys)
}

func (t *txn) put(key string, record proto.Message) {
	value, err := encode(record)
	if err != nil {
		t.err = errors.Join(t.err, fmt.Errorf("encoding %s: %w", key, err))
	}
	t.writes = append(t.writes, write{key: key, value: value})
}

func (t *txn) requireUnchanged(prefix string, since int64) {
	t.ranges = append(t.ranges, guard{prefix, since})
}

func (t *txn) compares() []clientv3.Cmp {
	compares := make([]clientv3.Cmp, len(t.guards), len(t.guards)+1)
	for i, g := range t.guards {
		if g.revision == anyRevision {
			compares[i] = clientv3.Compare(clientv3.ModRevision(g.key), ">", 0)
		} else {
			compares[i] = clientv3.Compare(clientv3.ModRevision(g.key), "=", g.revision)
		}
	}
	for _, g := range t.ranges {
		compares = append(compares, clientv3.Compare(clientv3.ModRevision(g.key), "<", g.revision+1).WithPrefix())
	}
	return compares
}

func (t *txn) ops() []clientv3.Op {
	ops := make([]clientv3.Op, len(t.writes))
	for i, w := range t.writes {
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

// log adds events to a history and drops its oldest, so that keep are left.
// Several calls may add to one history, up to keep events in all.
func (t *txn) log(prefix string, history []int64, keep int, now time.Time, events []*pb.Event) {
	if len(events) == 0 {
		return
	}
	if t.histories == nil {
		t.histories = map[string][]int64{}
	}
	pending, added := t.histories[prefix]
	if added {
		history = pending
	} else {
		history = slices.Clip(history) // so that appending leaves the caller's alone
	}
	events = events[max(0, len(events)-keep):]
	dropped := max(0, len(history)+len(events)-keep)
	for _, id := range history[:dropped] {
		t.delete(eventKey(prefix, id))
	}

	// Ids are times, which keeps writers apart, but they never go back with a clock.
	id := now.UnixNano()
	if len(history) > 0 && history[len(history)-1] >= id {
		id = history[len(history)-1] + 1
		if !added {
			// A plan that was built from the same history picks the same id.
			t.require(eventKey(prefix, id), 0)
		}
	}
	history = history[dropped:]
	for _, event := range events {
		t.put(eventKey(prefix, id), event)
		history = append(history, id)
		id++
	}
	t.histories[prefix] = history
}

func eventIDs(events []Event) []int64 {
	ids := make([]int64, len(events))
	for i, e := range events {
		ids[i] = e.ID
	}
	return ids
}
