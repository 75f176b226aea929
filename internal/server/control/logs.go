package control

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"slices"
	"sync"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"muster/internal/base/textfmt"
	"muster/pb"
	"muster/store"
)

const (
	// maxLogAllocs bounds the allocs that one call reads at a time.
	maxLogAllocs = 1000
	// logRetry is the pause before a follower asks a node again.
	logRetry = 200 * time.Millisecond
)

// logRead is one call of ReadLogs. It asks each node for its allocs' output
// and merges the answers.
type logRead struct {
	*Server
	options   *pb.LogOptions
	job       store.JobKey
	only, run string // the id of an alloc or a run, if the call is for one

	sending sync.Mutex // guards stream, and is held for as long as a slow caller likes
	stream  pb.Control_ReadLogsServer

	mu      sync.Mutex            // guards the fields below, and is taken inside store.View
	sources map[string]*logSource // by alloc id
	active  int                   // allocs that are being read
}

type logSource struct {
	slot, node string
	tasks      int
	tail       string // what the cluster has of ended batch work, in case the node has nothing
	asked      bool
	lateComer  bool // it began after the call did, so none of its output is old
	cursors    map[logStream]*pb.LogCursor
}

type logStream struct {
	task string
	kind pb.LogCursor_Stream
}

func (s *Server) ReadLogs(req *pb.ReadLogsRequest, stream pb.Control_ReadLogsServer) error {
	r := &logRead{Server: s, options: req.Options, stream: stream, sources: map[string]*logSource{}}
	if r.options == nil {
		r.options = &pb.LogOptions{}
	}
	ctx, cancel := context.WithCancel(stream.Context())
	var readers sync.WaitGroup
	defer readers.Wait()
	defer cancel()
	collected, err := read(ctx, s, func(state *store.State) (*pb.Run, error) {
		err := r.resolve(ctx, state, req.Target)
		if run := state.Run(r.run); run != nil && !run.Live() && !run.HasSlots() {
			return run.Run, err
		}
		return nil, err
	})
	if err != nil {
		return err
	}
	for _, result := range collected.GetResults() {
		r.sendTail(result.Alloc, &logSource{slot: result.Slot, node: result.NodeName, tail: result.Output})
	}
	for _, cursor := range req.Resume {
		r.source(cursor.Alloc).cursors[logStream{cursor.Task, cursor.Stream}] = cursor
	}

	finished := make(chan struct{}, 1)
	for first := true; ; first = false {
		var asks []logAsk
		var over bool
		began := time.Now()
		changed := s.Store.View(func(state *store.State) { asks, over = r.unread(state, first) })
		for _, ask := range asks {
			readers.Go(func() {
				r.ask(ctx, ask)
				select {
				case finished <- struct{}{}:
				default:
				}
			})
		}
		if over {
			readers.Wait()
			if s.Store.Term().Err() != nil {
				return Status(store.ErrDeposed)
			}
			return nil
		}
		yield(time.Since(began))
		select {
		case <-changed:
		case <-finished:
		case <-ctx.Done():
			return ctx.Err()
		case <-s.Store.Term().Done():
			return Status(store.ErrDeposed)
		}
	}
}

// resolve takes the target for a job's name, and failing that for the id of an alloc or a run.
func (r *logRead) resolve(ctx context.Context, state *store.State, target *pb.JobRef) error {
	job, err := findJob(ctx, state, target)
	if status.Code(err) == codes.NotFound {
		if a, noAlloc := findAlloc(ctx, state, target.GetName()); status.Code(noAlloc) != codes.NotFound {
			if err = noAlloc; err == nil {
				job, r.only = a.Job, a.ID
			}
		} else if run, noRun := findRun(ctx, state, target.GetName()); status.Code(noRun) != codes.NotFound {
			if err = noRun; err == nil {
				job, r.run = run.Job, run.Id
			}
		}
	}
	if err != nil {
		return err
	}
	r.job = job.Key
	var tasks []string
	for _, v := range job.Versions {
		for _, g := range v.Spec.Groups {
			for _, t := range g.Tasks {
				tasks = append(tasks, t.Name)
			}
		}
	}
	if task := r.options.Task; task != "" && !slices.Contains(tasks, task) {
		return status.Errorf(codes.NotFound, "job %s has no task %q%s", job.Key.Name, task, textfmt.Suggest(task, tasks, "; it has "+textfmt.Some(slices.Compact(slices.Sorted(slices.Values(tasks))), 10)))
	}
	return nil
}

func (r *logRead) source(id string) *logSource {
	if r.sources[id] == nil {
		r.sources[id] = &logSource{cursors: map[logStream]*pb.LogCursor{}}
	}
	return r.sources[id]
}

// logAsk is one request to one node.
type logAsk struct {
	node string
	req  *pb.LogRequest
}

