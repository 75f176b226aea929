package store

import (
	"cmp"
	"fmt"
	"iter"
	"slices"
	"strings"
	"time"

	"muster/pb"
)

// Event is one entry in a bounded history.
type Event struct {
	*pb.Event
	// ID is the event's time in nanoseconds, moved on if need be so that it only rises within a history.
	ID       int64
	Revision int64
	// Detail is that of an audit event.
	Detail string
}

// Attribution says when something is done to the cluster, and by whom. By is empty for the cluster itself.
type Attribution struct {
	Time time.Time
	By   string
}

// historyKey names the history of a job, of a node or of the cluster itself.
type historyKey struct {
	owner owner
	// subject has a namespace for a job, and for what is done to a namespace or its variables.
	subject JobKey
	// class is set for a history of audit events, which has no capacity of its own.
	class AuditClass
}

var clusterHistory = historyKey{owner: ownedByCluster, subject: JobKey{Name: "cluster"}}

// clusterHistoryLock is the key lock of all who write to the cluster's history.
var clusterHistoryLock = clusterEventKind.prefix()

func jobHistory(job JobKey) historyKey { return historyKey{owner: ownedByJob, subject: job} }

func nodeHistory(name string) historyKey {
	return historyKey{owner: ownedByNode, subject: JobKey{Name: name}}
}

// capacity returns how many events the history holds.
func (k historyKey) capacity() int {
	switch k.owner {
	case ownedByJob:
		return 100
	case ownedByNode:
		return 10
	default:
		return 1000
	}
}

func (k historyKey) eventKey(id int64) string {
	if k.class != "" {
		return k.auditKey(id)
	}
	switch k.owner {
	case ownedByJob:
		return jobEventKind.key(keyParts{job: k.subject, seq: id})
	case ownedByNode:
		return nodeEventKind.key(keyParts{slot: SlotID{Node: k.subject.Name}, seq: id})
	default:
		return clusterEventKind.key(keyParts{seq: id})
	}
}

func (k historyKey) auditKey(id int64) string {
	parts := keyParts{job: k.subject, slot: SlotID{Node: k.subject.Name}, id: string(k.class), seq: id}
	switch {
	case k.owner == ownedByJob:
		return jobAuditKind.key(parts)
	case k.owner == ownedByNode:
		return nodeAuditKind.key(parts)
	case k.subject.Namespace != "":
		return namespaceAuditKind.key(parts)
	default:
		return clusterAuditKind.key(parts)
	}
}

func (k historyKey) compare(other historyKey) int {
	return cmp.Or(
		strings.Compare(k.subject.Name, other.subject.Name),
		strings.Compare(k.subject.Namespace, other.subject.Namespace),
		cmp.Compare(k.owner, other.owner),
		cmp.Compare(k.class, other.class),
	)
}

// History holds the events of one job, of one node or of the cluster itself, as
// of one revision. It never changes, so it may be read outside a view.
type History struct {
	// Events is in order of id, and never empty.
	Events []Event

	key      historyKey
	revision int64 // at which the last event was added
}

// Subject returns the job's key, or else the node's name, or "cluster" with the namespace that the events are about, if any.
func (h *History) Subject() JobKey { return h.key.subject }

// NewestID returns the id of the last event.
func (h *History) NewestID() int64 { return h.Events[len(h.Events)-1].ID }

// ChangedSince reports whether an event has been added after a revision.
func (h *History) ChangedSince(revision int64) bool { return h.revision > revision }

// IsAudit reports whether the history has the events that have an author.
func (h *History) IsAudit() bool { return h.key.class != "" }

// Loss returns what the history may have dropped to make room. Audit events are dropped by their trails: see AuditLoss.
func (h *History) Loss() Loss {
	if h.IsAudit() || len(h.Events) < h.key.capacity() {
		return Loss{}
	}
	return Loss{Through: time.Unix(0, h.Events[0].ID-1), Revision: h.Events[0].Revision}
}

func compareHistoryTimes(a, b *History) int {
	return cmp.Or(cmp.Compare(b.NewestID(), a.NewestID()), a.key.compare(b.key))
}

func compareHistoryRevisions(a, b *History) int {
	return cmp.Or(cmp.Compare(b.revision, a.revision), a.key.compare(b.key))
}

// JobHistories returns the histories of a job, newest first. Those of a purged job have only audit events.
func (s *State) JobHistories(job JobKey) []*History { return s.historiesOf(jobHistory(job)) }

// NodeHistories returns the histories of a node, newest first.
func (s *State) NodeHistories(name string) []*History { return s.historiesOf(nodeHistory(name)) }

func (s *State) historiesOf(key historyKey) []*History {
	histories := []*History{s.histories[key]}
	for _, key.class = range auditClasses {
		histories = append(histories, s.histories[key])
	}
	histories = slices.DeleteFunc(histories, func(h *History) bool { return h == nil })
	slices.SortFunc(histories, compareHistoryTimes)
	return histories
}

// HistoriesByTime returns a snapshot of every history, from the highest NewestID to the lowest.
func (s *State) HistoriesByTime() iter.Seq[*History] { return s.historiesByTime.all() }

