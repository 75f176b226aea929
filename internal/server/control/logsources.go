package control

import (
	"cmp"
	"iter"
	"maps"
	"slices"
	"time"

	"google.golang.org/protobuf/proto"

	"muster/pb"
	"muster/store"
)

// This file decides which allocs a call of ReadLogs reads, and when.

// logSource is what a logReader knows of one alloc.
type logSource struct {
	slot  string
	node  string
	tasks int
	// tail is what the cluster has of ended batch work, in case the node has nothing.
	tail string
	// ended is the time of the tail's lines, which have none of their own.
	ended time.Time
	// handled says that the alloc is being read, has been read, or is not to be.
	handled bool
	// isNew says that the alloc began after the call did, so none of its output is old.
	isNew bool
	// seenIn is the number of the last round that found the alloc on record.
	seenIn int
	// keepWithoutRecord says that the source is needed even if the alloc is not on record.
	keepWithoutRecord bool
	cursors           map[logStream]*pb.LogCursor
}

// logStream names one output stream of an alloc.
type logStream struct {
	task string
	kind pb.LogCursor_Stream
}

func (s *logSource) setCursor(cursor *pb.LogCursor) {
	if s.cursors == nil {
		s.cursors = map[logStream]*pb.LogCursor{}
	}
	s.cursors[logStream{task: cursor.Task, kind: cursor.Stream}] = cursor
}

// source returns an alloc's source, which it makes if there is none.
func (r *logReader) source(id string) *logSource {
	if r.sources[id] == nil {
		r.sources[id] = &logSource{}
	}
	return r.sources[id]
}

// logRound is the requests that one look at the state leads to.
type logRound struct {
	first     bool
	last      bool // there will be nothing more to ask for
	truncated bool // the caller is to be told that some allocs are left out
	requests  map[logRequestKey]*pb.LogRequest
	order     []logRequestKey // of the requests, by their first slots
	outdated  []string        // the nodes that are not asked, as they would ignore the filter
}

// logRequestKey says which allocs can share a request. New ones cannot share with old ones, as --tail is not for them.
type logRequestKey struct {
	node     string
	isNew    bool
	hasTimes bool
}

// nextRound returns the requests for the allocs that nobody is reading, and a channel that is closed at the next change.
func (r *logReader) nextRound(first bool) (*logRound, <-chan struct{}) {
	round := &logRound{first: first, requests: map[logRequestKey]*pb.LogRequest{}}
	var allocs iter.Seq[*store.Alloc]
	var newestRun string
	// Whether this is the last round is decided before the allocs are looked at, so that none is missed.
	changed := r.server.Store.View(func(state *store.State) {
		var ended bool
		allocs, ended = r.allocsOfTarget(state)
		round.last = ended || !r.options.Follow
		if job := state.Job(r.job); job != nil {
			newestRun = newestRunWithSlots(job)
		}
	})
	if allocs != nil {
		unread := r.unreadAllocs(allocs, first, newestRun)
		store.Scan(r.server.Store.Mirror, slices.Values(unread), func(state *store.State, a *store.Alloc) bool {
			return r.addToRound(round, state, a)
		})
	}
	if first {
		r.addEndedToRound(round)
	}
	return round, changed
}

// allocsOfTarget returns a snapshot of the allocs that the call is for, or nil
// if its target is gone. It also reports whether there will be no others.
func (r *logReader) allocsOfTarget(state *store.State) (allocs iter.Seq[*store.Alloc], ended bool) {
	job, a, run := state.Job(r.job), state.Alloc(r.alloc), state.Run(r.run)
	switch {
	case job == nil:
		return nil, true
	case a != nil:
		return slices.Values([]*store.Alloc{a}), a.Ended()
	case run != nil:
		return run.Allocs(), !run.Live()
	case r.alloc != "" || r.run != "":
		return nil, true
	default:
		return job.Allocs(), false
	}
}

// newestRunWithSlots returns the id of the newest run that has had an alloc, or "" if the job has no runs.
func newestRunWithSlots(job *store.Job) string {
	var id string
	for run := range job.NewestRuns() {
		id = run.Id
		if run.HasSlots() {
			break
		}
	}
	return id
}

