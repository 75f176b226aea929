package store

import (
	"cmp"
	"context"
	"slices"
	"strings"
	"time"

	"muster/pb"
)

// This file keeps the audit events: what people, and their tokens, have done.
//
// They are in histories of their own, which outlive their job or node. Those are bounded together, as
// trails: one for each class in each namespace, and one for each class in the cluster itself. So an
// event gives way only to newer ones of its own class and namespace.

const (
	// AuditRetention is how long an audit event is kept.
	AuditRetention = 30 * 24 * time.Hour
	// AuditCapacity is how many events a trail keeps.
	AuditCapacity = 10_000
	// maxAuditText bounds an audit event's message, and its detail, in bytes.
	maxAuditText = 1000
	// maxAuditPruned bounds the events that one transaction deletes.
	maxAuditPruned = 2000
)

// AuditClass says what sort of thing was done. It is part of a key.
type AuditClass string

// These are the classes.
const (
	AuditChanges  AuditClass = "changes"
	AuditTriggers AuditClass = "triggers"
	AuditExecs    AuditClass = "execs"
	AuditReads    AuditClass = "reads" // of secrets
	AuditJoins    AuditClass = "joins"
)

var auditClasses = []AuditClass{AuditChanges, AuditTriggers, AuditExecs, AuditReads, AuditJoins}

// Act is something that a person has done, for the audit.
type Act struct {
	Attribution
	Class   AuditClass
	Kind    pb.Event_Kind
	Message string
	// Detail is for operators only. It must hold no variable's value.
	Detail string
}

// Subject is what an act is done to.
type Subject struct{ history historyKey }

// JobSubject returns the subject that is a job, which need not exist.
func JobSubject(job JobKey) Subject { return Subject{history: jobHistory(job)} }

// NamespaceSubject returns the subject that is a namespace, with its variables, or with "" the cluster.
func NamespaceSubject(name string) Subject {
	history := clusterHistory
	history.subject.Namespace = name
	return Subject{history: history}
}

// Audit records an act that writes nothing else. What it tells of should be done only once it has succeeded.
func (s *Store) Audit(ctx context.Context, subject Subject, act Act) error {
	return s.update(ctx, func(state *State, t *txn) error {
		state.audit(t, subject, act)
		return nil
	})
}

// HasAudited reports whether the same author has done the same to a subject since a time.
func (s *State) HasAudited(subject Subject, act Act, since time.Time) bool {
	key := subject.history
	key.class = act.Class
	if s.histories[key] == nil {
		return false
	}
	for _, e := range slices.Backward(s.histories[key].Events) {
		if e.ID < since.UnixNano() {
			break
		}
		if e.By == act.By && e.Message == act.Message {
			return true
		}
	}
	return false
}

// audit adds an act to a transaction. It needs no lock, since no two acts get the same id.
func (s *State) audit(t *txn, subject Subject, act Act) {
	t.putAudit(subject, s.newAuditEntry(act))
}

// auditChange adds a change to a namespace or its variables, or with "" to the cluster. Such changes take turns.
func (s *State) auditChange(t *txn, namespace string, who Attribution, message, detail string) {
	t.lock(clusterHistoryLock)
	act := Act{Attribution: who, Class: AuditChanges, Kind: pb.Event_cluster, Message: message, Detail: detail}
	s.audit(t, NamespaceSubject(namespace), act)
}

// auditEntry is an audit event that has yet to be written.
type auditEntry struct {
	class  AuditClass
	id     int64
	record *pb.AuditEvent
}

func (s *State) newAuditEntry(act Act) auditEntry {
	return auditEntry{
		class: act.Class,
		id:    s.nextAuditID(act.Time),
		record: &pb.AuditEvent{
			Time:    pb.Time(act.Time),
			Kind:    act.Kind,
			Message: clipAuditText(act.Message),
			By:      act.By,
			Detail:  clipAuditText(act.Detail),
		},
	}
}

func (t *txn) putAudit(subject Subject, e auditEntry) {
	history := subject.history
	history.class = e.class
	t.put(history.eventKey(e.id), e.record)
}

func clipAuditText(text string) string {
	const ellipsis = "…"
	if len(text) > maxAuditText {
		text = text[:maxAuditText-len(ellipsis)] + ellipsis
	}
	return strings.ToValidUTF8(text, "")
}

// nextAuditID returns the time in nanoseconds, moved on if need be past every id so far. It may be called in a view.
func (s *State) nextAuditID(now time.Time) int64 {
	for {
		last := s.lastAuditID.Load()
		if id := max(now.UnixNano(), last+1); s.lastAuditID.CompareAndSwap(last, id) {
			return id
		}
	}
}

// trailKey names a trail. The cluster's own have no namespace.
type trailKey struct {
	class     AuditClass
	namespace string
}

func (k historyKey) trail() trailKey { return trailKey{class: k.class, namespace: k.subject.Namespace} }