// HistoriesByRevision returns a snapshot of every history, beginning with the one that was added to last.
func (s *State) HistoriesByRevision() iter.Seq[*History] { return s.historiesByRevision.all() }

// EventCount returns how many events a namespace and its jobs have, or with "" how many all histories have.
func (s *State) EventCount(namespace string) int { return s.eventCounts[namespace] }

func (s *State) setJobEvent(key *keyParts, record *pb.Event, revision int64, d *Delta) {
	j := s.jobEntry(key.job)
	j.Events = s.setEvent(jobHistory(j.Key), Event{Event: record, ID: key.seq, Revision: revision})
	s.jobChanged(j, d)
}

func (s *State) setNodeEvent(key *keyParts, record *pb.Event, revision int64, _ *Delta) {
	n := s.nodeEntry(key.node())
	n.Events = s.setEvent(nodeHistory(n.Name), Event{Event: record, ID: key.seq, Revision: revision})
	s.dropNodeIfEmpty(n)
}

func (s *State) setClusterEvent(key *keyParts, record *pb.Event, revision int64, _ *Delta) {
	s.Events = s.setEvent(clusterHistory, Event{Event: record, ID: key.seq, Revision: revision})
}

// setEvent replaces a history with one that has the event, or that lacks its id
// if it has no record. It returns the new history's events.
func (s *State) setEvent(key historyKey, e Event) []Event {
	next := &History{key: key}
	if old := s.histories[key]; old != nil {
		*next = *old
		s.countHistory(old, -1)
		delete(s.histories, key)
	}

	next.Events = withEvent(next.Events, e)
	if len(next.Events) == 0 {
		return nil
	}
	if e.Event != nil {
		next.revision = max(next.revision, e.Revision)
	}
	s.histories[key] = next
	s.countHistory(next, +1)
	return next.Events
}

// countHistory enters a history in the indexes and sums (sign = +1) or takes it out (sign = -1).
func (s *State) countHistory(h *History, sign int) {
	s.historiesByTime.set(h, sign > 0)
	s.historiesByRevision.set(h, sign > 0)
	addCount(s.eventCounts, "", sign*len(h.Events))
	if namespace := h.Subject().Namespace; namespace != "" {
		addCount(s.eventCounts, namespace, sign*len(h.Events))
	}
}

// withEvent returns the events with e in order of id, or without its id if it has
// no record. It overwrites no element, as a reader may still have the old slice.
// The usual cases, of dropping the oldest and adding a newest, seldom copy.
func withEvent(events []Event, e Event) []Event {
	i, found := slices.BinarySearchFunc(events, e.ID, func(e Event, id int64) int { return cmp.Compare(e.ID, id) })
	before, after := events[:i], events[i:]
	if found {
		after = after[1:]
	}

	switch {
	case e.Event == nil && i == 0:
		return after
	case e.Event == nil:
		return slices.Concat(before, after)
	case i < len(events):
		return slices.Concat(before, []Event{e}, after)
	case len(events) == cap(events):
		// The array keeps dropped events alive until it is replaced, so it gets less spare room than append would give.
		roomier := make([]Event, len(events), len(events)+len(events)/8+1)
		copy(roomier, events)
		return append(roomier, e)
	default:
		return append(events, e)
	}
}

// Log adds an event to the cluster's own history, or to its audit if the event has an author.
func (s *Store) Log(act Attribution, format string, args ...any) error {
	return s.update(s.ctx, func(state *State, t *txn) error {
		state.logCluster(t, act, format, args...)
		return nil
	})
}

func (s *State) logCluster(t *txn, act Attribution, format string, args ...any) {
	message := fmt.Sprintf(format, args...)
	if act.By != "" {
		s.auditChange(t, "", act, message, "")
		return
	}
	event := &pb.Event{Time: pb.Time(act.Time), Kind: pb.Event_cluster, Message: message}
	t.lock(clusterHistoryLock)
	t.log(clusterHistory, s.Events, act.Time, event)
}

// log adds events to a history that holds stored, and drops its oldest to make
// room. Several calls may add to one history, up to its capacity in all.
func (t *txn) log(history historyKey, stored []Event, now time.Time, events ...*pb.Event) {
	if len(events) == 0 {
		return
	}
	ids, addedTo := t.histories[history]
	if !addedTo {
		ids = make([]int64, len(stored), len(stored)+len(events))
		for i, e := range stored {
			ids[i] = e.ID
		}
	}

	events = lastN(events, history.capacity())
	dropped := max(0, len(ids)+len(events)-history.capacity())
	for _, id := range ids[:dropped] {
		t.delete(history.eventKey(id))
	}

	// Ids are times, which keeps writers apart, but they never go back with a clock.
	id := now.UnixNano()
	if len(ids) > 0 && ids[len(ids)-1] >= id {
		id = ids[len(ids)-1] + 1
		if !addedTo {
			// A plan that was built from the same history picks the same id.
			t.require(history.eventKey(id), 0)
		}
	}
	ids = ids[dropped:]
	for _, event := range events {
		t.put(history.eventKey(id), event)
		ids = append(ids, id)
		id++
	}

	if t.histories == nil {
		t.histories = map[historyKey][]int64{}
	}
	t.histories[history] = ids
}
