package docker

import (
	"bufio"
	"bytes"
	"context"
	"errors"
	"io"
	"time"

	"github.com/containerd/errdefs"
	"github.com/moby/moby/api/pkg/stdcopy"
	"github.com/moby/moby/client"

	"muster/internal/base/loop"
)

const (
	// maxMessageSize is where the engine cuts a line, with the timestamp that goes before it.
	maxMessageSize = 16<<10 + len("2006-01-02T15:04:05.000000000Z ")
	// messageOverhead is the most that a message takes up in the engine's files besides its text, if nothing in that is escaped.
	messageOverhead = len(`{"log":"\n","stream":"stdout","time":"2006-01-02T15:04:05.000000000Z"}`)
	// maxFinalFailures is how often the engine may refuse the last copy before the rest of the output is given up.
	maxFinalFailures = 3
	// requestPause is the least time between two requests for a container's output.
	requestPause = 100 * time.Millisecond
	// maxFollow is how long the engine's follower is waited for, since one that has met a torn record stays silent.
	maxFollow = 30 * time.Second
	wholeLog  = "all"
)

// tails are the numbers of last messages that are asked for, in turn, until they reach back to the anchor.
// The engine finds those at little cost, whereas it would decode its whole log to find a time.
var tails = []string{"128", "2048", "32768", wholeLog}

var (
	// errGrown and errNoAnchor are how the reader of a request's messages ends it early.
	errGrown    = errors.New("the log has grown")
	errNoAnchor = errors.New("the messages do not reach back to the anchor")
)

// apiSource copies output by asking the engine for the end of its log, which needs no access to its files.
// It saves a checkpoint before the first message of each timestamp.
type apiSource struct {
	*output
	attempt  *attempt
	tty      bool
	rotation rotation

	anchor anchor
	last   int64 // the time of the last message that was read
	copied int   // how many messages have been written
	torn   bool  // the log has been found to have a torn record
}

// anchor names the last whole line that was read, so that the next request can go on from there even if the clock
// has been set back. Of several lines with one time, it is the first.
type anchor struct {
	time  int64    // zero if there is no anchor
	since [2]int64 // for each stream, the bytes that were read after it
}

func (a *anchor) is(m message) bool { return m.time == a.time && m.endsLine() }

// advance takes note of the next message.
func (a *anchor) advance(m message) {
	if m.endsLine() && !a.is(m) {
		*a = anchor{time: m.time}
		return
	}
	a.since[m.streamIndex()] += int64(len(m.text))
}

func newAPISource(o *output, a *attempt, tty bool, r rotation) *apiSource {
	o.checkpoint.HasCursor = false
	return &apiSource{output: o, attempt: a, tty: tty, rotation: r}
}

func (s *apiSource) follow(ctx context.Context) {
	for {
		before := s.copied
		err := s.copy(ctx)
		if err == nil && s.copied == before {
			err = s.copyPastTear(ctx)
		}
		if err == nil && s.copied == before {
			err = s.awaitMessage(ctx)
		}

		pause := requestPause
		if err != nil {
			pause = time.Second
		}
		if isUnreadable(err) || !loop.Sleep(ctx, pause) {
			return
		}
	}
}

// isUnreadable reports whether asking for the output again would not help, as with a logging driver that only sends.
func isUnreadable(err error) bool { return errdefs.IsNotImplemented(err) || isGone(err) }

func (s *apiSource) finish(ctx context.Context) {
	for failures := 0; failures < maxFinalFailures; {
		err := s.copy(ctx)
		if err == nil {
			err = s.copyPastTear(ctx)
		}
		if err == nil {
			s.markOutageBefore(endOfOutput)
			return
		}
		if isUnreadable(err) || !loop.Sleep(ctx, time.Second) {
			return
		}
		if !isUnreachable(err) { // an engine that is away is waited for without limit
			failures++
		}
	}
	s.markGap(gapDamaged)
}

// awaitMessage returns when the engine's log has grown, or may have. This is all that its follower is trusted with.
func (s *apiSource) awaitMessage(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, maxFollow)
	defer cancel()
	known := s.last
	err := s.request(ctx, client.ContainerLogsOptions{Tail: "1", Follow: true}, func(m message) error {
		if m.time != known {
			return errGrown
		}
		known = 0 // The rest of a long line has the same time.
		return nil
	})
	if errors.Is(err, errGrown) || errors.Is(ctx.Err(), context.DeadlineExceeded) {
		return nil
	}
	return err
}

// copy copies what is new in the engine's log.
func (s *apiSource) copy(ctx context.Context) error {
	if s.torn {
		return s.copyWholeTail(ctx)
	}
	if s.anchor.time != 0 {
		for _, tail := range tails {
			if err := s.copyAfterAnchor(ctx, tail); !errors.Is(err, errNoAnchor) {
				return err
			}
		}
	}
	return s.copyAfterCheckpoint(ctx)
}

