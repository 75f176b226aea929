package cli

import (
	"bufio"
	"bytes"
	"context"
	"encoding/json"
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

// logStyle is how lines are printed. The zero style prints them all to standard
// output, each with a prefix that says where it is from.
type logStyle struct {
	json bool
	// raw leaves out the prefix.
	raw bool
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
}

// logStreamID names the standard output or the standard error of one task.
type logStreamID struct {
	alloc, task string
	stream      pb.LogCursor_Stream
}

// logPrinter prints the chunks of one read of logs.
type logPrinter struct {
	in     *invocation
	style  logStyle
	buffer *bufio.Writer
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
		in.notef("There is no output from %s.", target.Name)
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
	for line := range bytes.Lines(chunk.Data) {
		text := strings.TrimSuffix(string(line), "\n")
		switch {
		case p.style.json:
			_ = json.NewEncoder(p.buffer).Encode(newJSONLogLine(chunk, text))
		case onTerminal:
			fmt.Fprintln(p.buffer, prefix+escapeLine(strings.TrimSuffix(text, "\r")))
		case p.style.raw:
			_, _ = p.buffer.Write(line)
		default:
			fmt.Fprintln(p.buffer, prefix+text)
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

func newJSONLogLine(chunk *pb.LogChunk, line string) jsonLogLine {
	cursor := chunk.Cursor
	return jsonLogLine{
		Alloc:    cursor.Alloc,
		Slot:     strings.TrimSuffix(chunk.Label, " "+cursor.Task), // The label has the task if the group has several.
		NodeName: chunk.NodeName,
		Task:     cursor.Task,
		Stream:   cursor.Stream.String(),
		Line:     line,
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
