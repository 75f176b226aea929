package control

import (
	"cmp"
	"iter"
	"math"
	"slices"
	"time"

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
	namespace, err := namespaceFor(ctx, req.Job.GetNamespace())
	if err != nil {
		return err
	}
	scope := eventScope{namespace: namespace}
	err = s.view(ctx, func(state *store.State) error {
		if req.Job.GetName() == "" {
			return nil
		}
		job, err := findJob(ctx, state, req.Job)
		if err != nil {
			return err
		}
		scope.job = &job.Key
		return nil
	})
	if err != nil {
		return err
	}

	after := req.After
	for first := true; ; first = false {
		began := time.Now()
		unread, changed, err := s.eventsAfter(scope, after)
		if err != nil {
			return err
		}
		cost := time.Since(began)
		if first || len(unread.events) > 0 {
			if err := unread.send(after <= 0, stream.Send); err != nil {
				return err
			}
		}
		if !req.Follow {
			return nil
		}

		after = unread.revision
		throttle(cost)
		if err := s.awaitChange(ctx, changed); err != nil {
			return err
		}
	}
}

// eventScope selects the events of one job, or else of a namespace's jobs, or else all.
type eventScope struct {
	job       *store.JobKey
	namespace string
}

// unreadEvents is the events that a reader lacks, up to a revision.
type unreadEvents struct {
	events   []subjectEvent
	revision int64
	gap      bool // others may have been dropped unread
}

// eventsAfter returns the events since a revision, and a channel that is closed at the next
// change. For a fresh reader, who has no revision, it returns only enough to fill a batch.
func (s *Server) eventsAfter(scope eventScope, after int64) (unreadEvents, <-chan struct{}, error) {
	fresh := after <= 0
	var unread unreadEvents
	var histories iter.Seq[*store.History]
	var err error
	changed := s.Store.View(func(state *store.State) {
		unread.revision = state.Revision
		switch {
		case scope.job != nil && state.Job(*scope.job) == nil:
			err = jobPurged(*scope.job)
		case scope.job != nil:
			histories = oneHistory(state.JobHistory(*scope.job))
		case fresh:
			histories = state.HistoriesByTime()
		default:
			histories = state.HistoriesByRevision()
		}
	})
	if err != nil {
		return unreadEvents{}, nil, err
	}
	if fresh {
		unread.events = newestEvents(inNamespace(histories, scope.namespace), eventsPerBatch)
		return unread, changed, nil
	}

	unread.gap = after > unread.revision // as it can be after a restore
	histories = takeWhile(histories, func(h *store.History) bool { return h.ChangedSince(after) })
	for h := range inNamespace(histories, scope.namespace) {
		unread.gap = unread.gap || h.DroppedSince(after)
		unread.events = appendEvents(unread.events, h, func(e store.Event) bool { return e.Revision > after })
	}
	return unread, changed, nil
}

// oneHistory returns a sequence of a history, which is empty if that is nil.
func oneHistory(h *store.History) iter.Seq[*store.History] {
	return func(yield func(*store.History) bool) {
		if h != nil {
			yield(h)
		}
	}
}

// inNamespace keeps the histories of a namespace's jobs, or with "" all.
func inNamespace(histories iter.Seq[*store.History], namespace string) iter.Seq[*store.History] {
	return filter(histories, func(h *store.History) bool { return namespace == "" || h.Subject().Namespace == namespace })
}

func appendEvents(events []subjectEvent, h *store.History, keep func(store.Event) bool) []subjectEvent {
	for _, e := range h.Events {
		if keep(e) {
			events = append(events, subjectEvent{Event: e, subject: h.Subject()})
		}
	}
	return events
}

// newestEvents returns, in no order, events that include the n newest. The histories must come newest first.
func newestEvents(histories iter.Seq[*store.History], n int) []subjectEvent {
	// The first n histories have an event each that is no older than the
	// newest of the last of them. So no older event is among the n newest.
	var newest []*store.History
	oldestID := int64(math.MinInt64)
	for h := range histories {
		if h.NewestID() < oldestID {
			break
		}
		newest = append(newest, h)
		if len(newest) >= n {
			oldestID = h.NewestID()
		}
	}

	var events []subjectEvent
	for _, h := range newest {
		events = appendEvents(events, h, func(e store.Event) bool { return e.ID >= oldestID })
	}
	return events
}

// send gives a fresh reader the newest events. Any other gets all of them, in
// batches that each end with a whole revision, so that it can resume after any.
func (u unreadEvents) send(fresh bool, send func(*pb.EventBatch) error) error {
	events, gap := u.events, u.gap
	slices.SortFunc(events, func(a, b subjectEvent) int {
		return cmp.Or(cmp.Compare(a.ID, b.ID), cmp.Compare(a.subject.Name, b.subject.Name))
	})
	if fresh {
		newest := events[max(0, len(events)-eventsPerBatch):]
		return send(&pb.EventBatch{Events: mapSlice(newest, eventView), Revision: u.revision})
	}

	slices.SortStableFunc(events, func(a, b subjectEvent) int { return cmp.Compare(a.Revision, b.Revision) })
	for {
		end := min(len(events), eventsPerBatch)
		for end < len(events) && events[end].Revision == events[end-1].Revision {
			end++
		}
		batch := &pb.EventBatch{Events: mapSlice(events[:end], eventView), Revision: u.revision, Gap: gap}
		if end == len(events) {
			return send(batch)
		}

		batch.Revision = events[end-1].Revision
		if err := send(batch); err != nil {
			return err
		}
		events = events[end:]
		gap = false
	}
}

func eventView(e subjectEvent) *pb.EventEntry {
	return &pb.EventEntry{
		Time:      e.Time,
		Kind:      e.Kind,
		Subject:   e.subject.Name,
		Namespace: e.subject.Namespace,
		Message:   e.Message,
		By:        e.By,
	}
}