func (k trailKey) lossKey() string {
	return auditLossKind.key(keyParts{id: strings.TrimSuffix(string(k.class)+"."+k.namespace, ".")})
}

// trailEntry says which history has one of a trail's events.
type trailEntry struct {
	id       int64
	revision int64
	history  historyKey
}

func compareTrailEntries(a, b trailEntry) int { return cmp.Compare(a.id, b.id) }

func (s *State) setJobAudit(key *keyParts, record *pb.AuditEvent, revision int64, _ *Delta) {
	s.setAudit(jobHistory(key.job), key, record, revision)
}

func (s *State) setNodeAudit(key *keyParts, record *pb.AuditEvent, revision int64, _ *Delta) {
	s.setAudit(nodeHistory(key.node()), key, record, revision)
}

func (s *State) setNamespaceAudit(key *keyParts, record *pb.AuditEvent, revision int64, _ *Delta) {
	s.setAudit(NamespaceSubject(key.job.Namespace).history, key, record, revision)
}

func (s *State) setAudit(history historyKey, key *keyParts, record *pb.AuditEvent, revision int64) {
	history.class = AuditClass(key.id)
	e := Event{ID: key.seq, Revision: revision}
	if record != nil {
		e.Event = &pb.Event{Time: record.Time, Kind: record.Kind, Message: record.Message, By: record.By}
		e.Detail = record.Detail
		s.lastAuditID.Store(max(s.lastAuditID.Load(), e.ID)) // No view runs beside an edit.
	}
	s.setEvent(history, e)

	trail := history.trail()
	entry := trailEntry{id: e.ID, revision: revision, history: history}
	s.trails[trail] = setSparse(s.trails[trail], compareTrailEntries, entry, record != nil)
	if s.trails[trail] == nil {
		delete(s.trails, trail)
	}
}

// Loss tells of events that have been dropped. The zero value is none.
type Loss struct {
	// Through is the time of the newest, and Revision the highest at which any was written.
	Through  time.Time
	Revision int64
}

// With returns the loss that covers both.
func (l Loss) With(other Loss) Loss {
	if other.Through.After(l.Through) {
		l.Through = other.Through
	}
	l.Revision = max(l.Revision, other.Revision)
	return l
}

func (s *State) setAuditLoss(key *keyParts, record *pb.AuditLoss, revision int64, _ *Delta) {
	class, namespace, _ := strings.Cut(key.id, ".")
	trail := trailKey{class: AuditClass(class), namespace: namespace}
	delete(s.auditLosses, trail)
	if record != nil {
		// After a restore, the record's revision is one of another etcd.
		s.auditLosses[trail] = Loss{Through: record.Through.AsTime(), Revision: min(record.Revision, revision)}
	}
}

// AuditLoss returns what the trails of a namespace have dropped, or with "" what any has.
func (s *State) AuditLoss(namespace string) Loss {
	var all Loss
	for trail, loss := range s.auditLosses {
		if namespace == "" || trail.namespace == namespace {
			all = all.With(loss)
		}
	}
	return all
}

// JobAuditLoss returns what may have been dropped of a job's audit events.
func (s *State) JobAuditLoss(key JobKey) Loss {
	loss := s.AuditLoss(key.Namespace)
	if job := s.Job(key); job != nil && job.Versions[0] != nil && job.Versions[0].Time.AsTime().After(loss.Through) {
		return Loss{} // The job is newer than all that was dropped.
	}
	return loss
}

// NodeAuditLoss returns what has been dropped of the trails that have the nodes' audit events.
func (s *State) NodeAuditLoss() Loss {
	return s.auditLosses[trailKey{class: AuditChanges}].With(s.auditLosses[trailKey{class: AuditJoins}])
}

// PruneAudit deletes the audit events that are too old, and the oldest of each trail that has too many.
func (s *Store) PruneAudit(now time.Time) error {
	for {
		var pruned int
		err := s.update(s.ctx, func(state *State, t *txn) error {
			pruned = state.pruneAudit(t, now)
			return nil
		})
		if err != nil || pruned < maxAuditPruned {
			return err
		}
	}
}

func (s *State) pruneAudit(t *txn, now time.Time) (pruned int) {
	oldestKept := now.Add(-AuditRetention).UnixNano()
	for key, trail := range s.trails {
		excess, before := trail.len()-AuditCapacity, pruned
		loss := s.auditLosses[key]
		trail.ascend(func(e trailEntry) bool {
			if pruned == maxAuditPruned || (excess <= 0 && e.id >= oldestKept) {
				return false
			}
			t.delete(e.history.eventKey(e.id))
			loss = loss.With(Loss{Through: time.Unix(0, e.id), Revision: e.revision})
			excess--
			pruned++
			return true
		})
		if pruned > before {
			t.put(key.lossKey(), &pb.AuditLoss{Through: pb.Time(loss.Through), Revision: loss.Revision})
		}
	}
	return pruned
}
