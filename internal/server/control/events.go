package control

import (
	"cmp"
	"context"
	"iter"
	"math"
	"slices"
	"time"

	"google.golang.org/protobuf/types/known/timestamppb"

	"muster/internal/auth/caller"
	"muster/internal/job"
	"muster/pb"
	"muster/store"
)

// eventsPerBatch bounds the history that a fresh read begins with, and each step in which a resumed one catches up.
const eventsPerBatch = 1000

// subjectEvent is an event with the job or node that it is about.
type subjectEvent struct {
	store.Event
	subject store.JobKey
}

func (s *Server) ReadEvents(req *pb.ReadEventsRequest, stream pb.Control_ReadEventsServer) error {
	ctx := stream.Context()
	scope, err := s.eventScopeOf(ctx, req)
	if err != nil {
		return err
	}

	after := req.After
	for first := true; ; first = false {
		began := time.Now()
		unread, changed := s.eventsAfter(scope, after)
		cost := time.Since(began)
		if first || len(unread.events) > 0 {
			if err := unread.send(caller.Of(ctx), stream.Send); err != nil {
				return err
			}
		}
		if !req.Follow {
			return nil
		}
		if unread.purged && !scope.purged {
			return jobPurged(*scope.job)
		}

		after = unread.revision
		throttle(cost)
		if err := s.awaitChange(ctx, changed); err != nil {
			return err
		}
	}
}

// eventScope selects the events of one job, or else of a namespace, or else all.
type eventScope struct {
	job       *store.JobKey
	purged    bool // the job was gone when the read began
	namespace string
	auditOnly bool
	since     time.Time
}

func (s *Server) eventScopeOf(ctx context.Context, req *pb.ReadEventsRequest) (eventScope, error) {
	namespace, err := namespaceFor(ctx, req.Job.GetNamespace())
	if err != nil {
		return eventScope{}, err
	}
	scope := eventScope{namespace: namespace, auditOnly: req.Audit}
	if req.Since != nil {
		scope.since = req.Since.AsTime()
	}
	err = s.view(ctx, func(state *store.State) error {
		if req.Job.GetName() == "" {
			return nil
		}
		found, err := findJob(ctx, state, req.Job)
		if err == nil {
			scope.job = &found.Key
			return nil
		}
		key := store.JobKey{Namespace: cmp.Or(namespace, job.DefaultNamespace), Name: req.Job.Name}
		if !isNotFound(err) || len(state.JobHistories(key)) == 0 {
			return err
		}
		scope.job = &key
		scope.purged = true
		return nil
	})
	return scope, err
}

// unreadEvents is the events that a reader lacks, up to a revision.
type unreadEvents struct {
	events   []subjectEvent
	revision int64
	// newestOnly says that only the newest that fill a batch are to be sent, out of total.
	newestOnly bool
	total      int
	// lostThrough is for a fresh reader, and gap for one who resumes: others may have been dropped unread.
	lostThrough time.Time
	gap         bool
	purged      bool // the job is gone
}

// eventsAfter returns the events since a revision, and a channel that is closed at the next change.
// For a fresh reader, who has no revision, it returns only enough to fill a batch, unless the scope asks for all.
func (s *Server) eventsAfter(scope eventScope, after int64) (unreadEvents, <-chan struct{}) {
	fresh := after <= 0
	unread := unreadEvents{newestOnly: fresh && !scope.auditOnly && scope.since.IsZero()}
	var source eventSource
	changed := s.Store.View(func(state *store.State) {
		unread.revision = state.Revision
		switch {
		case scope.job != nil:
			unread.purged = state.Job(*scope.job) == nil
			source = jobEvents(state, *scope.job)
		case unread.newestOnly:
			source = namespaceEvents(state, scope.namespace, state.HistoriesByTime())
		default:
			isNews := func(h *store.History) bool { return h.ChangedSince(after) }
			source = namespaceEvents(state, scope.namespace, takeWhile(state.HistoriesByRevision(), isNews))
		}
	})

	unread.total = source.total
	if unread.newestOnly {
		unread.events = source.newest(eventsPerBatch)
	} else {
		source.histories = filter(source.histories, func(h *store.History) bool { return h.IsAudit() || !scope.auditOnly })
		unread.events = source.matching(func(e subjectEvent) bool {
			return e.Revision > after && !e.Time.AsTime().Before(scope.since.Truncate(time.Millisecond))
		})
	}

	switch {
	case !fresh:
		unread.gap = source.loss.Revision > after || after > unread.revision // as it can be after a restore
	case source.loss.Through.After(scope.since):
		unread.lostThrough = source.loss.Through
	}
	return unread, changed
}

