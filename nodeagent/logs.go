package nodeagent

import (
	"context"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"muster/internal/base/loop"
	"muster/internal/job/logline"
	"muster/nodeagent/internal/allocdir"
	"muster/nodeagent/internal/tasklog"
	"muster/pb"
)

const (
	// followPause is the least time between two reads of a followed log. It lets lines gather.
	followPause = 50 * time.Millisecond
	// mergeBytes is about how much output one request holds, in all, while it merges its streams.
	// A stalled reader keeps some chunks, and with its spans one then fits a buffer of 16 KiB.
	mergeBytes = 14 << 10
)

// sendLogs answers a request for logs on a stream of its own, so that a slow reader cannot hold up the session.
func (a *agent) sendLogs(ctx context.Context, client pb.DispatcherClient, req *pb.LogRequest) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	stream, err := client.SendLogs(ctx)
	if err != nil {
		return
	}
	if err := stream.Send(&pb.LogReply{Request: req.Id}); err != nil {
		return
	}

	// The leader answers only when it wants no more.
	go func() {
		defer cancel()
		_ = stream.RecvMsg(&pb.SendLogsResponse{})
	}()
	if req.List == nil {
		a.copyLogs(ctx, req, stream.Send)
	} else {
		for _, log := range a.gc.listLogs(req.List) {
			_ = stream.Send(&pb.LogReply{Listed: log}) // A stream that has failed is over anyway.
		}
	}
	_ = stream.CloseSend()
	<-ctx.Done()
}

// copyLogs sends the output that there is, in the order of its times, and then what comes if that is asked for.
func (a *agent) copyLogs(ctx context.Context, req *pb.LogRequest, send func(*pb.LogReply) error) {
	filter, err := logline.NewFilter(req.Options)
	if err != nil {
		_ = send(&pb.LogReply{Chunk: &pb.LogChunk{Notice: err.Error()}}) // Nothing more is sent either way.
		return
	}
	r := &logRequest{LogRequest: req, agent: a, filter: filter, changed: make(chan struct{}, 1)}
	var logs []*allocLog
	for _, id := range req.Allocs {
		log := &allocLog{request: r, id: id, readers: map[tasklog.Stream]*tasklog.Reader{}, unpin: sync.OnceFunc(a.gc.pinLogs(id))}
		defer log.close()
		log.stale.Store(true)
		logs = append(logs, log)
	}

	for ctx.Err() == nil {
		var sources []logline.Source
		r.streams = 0
		for _, log := range logs {
			if log.stale.Swap(false) {
				sources = append(sources, log.newOutput(ctx)...)
			}
		}
		err := logline.Merge(sources, func(chunk *pb.LogChunk) error { return send(&pb.LogReply{Chunk: chunk}) })
		if err == nil && !r.following {
			r.following = true
			err = send(&pb.LogReply{CaughtUp: true})
		}
		for _, log := range logs {
			if log.done {
				log.close()
			}
		}
		logs = slices.DeleteFunc(logs, func(log *allocLog) bool { return log.done })
		if err != nil || len(logs) == 0 || !loop.Sleep(ctx, followPause) {
			return
		}

		select {
		case <-r.changed:
		case <-ctx.Done():
			return
		}
	}
}

// logRequest is what the allocs of one request share.
type logRequest struct {
	*pb.LogRequest
	agent   *agent
	filter  logline.Filter
	changed chan struct{} // receives when an alloc's log has become stale

	following bool // the output that existed when the request came has been sent
	streams   int  // how many are being merged
}

// allocLog reads the output of one alloc for one request.
type allocLog struct {
	request *logRequest
	id      string
	dir     string // of the logs
	unpin   func()
	readers map[tasklog.Stream]*tasklog.Reader

	stale        atomic.Bool // the alloc may have written something, or ended, since the last read
	done         bool        // there will be no more to read
	stopWatching func()      // nil while nothing is watched
}

// newOutput returns a source for each stream, with what has come since the last call.
// They end however fast the task writes, since they go no further than the files that are there now.
func (l *allocLog) newOutput(ctx context.Context) (sources []logline.Source) {
	r := l.request
	l.unwatch()
	runner, held := r.agent.allocs.lookup(l.id)
	l.done = runner == nil || !r.Options.GetFollow()
	own := allocdir.For(r.agent.DataDir, l.id)
	l.dir = own.Logs()
	switch {
	case !held && r.following:
		return nil
	case !held:
		var archived bool
		if l.dir, archived = r.agent.gc.archive.Dir(l.id); !archived {
			return []logline.Source{l.notice("the node no longer has this output")}
		}
	case !l.done:
		l.watch(runner.AfterEnd) // This comes before the read, so that no change falls between the two.
	case own.LogsCleared():
		sources = append(sources, l.notice("the node has removed this output, because its disk was nearly full"))
	}

	files := tasklog.List(l.dir)
	for _, stream := range slices.SortedFunc(maps.Keys(files), tasklog.Stream.Compare) {
		if only := r.Options.GetTask(); only == "" || only == stream.Task {
			sources = append(sources, l.source(ctx, stream, files[stream]))
			r.streams++
		}
	}
	return sources
}

// watch makes the log stale at the alloc's next write, or at its end.
func (l *allocLog) watch(afterEnd func(func()) (stop func() bool)) {
	makeStale := func() {
		l.stale.Store(true)
		loop.Notify(l.request.changed)
	}
	stopForFiles := l.request.agent.logWatcher.AfterChange(l.dir, makeStale)
	stopForEnd := afterEnd(makeStale)
	l.stopWatching = func() {
		stopForFiles()
		stopForEnd()
	}
}

func (l *allocLog) unwatch() {
	if l.stopWatching != nil {
		l.stopWatching()
		l.stopWatching = nil
	}
}

// source reads one stream to the end of the listed files. An error becomes a notice, and ends the following.
func (l *allocLog) source(ctx context.Context, stream tasklog.Stream, files []uint32) logline.Source {
	if l.readers[stream] == nil {
		l.readers[stream] = l.open(stream, files)
		l.readers[stream].Filter = l.request.filter
	}
	reader, final, failed := l.readers[stream], l.done, false
	return func() *pb.LogChunk {
		if failed {
			return nil
		}
		chunk, err := reader.Next(ctx, files, final, mergeBytes/l.request.streams)
		if err != nil {
			failed, l.done = true, true
			return l.notice(err.Error())()
		}
		if chunk != nil {
			chunk.Cursor.Alloc = l.id
		}
		return chunk
	}
}

// notice returns a source that has one notice.
func (l *allocLog) notice(text string) logline.Source {
	next := &pb.LogChunk{Cursor: &pb.LogCursor{Alloc: l.id}, Notice: text}
	return func() (chunk *pb.LogChunk) {
		chunk, next = next, nil
		return chunk
	}
}

// open returns a reader at the place that the request asks for. A stream that appears while it is followed is read from its start.
func (l *allocLog) open(stream tasklog.Stream, files []uint32) *tasklog.Reader {
	r := l.request
	for _, cursor := range r.Resume {
		if cursor.Alloc == l.id && cursor.Task == stream.Task && cursor.Stream == stream.Kind {
			return tasklog.NewReader(l.dir, stream, cursor.File, cursor.Offset)
		}
	}
	if options := r.Options; options != nil && options.Tail != nil && !r.following {
		return tasklog.NewTailReader(l.dir, stream, files, int(*options.Tail))
	}
	return tasklog.NewReader(l.dir, stream, 0, 0)
}

// close can be repeated.
func (l *allocLog) close() {
	defer l.unpin()
	l.unwatch()
	for _, reader := range l.readers {
		reader.Close()
	}
}