// unreadAllocs returns, by slot and attempt, the allocs that have yet to be
// handled. It also forgets the sources of allocs that are no longer on record.
func (r *logReader) unreadAllocs(allocs iter.Seq[*store.Alloc], first bool, newestRun string) []*store.Alloc {
	type entry struct {
		alloc   *store.Alloc
		slot    store.SlotID
		attempt uint32
	}
	var unread []entry
	r.rounds++
	scanAll(r.server, allocs, func(_ *store.State, a *store.Alloc) {
		if r.run != "" && a.Placed.Run != r.run {
			return
		}
		r.mu.Lock()
		defer r.mu.Unlock()
		source := r.sources[a.ID]
		if source == nil && first && r.isHistory(a, newestRun) {
			source = r.source(a.ID)
			source.handled = true
		}
		if source != nil {
			source.seenIn = r.rounds
		}
		if source == nil || !source.handled {
			unread = append(unread, entry{alloc: a, slot: a.Slot(), attempt: a.Placed.Attempt})
		}
	})

	r.mu.Lock()
	maps.DeleteFunc(r.sources, func(_ string, source *logSource) bool { return source.seenIn != r.rounds && !source.keepWithoutRecord })
	r.mu.Unlock()

	slices.SortFunc(unread, func(a, b entry) int { return cmp.Or(a.slot.Compare(b.slot), cmp.Compare(a.attempt, b.attempt)) })
	return mapSlice(unread, func(e entry) *store.Alloc { return e.alloc })
}

// isHistory reports whether a call for a whole job passes over an alloc that it
// finds as it begins. A job's output is that of its live allocs, and of the last
// of any slot that has none, in the newest run if the job has runs. A search passes over none.
func (r *logReader) isHistory(a *store.Alloc, newestRun string) bool {
	if r.alloc != "" || r.run != "" || !a.Ended() || r.options.Filters() {
		return false
	}
	job := a.Job
	if a != job.Slots[a.Slot()].Last() || a.Placed.Run != newestRun {
		return true
	}
	// A slot that was scaled away is history, unless the job was scaled to nothing.
	scaledToNothing := job.LiveCount() == 0 && !job.Stopped()
	return a.Intent.GetStop() == pb.Intent_scaled_down && !scaledToNothing
}

// addToRound adds an alloc to one of the round's requests, if it can be read now. It reports false if there is no room.
func (r *logReader) addToRound(round *logRound, state *store.State, a *store.Alloc) bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.sources[a.ID] == nil {
		r.source(a.ID).isNew = !round.first
	}
	source := r.sources[a.ID]

	var ended time.Time
	if a.Status.Ended() {
		ended = a.Status.LastChange()
	}
	if !r.filter.Overlaps(a.Placed.Time.AsTime(), ended) {
		source.handled = true
		return true
	}

	// The first and the last round ask even a node that is offline, so that the caller is told what is missing.
	n := state.Node(a.Placed.Node)
	online := n != nil && n.Online
	waitsForNode := !online && !round.first && !round.last
	if a.Status == nil || waitsForNode {
		return true
	}
	hasTimes := online && n.Record.Info.HasFeature(pb.LogSearch)
	if online && !hasTimes && r.options.Filters() {
		source.handled = true
		if !slices.Contains(round.outdated, n.Name) {
			round.outdated = append(round.outdated, n.Name)
		}
		return true
	}
	if r.reading == maxLogAllocs {
		if r.run != "" && r.options.Follow {
			round.last = false // the rest are read as these end
		} else {
			round.truncated = round.first
		}
		return false
	}

	source.slot = a.Job.SlotName(a.Slot())
	source.node = a.Placed.Node
	source.tasks = len(a.Status.Tasks)
	source.tail = a.Status.Output
	source.ended = ended
	r.request(round, a.ID, hasTimes)
	return true
}

// request adds an alloc whose source is filled in to the request for its node. The caller holds r.mu.
func (r *logReader) request(round *logRound, id string, hasTimes bool) {
	source := r.sources[id]
	source.handled = true
	r.reading++

	key := logRequestKey{node: source.node, isNew: source.isNew, hasTimes: hasTimes}
	req := round.requests[key]
	if req == nil {
		req = &pb.LogRequest{Options: proto.CloneOf(r.options)}
		if source.isNew {
			req.Options.Tail = nil
		}
		round.requests[key] = req
		round.order = append(round.order, key)
	}
	req.Allocs = append(req.Allocs, id)
	req.Resume = slices.AppendSeq(req.Resume, maps.Values(source.cursors))
}
