package docker

import (
	"bufio"
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"time"

	"github.com/containerd/errdefs"
	"github.com/moby/moby/api/pkg/stdcopy"
	"github.com/moby/moby/client"

	"muster/internal/base/loop"
	"muster/nodeagent/internal/tasklog"
	"muster/pb"
)

// The engine keeps a container's output, as messages with their times, and
// this file copies it to the task's logs. Before it writes the first message of
// each time, it marks that time and where the log ends. So however the agent
// ends, the next one knows how much of that time's output has been written.

// longestMessage is where the engine cuts a line, with the time that goes before it.
const longestMessage = 16<<10 + len("2006-01-02T15:04:05.000000000Z ")

// mark is written in place with no fsync: a crash of the machine takes the end of the log as well.
type mark struct {
	Time int64 // in Unix nanoseconds, or zero before the first message
	At   tasklog.Position
}

type output struct {
	*attempt
	tty     bool
	marks   *os.File
	streams []*stream // none if the task keeps no logs
}

// stream takes one of the container's two, a message with each write.
type stream struct {
	log   *tasklog.Writer
	marks *io.OffsetWriter
	mark  mark

	replaying bool  // what comes has been written before, as far as is known
	skip      int64 // bytes of the marked time that have
	time      int64 // of the last message
}

func (a *attempt) markPath() string {
	return filepath.Join(stateDir(a.DataDir), containerName(a.key, 0)+".mark")
}

func (a *attempt) openOutput(tty bool) *output {
	o, p := &output{attempt: a, tty: tty}, a.record.Load().Process
	if p.Logs.GetDisabled() {
		return o
	}
	var err error
	if o.marks, err = os.OpenFile(a.markPath(), os.O_RDWR|os.O_CREATE, 0o600); err != nil {
		a.Log.Warn("cannot mark how far a container's output is copied; a restart of the agent will repeat it", "task", a.key, "error", err)
	}
	for i, kind := range []pb.LogCursor_Stream{pb.LogCursor_stdout, pb.LogCursor_stderr} {
		size := int64(binary.Size(mark{}))
		s := &stream{
			log:   tasklog.NewWriter(p.LogDir, tasklog.Stream{Task: a.key.Task, Kind: kind}, p.Logs.GetMaxFiles(), int64(p.Logs.GetMaxFileSize())<<20),
			marks: io.NewOffsetWriter(o.marks, int64(i)*size),
		}
		_ = binary.Read(io.NewSectionReader(o.marks, int64(i)*size, size), binary.BigEndian, &s.mark) // else there is none yet
		o.streams = append(o.streams, s)
	}
	return o
}

// follow copies output as it comes, until ctx ends.
func (o *output) follow(ctx context.Context) {
	for len(o.streams) > 0 && !unreadable(o.copy(ctx, true)) && loop.Sleep(ctx, time.Second) { //nolint:revive // the work is in the condition
	}
}

// unreadable reports whether asking again would not help, as with a logging driver that only sends.
func unreadable(err error) bool { return errdefs.IsNotImplemented(err) || errdefs.IsNotFound(err) }

// finish copies the rest of an ended container's output. A follower may have missed the last of it.
func (o *output) finish(ctx context.Context) {
	for tries := 0; len(o.streams) > 0 && tries < 3; {
		err := o.copy(ctx, false)
		if err == nil || unreadable(err) || !loop.Sleep(ctx, time.Second) {
			break
		}
		if !unanswered(err) {
			tries++
		}
	}
	for _, s := range o.streams {
		if ctx.Err() == nil {
			s.log.Close()
		} else {
			s.log.Suspend()
		}
	}
	o.marks.Close()
}

func (o *output) copy(ctx context.Context, follow bool) error {
	for _, s := range o.streams {
		s.rewind()
	}
	options := client.ContainerLogsOptions{ShowStdout: true, ShowStderr: true, Timestamps: true, Follow: follow}
	if since := min(o.streams[0].mark.Time, o.streams[1].mark.Time); since != 0 {
		options.Since = fmt.Sprintf("%d.%09d", since/1e9, since%1e9)
	}
	body, err := o.engine.ContainerLogs(ctx, o.id(), options)
	if err != nil {
		return err
	}
	defer body.Close()
	if !o.tty {
		_, err = stdcopy.StdCopy(o.streams[0], o.streams[1], body)
		return err
	}
	// A terminal's output has no frames.
	for lines := bufio.NewReaderSize(body, longestMessage); ; {
		line, err := lines.ReadSlice('\n')
		if err != nil && !errors.Is(err, bufio.ErrBufferFull) && !errors.Is(err, io.EOF) {
			return err
		}
		if _, _ = o.streams[0].Write(line); errors.Is(err, io.EOF) {
			return nil
		}
	}
}

// rewind is for when the engine is about to send its messages from the start.
func (s *stream) rewind() { s.replaying, s.skip, s.time = s.mark.Time != 0, s.log.Since(s.mark.At), 0 }

func (s *stream) Write(message []byte) (int, error) {
	text := message
	if stamp, rest, ok := bytes.Cut(message, []byte{' '}); ok {
		if at, err := time.Parse(time.RFC3339Nano, string(stamp)); err == nil {
			s.time, text = at.UnixNano(), rest
		}
	}
	switch {
	case len(text) == 0 || s.replaying && s.time < s.mark.Time:
		return len(message), nil
	case s.time != s.mark.Time:
		s.replaying, s.skip, s.mark = false, 0, mark{s.time, s.log.Position()}
		_, _ = s.marks.Seek(0, io.SeekStart)
		_ = binary.Write(s.marks, binary.BigEndian, s.mark) // the output matters more
	}
	written := min(s.skip, int64(len(text)))
	s.skip -= written
	s.log.Append(text[written:])
	return len(message), nil
}