// unread returns the requests for the allocs that nobody is reading, and
// whether there will be no more.
func (r *logRead) unread(state *store.State, first bool) (asks []logAsk, over bool) {
	job := state.Job(r.job)
	if job == nil {
		return nil, true
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	allocs := r.candidates(state, job, first)
	over = !r.options.Follow || r.only != "" && (len(allocs) == 0 || allocs[0].Ended()) ||
		r.run != "" && (state.Run(r.run) == nil || !state.Run(r.run).Live())
	maps.DeleteFunc(r.sources, func(id string, _ *logSource) bool { return state.Alloc(id) == nil })

	type group struct {
		node      string
		lateComer bool
	}
	requests := map[group]*pb.LogRequest{}
	for _, a := range allocs {
		_, known := r.sources[a.ID]
		source, n := r.source(a.ID), state.Node(a.Placed.Node)
		source.lateComer = source.lateComer || !known && !first
		if source.asked || a.Status == nil || !first && !over && (n == nil || !n.Online) {
			continue
		}
		if r.active == maxLogAllocs {
			if r.run != "" && r.options.Follow { // the rest have their turn as these end
				over = false
			} else if first {
				asks = append(asks, logAsk{}) // stands for the notice
			}
			break
		}
		r.active++
		source.asked, source.slot, source.node, source.tasks = true, job.SlotName(a.Slot()), a.Placed.Node, len(a.Status.Tasks)
		source.tail = a.Status.Output
		g := group{source.node, source.lateComer}
		if requests[g] == nil {
			requests[g] = &pb.LogRequest{Options: &pb.LogOptions{Follow: r.options.Follow, Task: r.options.Task}}
			if !g.lateComer {
				requests[g].Options.Tail = r.options.Tail
			}
			asks = append(asks, logAsk{g.node, requests[g]})
		}
		requests[g].Allocs = append(requests[g].Allocs, a.ID)
		requests[g].Resume = slices.AppendSeq(requests[g].Resume, maps.Values(source.cursors))
	}
	return asks, over
}

// candidates returns the allocs whose output is the job's: the live ones, and
// the last of a slot that has none, in the newest run if the job has runs. While
// following, that includes any new one.
func (r *logRead) candidates(state *store.State, job *store.Job, first bool) []*store.Alloc {
	if r.only != "" {
		if a := state.Alloc(r.only); a != nil {
			return []*store.Alloc{a}
		}
		return nil
	}
	slots, newest := maps.Keys(job.Slots), ""
	if run := state.Run(r.run); run != nil {
		slots = run.Slots()
	} else if r.run != "" {
		return nil
	}
	for run := range job.NewestRuns() {
		if newest = run.Id; run.HasSlots() {
			break
		}
	}
	var allocs []*store.Alloc
	for id := range slots {
		slot := job.Slots[id]
		for _, a := range slot.Allocs {
			source := r.sources[a.ID]
			// A slot that was scaled away is history, unless the job was scaled to nothing.
			current := r.run != "" || a == slot.Last() && id.Run == newest && (a.Intent.GetStop() != pb.Intent_scaled_down || job.Live() == 0 && !job.Stopped())
			if first && source == nil && a.Ended() && !current {
				r.source(a.ID).asked = true
			} else if source == nil || !source.asked {
				allocs = append(allocs, a)
			}
		}
	}
	slices.SortFunc(allocs, func(a, b *store.Alloc) int {
		return cmp.Or(a.Slot().Compare(b.Slot()), cmp.Compare(a.Placed.Attempt, b.Placed.Attempt))
	})
	return allocs
}

func (r *logRead) ask(ctx context.Context, ask logAsk) {
	if ask.req == nil {
		r.notice(fmt.Sprintf("the job has more than %d allocs, and only that many are read; name an alloc to see another", maxLogAllocs))
		return
	}
	err := r.Dispatcher.ReadLogs(ctx, ask.node, ask.req, r.pass)
	if err != nil && ctx.Err() == nil && r.Store.Term().Err() == nil {
		r.notice(err.Error() + ", so its output is missing")
		for _, id := range ask.req.Allocs {
			r.fallBack(id)
		}
		if r.options.Follow {
			time.Sleep(logRetry)
		}
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	r.active -= len(ask.req.Allocs)
	for _, id := range ask.req.Allocs {
		if source := r.sources[id]; source != nil && err != nil && source.tail == "" {
			source.asked = false
		}
	}
}

// pass labels a chunk and sends it on.
func (r *logRead) pass(chunk *pb.LogChunk) error {
	if chunk.GetNotice() != "" {
		defer r.fallBack(chunk.Cursor.GetAlloc())
	}
	r.sending.Lock()
	defer r.sending.Unlock()
	r.mu.Lock()
	cursor := chunk.GetCursor()
	source := r.sources[cursor.GetAlloc()]
	if source != nil {
		if chunk.Label, chunk.NodeName = source.slot, source.node; source.tasks > 1 && cursor.Task != "" {
			chunk.Label += " " + cursor.Task
		}
		if chunk.Notice == "" {
			source.cursors[logStream{cursor.Task, cursor.Stream}] = cursor
		}
	}
	r.mu.Unlock()
	if source == nil {
		return nil
	}
	return r.stream.Send(chunk)
}

// fallBack sends what the cluster has of an alloc whose node has sent nothing.
func (r *logRead) fallBack(id string) {
	r.mu.Lock()
	var source logSource
	if s := r.sources[id]; s != nil && len(s.cursors) == 0 {
		source = *s
	}
	r.mu.Unlock()
	r.sendTail(id, &source)
}

func (r *logRead) sendTail(id string, source *logSource) {
	if source.tail == "" {
		return
	}
	r.sending.Lock()
	defer r.sending.Unlock()
	cursor := &pb.LogCursor{Alloc: id, Stream: pb.LogCursor_stdout}
	_ = r.stream.Send(&pb.LogChunk{Cursor: cursor, Label: source.slot, NodeName: source.node, Notice: "this is the end of the output, as the run's history keeps it"})
	_ = r.stream.Send(&pb.LogChunk{Cursor: cursor, Label: source.slot, NodeName: source.node, Data: []byte(source.tail)})
}

func (r *logRead) notice(text string) {
	r.sending.Lock()
	defer r.sending.Unlock()
	_ = r.stream.Send(&pb.LogChunk{Notice: text}) // a caller that has gone ends the call anyway
}
