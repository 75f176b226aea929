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

	"github.com/urfave/cli/v2"
	"google.golang.org/grpc"

	"muster/pb"
)

func logsCommand() *command {
	return &command{
		name: "logs", words: "JOB|ALLOC|RUN", summary: "Print what a job's tasks have written, from every node", example: "muster logs web --tail 20\nmuster logs web -f",
		flags: readFlags(
			switchFlag("follow", "keep printing, also from allocs that start later", "f"),
			&cli.StringFlag{Name: "tail", Aliases: []string{"n"}, Usage: "begin with the last `N` lines of each stream"},
			&cli.StringFlag{Name: "task", Usage: "print only the task with this `NAME`"},
			switchFlag("raw", "leave out the prefix that says where a line is from"),
		),
		run: connected(func(in *invocation, c *client) error {
			tail, err := in.numberIfSet("tail")
			if err != nil {
				return err
			}
			options := &pb.LogOptions{Follow: in.Bool("follow"), Task: in.String("task"), Tail: tail}
			return in.endedByUser(in.printLogs(in.ctx, c, in.jobRef(in.arg(0)), options, logStyle{json: in.Bool("json"), raw: in.Bool("raw")}))
		}),
	}
}

// endedByUser is for commands whose normal end is Ctrl-C.
func (in *invocation) endedByUser(err error) error {
	if in.ctx.Err() != nil && in.Bool("follow") {
		return nil
	}
	return err
}

// How much of a failed task's output is shown, and how long its node has to send that.
const (
	lastLines         = 20
	lastOutputTimeout = 5 * time.Second
)

// printLastOutput shows on standard error what an alloc's failed task last wrote, or
// with no such task all of them. The failure is the news, so trouble with this is none.
func (in *invocation) printLastOutput(c *client, alloc string) {
	ctx, cancel := context.WithTimeout(in.ctx, lastOutputTimeout)
	defer cancel()
	s, err := c.GetAlloc(ctx, &pb.GetAllocRequest{Id: alloc})
	if err != nil {
		return
	}
	options := &pb.LogOptions{Tail: new(uint32(lastLines))}
	for _, task := range s.Alloc.Tasks {
		if task.State == pb.TaskStatus_failed || task.State == pb.TaskStatus_restarting {
			options.Task = task.Name
		}
	}
	heading := fmt.Sprintf("The last output of %s, in alloc %s:", s.Alloc.Slot, shortID(alloc))
	_ = in.printLogs(ctx, c, &pb.JobRef{Namespace: s.Alloc.Namespace, Name: alloc}, options, logStyle{heading: heading})
}

// logLine is a line of `logs --json`.
type logLine struct {
	Alloc    string `json:"alloc"`
	Slot     string `json:"slot"`
	NodeName string `json:"node_name"`
	Task     string `json:"task"`
	Stream   string `json:"stream"`
	Line     string `json:"line"`
}

// logStyle is how lines are printed. The zero style prefixes each, and prints all to standard output.
type logStyle struct {
	json, raw bool
	split     bool // a task's standard error goes to ours
	// heading, if it is set, comes before the first line, and has everything go to standard error.
	heading string
}

func (in *invocation) printLogs(ctx context.Context, c *client, target *pb.JobRef, options *pb.LogOptions, style logStyle) error {
	type stream struct {
		alloc, task string
		kind        pb.LogCursor_Stream
	}
	cursors := map[stream]*pb.LogCursor{}
	out := bufio.NewWriterSize(in.out, 128<<10)
	err := receive(ctx, c, func() (grpc.ServerStreamingClient[pb.LogChunk], error) {
		return c.ReadLogs(ctx, &pb.ReadLogsRequest{Target: target, Options: options, Resume: slices.Collect(maps.Values(cursors))})
	}, func(chunk *pb.LogChunk) error {
		at, source := chunk.Cursor, fmt.Sprintf("%s %s", chunk.Label, chunk.NodeName)
		if chunk.Notice != "" {
			in.say("warning: %s%s", when(chunk.Label != "", source+": "), chunk.Notice)
			return nil
		}
		if chunk.Gap {
			in.say("warning: %s: there is a gap here, as some of its %s was rotated away unread", source, at.Stream)
		}
		if style.heading != "" && len(cursors) == 0 {
			in.say("%s", style.heading)
		}
		cursors[stream{at.Alloc, at.Task, at.Stream}] = at
		to := in.out
		if style.heading != "" || style.split && at.Stream == pb.LogCursor_stderr {
			to = in.err
		}
		out.Reset(to)
		prefix, onTerminal := when(!style.raw, printable(source)+" | "), to.isTerminal()
		for line := range bytes.Lines(chunk.Data) {
			text := strings.TrimSuffix(string(line), "\n")
			switch {
			case style.json:
				slot := strings.TrimSuffix(chunk.Label, " "+at.Task)
				_ = json.NewEncoder(out).Encode(logLine{at.Alloc, slot, chunk.NodeName, at.Task, at.Stream.String(), text}) // Flush reports it
			case onTerminal:
				fmt.Fprintln(out, prefix+printable(strings.TrimSuffix(text, "\r")))
			case style.raw:
				fmt.Fprintf(out, "%s", line)
			default:
				fmt.Fprintln(out, prefix+text)
			}
		}
		return out.Flush()
	})
	if err == nil && len(cursors) == 0 && !options.Follow && options.Tail == nil {
		in.say("There is no output from %s.", target.Name)
	}
	return err
}
