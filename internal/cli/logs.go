package cli

import (
	"bufio"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"google.golang.org/grpc"

	"muster/pb"
)

// These say how much of a failed task's output is shown, and how long its node has to send that.
const (
	lastOutputLines   = 20
	lastOutputTimeout = 5 * time.Second
)

const (
	logTimeLayout = "2006-01-02T15:04:05.000Z"
	// partialLineMark follows each piece of a long line but the last.
	partialLineMark = " [continued]"
)

// logStyle is how lines are printed. The zero style prints them all to standard
// output, each with a prefix that says where it is from.
type logStyle struct {
	json bool
	// raw leaves out the prefix.
	raw bool
	// timestamps puts each line's time before it, and marks a line that has not ended.
	timestamps bool
	// splitStreams sends a task's standard error to the command's own.
	splitStreams bool
	// heading, if it is set, comes before the first line, and sends everything to standard error.
	heading string
}

// jsonLogLine is a line of `logs --json`.
type jsonLogLine struct {
	Alloc    string `json:"alloc"`
	Slot     string `json:"slot"`
	NodeName string `json:"node_name"`
	Task     string `json:"task"`
	Stream   string `json:"stream"`
	Line     string `json:"line"`
	Time     string `json:"time,omitempty"`
	// Partial says that the line goes on in the stream's next one.
	Partial bool `json:"partial,omitempty"`
}

// logStreamID names the standard output or the standard error of one task.
type logStreamID struct {
	alloc, task string
	stream      pb.LogCursor_Stream
}

// logPrinter prints the chunks of one read of logs.
type logPrinter struct {
	in      *invocation
	style   logStyle
	filters bool // the read leaves out lines
	buffer  *bufio.Writer
	// cursors say how far each stream is printed, so that the read can resume under a new leader.
	cursors map[logStreamID]*pb.LogCursor
	// warned is set once a notice has said that output is missing, after which nobody can say that there was none.
	warned bool
}

// printLogs prints the output of a job, an alloc or a run.
func (in *invocation) printLogs(ctx context.Context, c *client, target *pb.JobRef, options *pb.LogOptions, style logStyle) error {
	p := &logPrinter{
		in:      in,
		style:   style,
		filters: options.Filters(),
		buffer:  bufio.NewWriterSize(in.stdout, 128<<10),
		cursors: map[logStreamID]*pb.LogCursor{},
	}
	open := func(ctx context.Context) (grpc.ServerStreamingClient[pb.LogChunk], error) {
		resume := slices.Collect(maps.Values(p.cursors))
		return c.ReadLogs(ctx, &pb.ReadLogsRequest{Target: target, Options: options, Resume: resume})
	}
	if err := readStream(ctx, c, open, p.printChunk); err != nil {
		return err
	}

	if len(p.cursors) == 0 && !p.warned && !options.Follow && options.Tail == nil {
		in.notef("There is no %soutput from %s.", textIf(p.filters, "matching "), target.Name)
	}
	return nil
}

func (p *logPrinter) printChunk(chunk *pb.LogChunk) error {
	source := chunk.Label + " " + chunk.NodeName
	if chunk.Notice != "" {
		p.in.warnf("%s%s", textIf(chunk.Label != "", source+": "), chunk.Notice)
		p.warned = true
		return nil
	}

	if p.filters && len(chunk.Data) > 0 && len(chunk.Spans) == 0 {
		return errors.New("the leader cannot read logs by time or by text until it is upgraded")
	}

	cursor := chunk.Cursor
	if chunk.Gap {
		p.in.warnf("%s: there is a gap here, as some of its %s was rotated away unread", source, cursor.Stream)
	}
	if p.style.heading != "" && len(p.cursors) == 0 {
		p.in.notef("%s", p.style.heading)
	}
	p.cursors[logStreamID{alloc: cursor.Alloc, task: cursor.Task, stream: cursor.Stream}] = cursor

	out := p.outputFor(cursor.Stream)
	onTerminal := out.isTerminal()
	prefix := textIf(!p.style.raw, escapeLine(source)+" | ")

	// The buffer keeps the first error of a write, and Flush returns it.
	p.buffer.Reset(out)
	for line, at := range chunk.Lines() {
		text, ended := strings.CutSuffix(string(line), "\n")
		before, after := prefix, ""
		if p.style.timestamps {
			before = cmp.Or(formatLogTime(at), "-") + " " + prefix
			after = textIf(!ended, partialLineMark)
		}
		switch {
		case p.style.json:
			_ = json.NewEncoder(p.buffer).Encode(newJSONLogLine(chunk, text, at, !ended))
		case onTerminal:
			fmt.Fprintln(p.buffer, before+escapeLine(strings.TrimSuffix(text, "\r"))+after)
		case p.style.raw && !p.style.timestamps:
			_, _ = p.buffer.Write(line)
		default:
			fmt.Fprintln(p.buffer, before+text+after)
		}
	}
	return p.buffer.Flush()
}

func (p *logPrinter) outputFor(stream pb.LogCursor_Stream) *output {
	splitOff := p.style.splitStreams && stream == pb.LogCursor_stderr
	if splitOff || p.style.heading != "" {
		return p.in.stderr
	}
	return p.in.stdout
}

// formatLogTime returns "" for a line that has no time.
func formatLogTime(at time.Time) string {
	if at.IsZero() {
		return ""
	}
	return at.UTC().Format(logTimeLayout)
}

func newJSONLogLine(chunk *pb.LogChunk, line string, at time.Time, partial bool) jsonLogLine {
	cursor := chunk.Cursor
	return jsonLogLine{
		Alloc:    cursor.Alloc,
		Slot:     strings.TrimSuffix(chunk.Label, " "+cursor.Task), // The label has the task if the group has several.
		NodeName: chunk.NodeName,
		Task:     cursor.Task,
		Stream:   cursor.Stream.String(),
		Line:     line,
		Time:     formatLogTime(at),
		Partial:  partial,
	}
}

// printLastOutput shows on standard error what an alloc's failed task last
// wrote, or what all its tasks did if none has failed. It only adds to the report
// of a failure, so it keeps quiet about its own errors.
func (in *invocation) printLastOutput(c *client, allocID string) {
	ctx, cancel := context.WithTimeout(in.ctx, lastOutputTimeout)
	defer cancel()
	s, err := c.GetAlloc(ctx, &pb.GetAllocRequest{Id: allocID})
	if err != nil {
		return
	}

	options := &pb.LogOptions{Tail: new(uint32(lastOutputLines))}
	for _, task := range s.Alloc.Tasks {
		if task.State == pb.TaskStatus_failed || task.State == pb.TaskStatus_restarting {
			options.Task = task.Name
		}
	}
	target := &pb.JobRef{Namespace: s.Alloc.Namespace, Name: allocID}
	heading := fmt.Sprintf("The last output of %s, in alloc %s:", s.Alloc.Slot, shortID(allocID))
	_ = in.printLogs(ctx, c, target, options, logStyle{heading: heading})
}