// copyAfterAnchor copies nothing, and returns errNoAnchor, unless the anchor is among so many last messages.
func (s *apiSource) copyAfterAnchor(ctx context.Context, tail string) error {
	first, found := true, false
	replay := s.anchor.since
	err := s.request(ctx, client.ContainerLogsOptions{Tail: tail}, func(m message) error {
		if found {
			i := m.streamIndex()
			replayed := min(replay[i], int64(len(m.text)))
			replay[i] -= replayed
			m.text = m.text[replayed:]
			s.take(m, m.text)
			return nil
		}

		// A tail that begins with the anchor's time may have cut off earlier lines of that time.
		mayBeCut := m.time == s.anchor.time && tail != wholeLog
		tooLate := m.time > s.anchor.time || mayBeCut
		if first && tooLate {
			return errNoAnchor
		}
		first = false
		found = s.anchor.is(m)
		return nil
	})
	if err == nil && !found {
		return errNoAnchor
	}
	return err
}

// copyAfterCheckpoint reads the whole log, and goes by the times of its messages.
func (s *apiSource) copyAfterCheckpoint(ctx context.Context) error {
	if s.checkpoint.latest() == 0 {
		if err := s.checkStart(ctx); err != nil {
			return err
		}
	}
	return s.copyByTime(ctx, wholeLog, gapDiscarded)
}

// copyByTime copies those of a tail's messages that follow the checkpoint. If it begins later, it marks a gap for that reason.
func (s *apiSource) copyByTime(ctx context.Context, tail, reason string) error {
	reached := s.checkpoint.latest()
	mayBeLate := reached != 0 || tail != wholeLog
	s.rewind()
	s.anchor = anchor{}
	first := true
	err := s.request(ctx, client.ContainerLogsOptions{Tail: tail}, func(m message) error {
		if first && mayBeLate && m.time > reached {
			s.markGap(reason)
		}
		first = false
		s.take(m, s.streams[m.streamIndex()].unwritten(m))
		return nil
	})
	if err != nil {
		s.anchor = anchor{} // The logs may be further than it is.
	}
	return err
}

// checkStart marks a gap if the engine's files are so full that it may have discarded the first messages.
func (s *apiSource) checkStart(ctx context.Context) error {
	if s.rotation.files < 2 {
		return nil
	}
	room := int64(s.rotation.files-1) * s.rotation.size
	err := s.request(ctx, client.ContainerLogsOptions{Tail: wholeLog}, func(m message) error {
		room -= int64(len(m.text) + messageOverhead)
		return nil
	})
	if err == nil && room <= 0 {
		s.markGap(gapDiscarded)
	}
	return err
}

// markOutageBefore is called with the time of the next message. Where in the engine's files that is cannot be
// told, so a full disk is left to copyPastTear unless no message follows it.
func (s *apiSource) markOutageBefore(next int64) {
	if reason := s.outageBefore(next, next == endOfOutput); reason != "" {
		s.markGap(reason)
		s.gapMarked = false
	}
}

// take notes that a message has been read, and writes text, which is the part of it that is new.
func (s *apiSource) take(m message, text []byte) {
	s.last = m.time
	s.anchor.advance(m)
	if len(text) == 0 {
		return
	}
	s.markOutageBefore(m.time)
	stream := s.streams[m.streamIndex()]
	if m.time != stream.checkpoint.Time {
		*stream.checkpoint = streamCheckpoint{Time: m.time, Position: stream.log.Position()}
		s.save()
	}
	stream.log.AppendAt(text, time.Unix(0, m.time))
	s.copied++
}

// request passes the messages of one request to visit, until that returns an error.
func (s *apiSource) request(ctx context.Context, options client.ContainerLogsOptions, visit func(message) error) error {
	options.ShowStdout = true
	options.ShowStderr = true
	options.Timestamps = true
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	body, err := s.attempt.engine().ContainerLogs(ctx, s.attempt.containerID(), options)
	if err != nil {
		return err
	}
	defer body.Close()

	stdout, stderr := &messageWriter{visit: visit}, &messageWriter{stderr: true, visit: visit}
	if s.tty {
		return copyLines(stdout, body)
	}
	_, err = stdcopy.StdCopy(stdout, stderr, body)
	return err
}

// copyLines splits a terminal's output, which has no frames, into the engine's messages.
func copyLines(w io.Writer, body io.Reader) error {
	lines := bufio.NewReaderSize(body, maxMessageSize)
	for {
		line, err := lines.ReadSlice('\n')
		atEnd := errors.Is(err, io.EOF)
		if err != nil && !atEnd && !errors.Is(err, bufio.ErrBufferFull) {
			return err
		}
		if _, err := w.Write(line); err != nil || atEnd {
			return err
		}
	}
}

// messageWriter takes one message of a stream with each Write.
type messageWriter struct {
	stderr bool
	visit  func(message) error
	time   int64 // of the last message, which one with no timestamp continues
}

func (w *messageWriter) Write(p []byte) (int, error) {
	text := p
	if stamp, rest, ok := bytes.Cut(p, []byte{' '}); ok {
		if at, err := time.Parse(time.RFC3339Nano, string(stamp)); err == nil {
			w.time = at.UnixNano()
			text = rest
		}
	}
	if len(text) == 0 {
		return len(p), nil
	}
	return len(p), w.visit(message{stderr: w.stderr, time: w.time, text: text})
}
