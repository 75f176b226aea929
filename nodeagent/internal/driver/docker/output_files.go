package docker

import (
	"context"
	"path/filepath"
	"time"

	"muster/internal/base/loop"
	"muster/nodeagent/internal/filewatch"
)

const (
	// batchSize is how much output is gathered for one write.
	batchSize = 64 << 10
	// readPause is the least time between two looks at the engine's files. It lets lines gather.
	readPause = 10 * time.Millisecond
)

// fileSource copies output from the engine's own files, and saves a checkpoint after each batch.
type fileSource struct {
	*output
	files   *logFiles
	watcher *filewatch.Watcher

	batch  [2][]byte // for each stream, what has been read and not yet written
	latest [2]int64  // for each stream, the time of the last message that was read
}

func newFileSource(o *output, files *logFiles, watcher *filewatch.Watcher) *fileSource {
	s := &fileSource{output: o, files: files, watcher: watcher}
	if !o.checkpoint.HasCursor {
		s.findCursor()
		return s
	}
	files.cursor = o.checkpoint.Cursor
	for _, stream := range o.streams {
		stream.skip = stream.log.BytesSince(stream.checkpoint.Position)
	}
	return s
}

// findCursor passes over the messages that the checkpoint's times say have been written, which for a new container are none.
func (s *fileSource) findCursor() {
	s.rewind()
	s.files.reached = s.checkpoint.latest()
	_ = s.files.read(func(m message) bool { // The next read meets any error again.
		stream := s.streams[m.streamIndex()]
		rest := stream.unwritten(m)
		if len(rest) > 0 {
			stream.skip = int64(len(m.text) - len(rest))
		}
		return len(rest) == 0
	}, s.markGap)

	for _, stream := range s.streams {
		stream.replaying = false
	}
	s.saveCursor()
}

func (s *fileSource) follow(ctx context.Context) {
	dir := filepath.Dir(s.files.path)
	for {
		// The watch comes before the read, so that no change falls between the two.
		changed, stopWatching := s.watcher.Changed(dir)
		err := s.copy(ctx)
		if err != nil {
			loop.Sleep(ctx, time.Second)
		} else {
			select {
			case <-changed:
			case <-ctx.Done():
			}
		}
		stopWatching()
		if !loop.Sleep(ctx, readPause) {
			return
		}
	}
}

func (s *fileSource) finish(ctx context.Context) {
	defer s.files.close()
	err := s.copy(ctx)
	incomplete := err != nil || s.files.unfinished
	if incomplete && ctx.Err() == nil {
		s.markGap(gapDamaged)
	}
	if ctx.Err() == nil {
		s.markOutageBefore(endOfOutput)
	}
}

// markOutageBefore is called with the time of the message at the cursor.
func (s *fileSource) markOutageBefore(next int64) {
	if reason := s.outageBefore(next, s.files.atBlockStart()); reason != "" {
		s.markGap(reason)
		s.gapMarked = false
	}
}

// copy copies all that the files have, unless ctx ends first.
func (s *fileSource) copy(ctx context.Context) error {
	before := s.files.cursor
	err := s.files.read(func(m message) bool {
		i := m.streamIndex()
		// The lines of one write get one time.
		isLater := len(s.batch[i]) > 0 && m.time/int64(time.Millisecond) != s.latest[i]/int64(time.Millisecond)
		if isLater || len(s.batch[0])+len(s.batch[1]) >= batchSize {
			s.flush()
			if ctx.Err() != nil {
				return false
			}
		}
		s.markOutageBefore(m.time)
		s.batch[i] = append(s.batch[i], s.streams[i].unwritten(m)...)
		s.latest[i] = m.time
		return true
	}, s.markGap)

	// What has not come again by the end of the files was never the container's, or the engine has lost it.
	if err == nil && ctx.Err() == nil {
		for _, stream := range s.streams {
			stream.skip = 0
		}
	}
	if s.files.cursor != before {
		s.flush()
	}
	s.batch = [2][]byte{} // A quiet container holds no buffer.
	return err
}

// markGap puts the note after what has been read. The checkpoint keeps it from being counted as the container's output.
func (s *fileSource) markGap(reason string) {
	s.flush()
	s.output.markGap(reason)
	s.saveCursor()
}

func (s *fileSource) flush() {
	for i, stream := range s.streams {
		if len(s.batch[i]) > 0 {
			stream.log.AppendAt(s.batch[i], time.Unix(0, s.latest[i]))
			s.batch[i] = s.batch[i][:0]
		}
	}
	// While the logs are ahead of the cursor, it is the old checkpoint that says by how much.
	if s.streams[0].skip == 0 && s.streams[1].skip == 0 {
		s.saveCursor()
	}
}

// saveCursor also keeps the times up to date, for an agent that cannot read the files.
func (s *fileSource) saveCursor() {
	s.checkpoint.HasCursor = true
	s.checkpoint.Cursor = s.files.cursor
	for i, stream := range s.streams {
		stream.checkpoint.Position = stream.log.Position()
		if s.latest[i] != 0 {
			stream.checkpoint.Time = s.latest[i] + 1
		}
	}
	s.save()
}