// eventSource is some histories, which may be read outside a view.
type eventSource struct {
	histories iter.Seq[*store.History]
	total     int // of their events
	// loss is what the audit has dropped. A read adds what the histories that it has looked at have.
	loss store.Loss
}

func jobEvents(state *store.State, key store.JobKey) eventSource {
	return sourceOf(state.JobHistories(key), state.JobAuditLoss(key))
}

func sourceOf(histories []*store.History, loss store.Loss) eventSource {
	source := eventSource{histories: slices.Values(histories), loss: loss}
	for _, h := range histories {
		source.total += len(h.Events)
	}
	return source
}

// namespaceEvents keeps the histories of a namespace and its jobs, or with "" all.
func namespaceEvents(state *store.State, namespace string, histories iter.Seq[*store.History]) eventSource {
	return eventSource{
		histories: filter(histories, func(h *store.History) bool { return namespace == "" || h.Subject().Namespace == namespace }),
		total:     state.EventCount(namespace),
		loss:      state.AuditLoss(namespace),
	}
}

// matching returns, in no order, the events that keep selects.
func (s *eventSource) matching(keep func(subjectEvent) bool) []subjectEvent {
	var events []subjectEvent
	for h := range s.histories {
		s.loss = s.loss.With(h.Loss())
		for _, e := range h.Events {
			if e := (subjectEvent{Event: e, subject: h.Subject()}); keep(e) {
				events = append(events, e)
			}
		}
	}
	return events
}

// newest returns, in no order, events that include the n newest. The histories must come newest first.
func (s *eventSource) newest(n int) []subjectEvent {
	// No event is among the n newest if it is older than n others: the last n
	// of one history, or the newest of each of the first n histories.
	var newest []*store.History
	oldestID := int64(math.MinInt64)
	for h := range s.histories {
		if h.NewestID() < oldestID {
			break
		}
		newest = append(newest, h)
		if len(newest) >= n {
			oldestID = h.NewestID()
		}
		if n > 0 && len(h.Events) >= n {
			oldestID = max(oldestID, h.Events[len(h.Events)-n].ID)
		}
	}
	s.histories = slices.Values(newest)
	return s.matching(func(e subjectEvent) bool { return e.ID >= oldestID })
}

// send gives a reader the newest events, or else all of them, in batches that
// each end with a whole revision, so that it can resume after any.
func (u unreadEvents) send(reader caller.Caller, send func(*pb.EventBatch) error) error {
	events := u.events
	slices.SortFunc(events, func(a, b subjectEvent) int {
		return cmp.Or(cmp.Compare(a.ID, b.ID), cmp.Compare(a.subject.Name, b.subject.Name))
	})
	batch := &pb.EventBatch{Gap: u.gap, LostThrough: optionalTime(u.lostThrough)}
	if u.newestOnly {
		batch.Events = eventViews(reader, events[max(0, len(events)-eventsPerBatch):])
		batch.Omitted = uint32(u.total - len(batch.Events))
		batch.Revision = u.revision
		return send(batch)
	}

	slices.SortStableFunc(events, func(a, b subjectEvent) int { return cmp.Compare(a.Revision, b.Revision) })
	for {
		end := min(len(events), eventsPerBatch)
		for end < len(events) && events[end].Revision == events[end-1].Revision {
			end++
		}
		batch.Events = eventViews(reader, events[:end])
		if end == len(events) {
			batch.Revision = u.revision
			return send(batch)
		}

		batch.Revision = events[end-1].Revision
		if err := send(batch); err != nil {
			return err
		}
		events = events[end:]
		batch = &pb.EventBatch{}
	}
}

// optionalTime returns nil for the zero time.
func optionalTime(t time.Time) *timestamppb.Timestamp {
	if t.IsZero() {
		return nil
	}
	return pb.Time(t)
}

func eventViews(reader caller.Caller, events []subjectEvent) []*pb.EventEntry {
	return mapSlice(events, func(e subjectEvent) *pb.EventEntry {
		return &pb.EventEntry{
			Time:      e.Time,
			Kind:      e.Kind,
			Subject:   e.subject.Name,
			Namespace: e.subject.Namespace,
			Message:   e.Message,
			By:        e.By,
			Detail:    e.detailFor(reader),
		}
	})
}

// detailFor keeps the detail from a viewer, as it may be a command that has a secret in it.
func (e subjectEvent) detailFor(reader caller.Caller) string {
	if reader.Viewer {
		return ""
	}
	return e.Detail
}
