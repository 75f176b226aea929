package control

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"sync"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"muster/internal/base/loop"
	"muster/internal/base/textfmt"
	"muster/internal/job/logline"
	"muster/pb"
	"muster/store"
)

// This file holds the loop of a call of ReadLogs, and passes the nodes' output
// on. logsources.go decides which allocs to read, logarchive.go finds those
// that are off the record, and logbacklog.go puts what was there before the call in order.

const (
	// maxLogAllocs bounds the allocs that one call reads at a time.
	maxLogAllocs = 1000
	// logRetryDelay is the pause before a follower asks a node again.
	logRetryDelay = 200 * time.Millisecond
)

// logReader is one call of ReadLogs. It asks each node for its allocs' output,
// from a goroutine for each request, and merges the answers.
type logReader struct {
	server  *Server
	options *pb.LogOptions
	filter  logline.Filter
	job     store.JobKey
	alloc   string         // the id, if the call is for one alloc
	run     string         // the id, if the call is for one run
	ended   []*pb.AllocLog // allocs that are to be read even if they are not on record
	rounds  int            // how many looks the loop has taken at the allocs

	sendMu sync.Mutex // guards stream, and is held for as long as a slow caller likes
	stream pb.Control_ReadLogsServer

	// mu guards the fields below. It is taken inside a view, and while sendMu is held.
	mu      sync.Mutex
	sources map[string]*logSource // by alloc id
	reading int                   // how many allocs are being read
}

func (s *Server) ReadLogs(req *pb.ReadLogsRequest, stream pb.Control_ReadLogsServer) error {
	ctx := stream.Context()
	filter, err := logline.NewFilter(req.Options)
	if err != nil {
		return status.Error(codes.InvalidArgument, err.Error())
	}
	r := &logReader{server: s, options: req.Options, filter: filter, stream: stream, sources: map[string]*logSource{}}
	if r.options == nil {
		r.options = &pb.LogOptions{}
	}

	if err := r.begin(ctx, req.Target); err != nil {
		return err
	}
	for _, log := range r.ended {
		r.source(log.Alloc).keepWithoutRecord = true
	}
	for _, cursor := range req.Resume {
		r.source(cursor.Alloc).setCursor(cursor)
	}
	return r.loop(ctx)
}

// begin finds what the call is for, and the output of that which has outlived its allocs' records.
func (r *logReader) begin(ctx context.Context, target *pb.JobRef) error {
	var query *pb.LogQuery
	var collected *pb.Run // if the call is for a run whose allocs' records are gone
	err := r.server.view(ctx, func(state *store.State) error {
		if err := r.resolve(ctx, state, target); err != nil {
			return err
		}
		run := state.Run(r.run)
		if run != nil && !run.Live() && !run.HasSlots() {
			collected = run.Run
		}
		// The records of a run's first attempts may be gone before those of its last.
		retried := run != nil && slices.ContainsFunc(run.Results, func(result *pb.Result) bool { return result.Attempts > 1 })
		searchesJob := r.alloc == "" && r.options.Filters()
		if (retried && !r.options.Follow) || searchesJob || collected != nil {
			query = &pb.LogQuery{JobId: state.Job(r.job).Record.Id, IdPrefix: r.run}
		}
		return nil
	})
	if isNotFound(err) && r.job.Name == "" && idPattern.MatchString(strings.ToLower(target.GetName())) {
		return r.resolveEnded(ctx, target.Name)
	}
	if query == nil {
		return err
	}

	r.includeEnded(ctx, query)
	// The run's record has the end of any output that its node no longer has.
	for _, result := range collected.GetResults() {
		source := &logSource{slot: result.Slot, node: result.NodeName, tail: result.Output, ended: collected.Ended.AsTime()}
		if slices.ContainsFunc(r.ended, func(log *pb.AllocLog) bool { return log.Alloc == result.Alloc }) {
			r.sources[result.Alloc] = source
		} else {
			r.sendTail(result.Alloc, source)
		}
	}
	return nil
}

// loop starts a request for each alloc as it becomes readable, until there will be no more.
func (r *logReader) loop(ctx context.Context) error {
	ctx, cancel := context.WithCancel(ctx)
	var requests sync.WaitGroup
	defer requests.Wait()
	defer cancel()

	leadership := r.server.Store.Context()
	finished := make(chan struct{}, 1)
	for first := true; ; first = false {
		began := time.Now()
		round, changed := r.nextRound(first)
		if round.truncated {
			r.sendNotice(fmt.Sprintf("the job has more than %d allocs, and only that many are read; "+
				"name an alloc to see another", maxLogAllocs))
		}
		for _, node := range round.outdated {
			r.sendNotice(fmt.Sprintf("node %s cannot read logs by time or by text until it is upgraded, so its output is missing", node))
		}

		backlog := newLogBacklog(r.forward)
		for _, key := range round.order {
			// Output that comes while a caller follows is sent as it comes, and an older node gives no times.
			feed := backlog.newFeed(first && key.hasTimes)
			requests.Go(func() {
				r.readFrom(ctx, key.node, round.requests[key], feed)
				loop.Notify(finished)
			})
		}
		if err := backlog.merge(ctx); err != nil {
			return err
		}
		if round.last {
			requests.Wait()
			if leadership.Err() != nil {
				return Status(store.ErrDeposed)
			}
			return nil
		}

		throttle(time.Since(began))
		select {
		case <-changed:
		case <-finished:
		case <-ctx.Done():
			return ctx.Err()
		case <-leadership.Done():
			return Status(store.ErrDeposed)
		}
	}
}

