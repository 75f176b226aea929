package nodeagent

import (
	"context"
	"maps"
	"slices"
	"time"

	"muster/nodeagent/internal/allocdir"
	"muster/nodeagent/internal/tasklog"
	"muster/pb"
)

// followInterval is how often a followed log is looked at. Polling only while
// someone follows costs less than a watch on every task's directory.
const followInterval = 50 * time.Millisecond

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
	leaderDone := make(chan struct{})
	go func() {
		defer close(leaderDone)
		_ = stream.RecvMsg(&pb.SendLogsResponse{})
	}()
	defer func() {
		_ = stream.CloseSend()
		<-leaderDone
	}()

	send := func(chunk *pb.LogChunk) error { return stream.Send(&pb.LogReply{Chunk: chunk}) }
	var logs []*allocLog
	for _, id := range req.Allocs {
		log := &allocLog{
			id:      id,
			dir:     allocdir.For(a.DataDir, id),
			allocs:  a.allocs,
			req:     req,
			send:    send,
			readers: map[tasklog.Stream]*tasklog.Reader{},
		}
		defer log.close()
		logs = append(logs, log)
	}

	buf := tasklog.NewBuffer()
	for {
		var following []*allocLog
		for _, log := range logs {
			if log.sendNew(buf) {
				following = append(following, log)
			}
		}
		logs = following
		if len(logs) == 0 {
			return
		}

		select {
		case <-a.Clock.After(followInterval):
		case <-leaderDone:
			return
		}
	}
}

// allocLog reads the output of one alloc for one request.
type allocLog struct {
	id     string
	dir    allocdir.Dir
	allocs *allocSet
	req    *pb.LogRequest
	send   func(*pb.LogChunk) error

	readers   map[tasklog.Stream]*tasklog.Reader
	following bool // the output that existed when the request came has been sent
}

// sendNew sends the output that has come since the last call, and reports whether there may be more later.
func (l *allocLog) sendNew(buf []byte) (more bool) {
	runner, held := l.allocs.lookup(l.id)
	if !held {
		if !l.following {
			l.sendNotice("the node no longer has this output")
		}
		return false
	}
	more = runner != nil && l.req.Options.GetFollow()

	files := tasklog.List(l.dir.Logs())
	for _, stream := range slices.SortedFunc(maps.Keys(files), tasklog.Stream.Compare) {
		if only := l.req.Options.GetTask(); only != "" && only != stream.Task {
			continue
		}
		if !l.sendStream(stream, files[stream], !more, buf) {
			return false
		}
	}
	if !more && l.dir.LogsCleared() {
		l.sendNotice("the node has removed this output, because its disk was nearly full")
	}
	l.following = true
	return more
}

// sendStream sends what is new in one stream, and reports whether that worked. It ends
// however fast the task writes, since it goes no further than the listed files.
func (l *allocLog) sendStream(stream tasklog.Stream, files []uint32, final bool, buf []byte) bool {
	if l.readers[stream] == nil {
		l.readers[stream] = l.open(stream, files)
	}
	for {
		chunk, err := l.readers[stream].Next(files, final, buf)
		if err != nil {
			l.sendNotice(err.Error())
			return false
		}
		if chunk == nil {
			return true
		}
		chunk.Cursor.Alloc = l.id
		if err := l.send(chunk); err != nil {
			return false
		}
	}
}

func (l *allocLog) sendNotice(text string) {
	_ = l.send(&pb.LogChunk{Cursor: &pb.LogCursor{Alloc: l.id}, Notice: text}) // nothing more is sent either way
}

// open returns a reader at the place that the request asks for. A stream that appears while it is followed is read from its start.
func (l *allocLog) open(stream tasklog.Stream, files []uint32) *tasklog.Reader {
	for _, cursor := range l.req.Resume {
		if cursor.Alloc == l.id && cursor.Task == stream.Task && cursor.Stream == stream.Kind {
			return tasklog.NewReader(l.dir.Logs(), stream, cursor.File, cursor.Offset)
		}
	}
	if options := l.req.Options; options != nil && options.Tail != nil && !l.following {
		return tasklog.NewTailReader(l.dir.Logs(), stream, files, int(*options.Tail))
	}
	return tasklog.NewReader(l.dir.Logs(), stream, 0, 0)
}

func (l *allocLog) close() {
	for _, reader := range l.readers {
		reader.Close()
	}
}
