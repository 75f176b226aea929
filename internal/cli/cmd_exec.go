package cli

import (
	"cmp"
	"context"
	"errors"
	"io"
	"os"
	"time"

	"github.com/urfave/cli/v2"
	"golang.org/x/term"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"muster/pb"
)

// resizePollInterval is how often the terminal's size is checked. Windows has no signal for a change.
const resizePollInterval = 200 * time.Millisecond

func execCommand() *command {
	return &command{
		name:    "exec",
		args:    "JOB|ALLOC -- COMMAND...",
		summary: "Run a command inside a running task, and exit with its code",
		example: "muster exec web -- sh",
		flags: []cli.Flag{
			&cli.StringFlag{Name: "task", Usage: "run it in the task with this `NAME`"},
			&cli.BoolFlag{
				Name:        "tty",
				Aliases:     []string{"t"},
				Usage:       "give it a terminal, or with --tty=false none",
				DefaultText: "if there is one here",
			},
			namespaceFlag(),
			dataDirFlag(),
		},
		run: runExec,
	}
}

func runExec(in *invocation) error {
	switch {
	case in.arg(0) == "":
		return in.argsErrorf("JOB|ALLOC is missing")
	case in.NArg() > 1:
		return in.argsErrorf("the command goes after --")
	case len(in.argv) == 0:
		return in.argsErrorf("COMMAND is missing")
	}
	return withClient(execInTask)(in)
}

func execInTask(in *invocation, c *client) error {
	stdin := int(in.stdin.Fd())
	stdinIsTerminal := term.IsTerminal(stdin)
	useTerminal := stdinIsTerminal && in.stdout.isTerminal()
	if in.IsSet("tty") {
		useTerminal = in.Bool("tty")
	}

	start := &pb.ExecStart{Target: in.jobArg(), Task: in.String("task"), Argv: in.argv}
	if useTerminal {
		start.Terminal = cmp.Or(os.Getenv("TERM"), "xterm")
		start.Size = in.terminalSize()
	}

	ctx, cancel := context.WithCancel(in.ctx)
	defer cancel()
	stream, first, err := openExec(ctx, c, start)
	if err != nil {
		return err
	}

	if useTerminal && stdinIsTerminal {
		place := first.Place
		in.notef("%s, task %s, on %s", place.GetSlot(), place.GetTask(), place.GetNodeName())
		saved, err := term.MakeRaw(stdin)
		if err != nil {
			return err
		}
		defer func() { _ = term.Restore(stdin, saved) }()
	}
	go in.sendExecInput(ctx, stream, start.Size)
	return in.printExecOutput(stream)
}

// openExec sends the start, and returns the first answer, which says where the
// command will run. Nothing runs before the client's second message, so this much
// is safe to repeat.
func openExec(ctx context.Context, c *client, start *pb.ExecStart) (pb.Control_ExecClient, *pb.ExecOutput, error) {
	var stream pb.Control_ExecClient
	var first *pb.ExecOutput
	err := c.retry(ctx, func(func()) (err error) {
		stream, err = c.Exec(ctx)
		if err != nil {
			return err
		}
		// At io.EOF the server has ended the stream, and Recv says why.
		if err := stream.Send(&pb.ExecInput{Start: start}); err != nil && !errors.Is(err, io.EOF) {
			return err
		}
		first, err = stream.Recv()
		return err
	})
	return stream, first, err
}

// terminalSize returns the size of standard output, or the usual one if that is no terminal.
func (in *invocation) terminalSize() *pb.TerminalSize {
	columns, rows := in.stdout.size()
	if rows == 0 {
		return &pb.TerminalSize{Rows: 24, Columns: 80}
	}
	return &pb.TerminalSize{Rows: uint32(rows), Columns: uint32(columns)}
}

// sendExecInput starts the command, and then sends it standard input. Unless size
// is nil, it also sends each change of the terminal's size. It ends silently if
// the stream fails, since the reader of the stream reports that.
func (in *invocation) sendExecInput(ctx context.Context, stream pb.Control_ExecClient, size *pb.TerminalSize) {
	stdin := make(chan *pb.ExecInput)
	go in.readExecInput(ctx, stdin)
	resizeTicker := time.NewTicker(resizePollInterval)
	defer resizeTicker.Stop()

	// This empty message lets the command start.
	if err := stream.Send(&pb.ExecInput{}); err != nil {
		return
	}
	for {
		var input *pb.ExecInput
		select {
		case input = <-stdin:
		case <-resizeTicker.C:
			if size == nil || proto.Equal(size, in.terminalSize()) {
				continue
			}
			size = in.terminalSize()
			input = &pb.ExecInput{Size: size}
		case <-ctx.Done():
			return
		}
		if err := stream.Send(input); err != nil {
			return
		}
	}
}

// readExecInput sends standard input to inputs until its end. A read cannot be
// cancelled, so this may last until the process exits.
func (in *invocation) readExecInput(ctx context.Context, inputs chan<- *pb.ExecInput) {
	for {
		buf := make([]byte, 32<<10)
		n, err := in.stdin.Read(buf)
		select {
		case inputs <- &pb.ExecInput{Stdin: buf[:n], EndOfInput: err != nil}:
		case <-ctx.Done():
			return
		}
		if err != nil {
			return
		}
	}
}

// printExecOutput copies the command's output until it ends, and returns its exit code as an error.
func (in *invocation) printExecOutput(stream pb.Control_ExecClient) error {
	for {
		message, err := stream.Recv()
		if err != nil {
			if in.ctx.Err() != nil {
				return err
			}
			return exitf(exitNotRun, "lost touch with the command, which is ended if it has started: %s",
				status.Convert(err).Message())
		}

		stdoutErr := writeNonEmpty(in.stdout, message.Stdout)
		stderrErr := writeNonEmpty(in.stderr, message.Stderr)
		if err := errors.Join(stdoutErr, stderrErr); err != nil {
			return err
		}

		switch end := message.End; {
		case end == nil:
			continue
		case end.Error != "":
			return exitf(exitNotRun, "%s", end.Error)
		case end.Code != 0:
			return &exitError{code: int(end.Code)}
		default:
			return nil
		}
	}
}

func writeNonEmpty(w io.Writer, p []byte) error {
	if len(p) == 0 {
		return nil
	}
	_, err := w.Write(p)
	return err
}