// resolve finds what the call is for, and checks that it has the task that is asked for.
func (r *logReader) resolve(ctx context.Context, state *store.State, target *pb.JobRef) error {
	job, err := r.findTarget(ctx, state, target)
	if err != nil {
		return err
	}
	r.job = job.Key
	task := r.options.Task
	if task == "" {
		return nil
	}

	var tasks []string
	for _, v := range job.Versions {
		for _, g := range v.Spec.Groups {
			tasks = append(tasks, mapSlice(g.Tasks, (*pb.Task).GetName)...)
		}
	}
	if slices.Contains(tasks, task) {
		return nil
	}
	slices.Sort(tasks)
	tasks = slices.Compact(tasks)
	advice := textfmt.Suggest(task, tasks, "; it has "+textfmt.JoinFirst(tasks, 10))
	return status.Errorf(codes.NotFound, "job %s has no task %q%s", job.Key.Name, task, advice)
}

// findTarget takes the target for a job's name, and failing that for the id of
// an alloc or a run, which it records. It returns the job in any case.
func (r *logReader) findTarget(ctx context.Context, state *store.State, target *pb.JobRef) (*store.Job, error) {
	job, jobErr := findJob(ctx, state, target)
	if !isNotFound(jobErr) {
		return job, jobErr
	}

	a, err := findAlloc(ctx, state, target.GetName())
	if err == nil {
		r.alloc = a.ID
		return a.Job, nil
	}
	if !isNotFound(err) {
		return nil, err
	}

	run, err := findRun(ctx, state, target.GetName())
	if err == nil {
		r.run = run.Id
		return run.Job, nil
	}
	if !isNotFound(err) {
		return nil, err
	}
	return nil, jobErr
}

// readFrom makes one request of one node, and passes on its answers.
func (r *logReader) readFrom(ctx context.Context, node string, req *pb.LogRequest, feed *logFeed) {
	err := r.server.Dispatcher.ReadLogs(ctx, node, req, feed.take)
	feed.catchUp()
	callGoesOn := ctx.Err() == nil && r.server.Store.Context().Err() == nil
	if err != nil && callGoesOn {
		r.sendNotice(err.Error() + ", so its output is missing")
		for _, id := range req.Allocs {
			r.fallBackToTail(id)
		}
		if r.options.Follow {
			time.Sleep(logRetryDelay)
		}
	}

	r.mu.Lock()
	defer r.mu.Unlock()
	r.reading -= len(req.Allocs)
	if err == nil {
		return
	}
	// The next round asks again for the allocs that have no tail to show instead.
	for _, id := range req.Allocs {
		if source := r.sources[id]; source != nil && source.tail == "" {
			source.handled = false
		}
	}
}

// forward sends on a chunk from a node, unless its alloc is no longer on record.
func (r *logReader) forward(chunk *pb.LogChunk) error {
	if chunk.GetNotice() != "" {
		defer r.fallBackToTail(chunk.Cursor.GetAlloc())
	}
	r.sendMu.Lock()
	defer r.sendMu.Unlock()
	if known := r.label(chunk); !known {
		return nil
	}
	return r.stream.Send(chunk)
}

// label says in a chunk where it is from, and records how far its stream has
// come. It reports whether the chunk's alloc is known.
func (r *logReader) label(chunk *pb.LogChunk) bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	cursor := chunk.GetCursor()
	source := r.sources[cursor.GetAlloc()]
	if source == nil {
		return false
	}

	chunk.NodeName = source.node
	chunk.Label = source.slot
	if source.tasks > 1 && cursor.Task != "" {
		chunk.Label += " " + cursor.Task
	}
	if chunk.Notice == "" {
		source.setCursor(cursor)
	}
	return true
}

// fallBackToTail sends what the cluster has of an alloc's output, if its node has sent none.
func (r *logReader) fallBackToTail(id string) {
	var source logSource
	r.mu.Lock()
	if known := r.sources[id]; known != nil && len(known.cursors) == 0 {
		source = *known
	}
	r.mu.Unlock()
	r.sendTail(id, &source)
}

func (r *logReader) sendTail(id string, source *logSource) {
	if source.tail == "" {
		return
	}
	const notice = "this is the end of the output, as the run's history keeps it"
	cursor := &pb.LogCursor{Alloc: id, Stream: pb.LogCursor_stdout}
	lines := &pb.LogChunk{Cursor: cursor, Label: source.slot, NodeName: source.node}
	tail := []byte(source.tail)
	for from, to := range r.filter.Matches(tail) {
		if r.filter.Covers(source.ended) {
			lines.AppendLines(tail[from:to], source.ended, 0)
		}
	}
	r.sendAll(&pb.LogChunk{Cursor: cursor, Label: source.slot, NodeName: source.node, Notice: notice}, lines)
}

func (r *logReader) sendNotice(text string) { r.sendAll(&pb.LogChunk{Notice: text}) }

// sendAll sends chunks with no other between them.
func (r *logReader) sendAll(chunks ...*pb.LogChunk) {
	r.sendMu.Lock()
	defer r.sendMu.Unlock()
	for _, chunk := range chunks {
		_ = r.stream.Send(chunk) // a caller that has gone ends the call anyway
	}
}
