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

// The engine keeps a container's output as messages with timestamps, and this file copies it
// to the task's logs. Before it writes the first message of each timestamp, it saves a
// checkpoint: that timestamp, and where the log ends. So however the agent ends, the next
// one knows how much of that timestamp's output has been written, and repeats none of it.

const (
	// maxMessageSize is where the engine cuts a line, with the timestamp that goes before it.
	maxMessageSize = 16<<10 + len("2006-01-02T15:04:05.000000000Z ")
	// maxFinalFailures is how often the engine may refuse the last copy before the rest of the output is given up.
	maxFinalFailures = 3
)

// checkpoint is written in place with no fsync, since a crash of the machine takes the end of the log as well.
// Its binary form is on disk: one for stdout, and then one for stderr.
type checkpoint struct {
	Time     int64 // in Unix nanoseconds, or zero before the first message
	Position tasklog.Position
}

// outputCopier copies the output of one container.
type outputCopier struct {
	attempt        *attempt
	tty            bool
	checkpointFile *os.File
	streams        []*logStream // stdout and stderr, or none if the task keeps no logs
}

// logStream writes one of a container's two outputs to its log. Each Write takes one message.
type logStream struct {
	log        *tasklog.Writer
	saveTo     *io.OffsetWriter // its part of the checkpoint file
	checkpoint checkpoint

	replaying bool  // messages from before the checkpoint may come, and have been written
	skip      int64 // the bytes with the checkpoint's timestamp that have been written, and are still to come again
	time      int64 // of the last message
}

func (a *attempt) checkpointPath() string {
	return filepath.Join(stateDir(a.config.DataDir), containerName(a.key, 0)+".mark")
}

func (a *attempt) openOutput(tty bool) *outputCopier {
	o := &outputCopier{attempt: a, tty: tty}
	process := a.process()
	if process.Logs.GetDisabled() {
		return o
	}

	// Without the file, reads and writes of checkpoints fail, and copying goes on.
	file, err := os.OpenFile(a.checkpointPath(), os.O_RDWR|os.O_CREATE, 0o600)
	if err != nil {
		a.config.Log.Warn("cannot mark how far a container's output is copied; a restart of the agent will repeat it",
			"task", a.key, "error", err)
	}
	o.checkpointFile = file

	size := int64(binary.Size(checkpoint{}))
	maxFiles, maxFileSize := process.Logs.GetMaxFiles(), int64(process.Logs.GetMaxFileSize())<<20
	for i, kind := range []pb.LogCursor_Stream{pb.LogCursor_stdout, pb.LogCursor_stderr} {
		offset := int64(i) * size
		s := &logStream{
			log:    tasklog.NewWriter(process.LogDir, tasklog.Stream{Task: a.key.Task, Kind: kind}, maxFiles, maxFileSize),
			saveTo: io.NewOffsetWriter(file, offset),
		}
		_ = binary.Read(io.NewSectionReader(file, offset, size), binary.BigEndian, &s.checkpoint) // there may be none yet
		o.streams = append(o.streams, s)
	}
	return o
}

// follow copies output as it comes, until ctx ends.
func (o *outputCopier) follow(ctx context.Context) {
	if len(o.streams) == 0 {
		return
	}
	for {
		err := o.copy(ctx, true)
		if isUnreadable(err) || !loop.Sleep(ctx, time.Second) {
			return
		}
	}
}

// isUnreadable reports whether asking for the output again would not help, as with a logging driver that only sends.
func isUnreadable(err error) bool { return errdefs.IsNotImplemented(err) || errdefs.IsNotFound(err) }

// finish copies the rest of an ended container's output, whose last part follow may have missed, and closes the logs.
func (o *outputCopier) finish(ctx context.Context) {
	if len(o.streams) == 0 {
		return
	}
	for failures := 0; failures < maxFinalFailures; {
		err := o.copy(ctx, false)
		if err == nil || isUnreadable(err) || !loop.Sleep(ctx, time.Second) {
			break
		}
		if !isUnreachable(err) { // an engine that is away is waited for without limit
			failures++
		}
	}

	for _, s := range o.streams {
		if ctx.Err() == nil {
			s.log.Close()
		} else {
			s.log.Suspend() // the next agent goes on with it
		}
	}
	o.checkpointFile.Close()
}

// copy asks the engine for all output from the older of the two checkpoints on.
func (o *outputCopier) copy(ctx context.Context, follow bool) error {
	stdout, stderr := o.streams[0], o.streams[1]
	stdout.rewind()
	stderr.rewind()

	options := client.ContainerLogsOptions{ShowStdout: true, ShowStderr: true, Timestamps: true, Follow: follow}
	if since := min(stdout.checkpoint.Time, stderr.checkpoint.Time); since != 0 {
		options.Since = fmt.Sprintf("%d.%09d", since/1e9, since%1e9)
	}
	body, err := o.attempt.engine().ContainerLogs(ctx, o.attempt.containerID(), options)
	if err != nil {
		return err
	}
	defer body.Close()

	if o.tty {
		return copyLines(stdout, body)
	}
	_, err = stdcopy.StdCopy(stdout, stderr, body)
	return err
}

// copyLines splits a terminal's output, which has no frames, into the engine's messages.
func copyLines(s *logStream, body io.Reader) error {
	lines := bufio.NewReaderSize(body, maxMessageSize)
	for {
		line, err := lines.ReadSlice('\n')
		atEnd := errors.Is(err, io.EOF)
		if err != nil && !atEnd && !errors.Is(err, bufio.ErrBufferFull) {
			return err
		}
		_, _ = s.Write(line)
		if atEnd {
			return nil
		}
	}
}

// rewind prepares for the engine to send messages that have been written already.
func (s *logStream) rewind() {
	s.replaying = s.checkpoint.Time != 0
	s.skip = s.log.BytesSince(s.checkpoint.Position)
	s.time = 0
}

// Write never fails. A message with no timestamp continues the one before it.
func (s *logStream) Write(message []byte) (int, error) {
	text := message
	if stamp, rest, ok := bytes.Cut(message, []byte{' '}); ok {
		if at, err := time.Parse(time.RFC3339Nano, string(stamp)); err == nil {
			s.time = at.UnixNano()
			text = rest
		}
	}
	alreadyWritten := s.replaying && s.time < s.checkpoint.Time
	if len(text) == 0 || alreadyWritten {
		return len(message), nil
	}

	if s.time != s.checkpoint.Time {
		s.saveCheckpoint()
	}
	skipped := min(s.skip, int64(len(text)))
	s.skip -= skipped
	s.log.Append(text[skipped:])
	return len(message), nil
}

func (s *logStream) saveCheckpoint() {
	s.replaying = false
	s.skip = 0
	s.checkpoint = checkpoint{Time: s.time, Position: s.log.Position()}
	// The output matters more than the checkpoint, so errors are ignored.
	_, _ = s.saveTo.Seek(0, io.SeekStart)
	_ = binary.Write(s.saveTo, binary.BigEndian, s.checkpoint)
}
