package control

import (
	"cmp"
	"slices"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"muster/pb"
	"muster/store"
)

// eventsPerBatch bounds the history that a fresh read begins with, and each step in which a resumed one catches up.
const eventsPerBatch = 1000

func (s *Server) ReadEvents(req *pb.ReadEventsRequest, stream pb.Control_ReadEventsServer) error {
	ctx, after := stream.Context(), req.After
	namespace, err := namespaceFor(ctx, req.Job.GetNamespace())
	if err != nil {
		return err
	}
	only, err := read(ctx, s, func(state *store.State) (*store.JobKey, error) {
		if req.Job.GetName() == "" {
			return nil, nil
		}
		job, err := findJob(ctx, state, req.Job)
		if err != nil {
			return nil, err
		}
		return &job.Key, nil
	})
	for first := true; err == nil; first = false {
		var news news
		began := time.Now()
		changed := s.Store.View(func(state *store.State) {
			if only != nil && state.Job(*only) == nil {
				err = status.Errorf(codes.NotFound, "job %s has been purged", only.Name)
				return
			}
			news = eventsAfter(state, only, namespace, after)
		})
		cost := time.Since(began)
		if err == nil && (first || len(news.events) > 0) {
			err = news.send(after <= 0, stream.Send)
		}
		if after = news.revision; err != nil || !req.Follow {
			return err
		}
		yield(cost)
		err = s.awaitChange(ctx, changed)
	}
	return err
}

// news is the events that a reader lacks, up to a revision.
type news struct {
	events   []subjectEvent
	revision int64
	gap      bool
}

type subjectEvent struct {
	store.Event
	subject store.JobKey
}

// eventsAfter returns the events of one job, or else of a namespace's jobs, or else all.
func eventsAfter(state *store.State, only *store.JobKey, namespace string, revision int64) news {
	n := news{revision: state.Revision, gap: revision > state.Revision} // as after a restore
	add := func(subject store.JobKey, events []store.Event, overran bool) {
		n.gap = n.gap || overran
		for _, e := range events {
			if e.Revision > revision {
				n.events = append(n.events, subjectEvent{e, subject})
			}
		}
	}
	if only != nil {
		job := state.Job(*only)
		add(*only, job.Events, job.Overran(revision))
		return n
	}
	for job := range state.Jobs() {
		if namespace == "" || namespace == job.Key.Namespace {
			add(job.Key, job.Events, job.Overran(revision))
		}
	}
	if namespace == "" {
		add(store.JobKey{Name: "cluster"}, state.Events, state.Overran(revision))
		for _, node := range state.Nodes() {
			add(store.JobKey{Name: node.Name}, node.Events, node.Overran(revision))
		}
	}
	return n
}

// send gives a fresh reader the newest events. Any other gets all of them, in
// batches that end with a revision, so that it can resume after any.
func (n news) send(fresh bool, send func(*pb.EventBatch) error) error {
	slices.SortFunc(n.events, func(a, b subjectEvent) int {
		return cmp.Or(cmp.Compare(a.ID, b.ID), cmp.Compare(a.subject.Name, b.subject.Name))
	})
	if fresh {
		return send(&pb.EventBatch{Events: viewsOf(n.events[max(0, len(n.events)-eventsPerBatch):], eventView), Revision: n.revision})
	}
	slices.SortStableFunc(n.events, func(a, b subjectEvent) int { return cmp.Compare(a.Revision, b.Revision) })
	for end := eventsPerBatch; end < len(n.events); end++ {
		if last := n.events[end-1].Revision; last != n.events[end].Revision {
			if err := send(&pb.EventBatch{Events: viewsOf(n.events[:end], eventView), Revision: last, Gap: n.gap}); err != nil {
				return err
			}
			n.events, n.gap, end = n.events[end:], false, eventsPerBatch-1
		}
	}
	return send(&pb.EventBatch{Events: viewsOf(n.events, eventView), Revision: n.revision, Gap: n.gap})
}

func eventView(e subjectEvent) *pb.EventEntry {
	return &pb.EventEntry{Time: e.Time, Kind: e.Kind, Subject: e.subject.Name, Namespace: e.subject.Namespace, Message: e.Message, By: e.By}
}
