// Package cli is the muster command. Results go to standard output, and all
// else to standard error.
package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"strings"
	"syscall"

	"github.com/urfave/cli/v2"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"muster/internal/job/jobspec"
)

// The exit codes.
const (
	exitFailed      = 1
	exitUsage       = 2
	exitNoRoom      = 3
	exitPromotion   = 4
	exitTimeout     = 124
	exitNotRun      = 125
	exitInterrupted = 130
)

// exit is an error with its own exit code.
type exit struct {
	code    int
	message string
}

func (e *exit) Error() string { return e.message }

func exitf(code int, format string, args ...any) error {
	return &exit{code, fmt.Sprintf(format, args...)}
}

// invocation is one run of a command.
type invocation struct {
	*cli.Context
	ctx      context.Context
	command  *command
	stdin    *os.File
	out, err *output
	// argv is what followed "--" on the command line, or nil.
	argv    []string
	origins []origin
}

// Main runs the command line, and returns its exit code.
func Main(args []string, stdin, stdout, stderr *os.File) int {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()

	root := rootCommand()
	in := &invocation{ctx: ctx, stdin: stdin, out: &output{file: stdout}, err: &output{file: stderr}}
	line, err := parseLine(root, args)
	if err == nil {
		in.argv = line.argv
		app := &cli.App{
			Name: root.name, HelpName: root.name, Usage: root.summary, UsageText: root.name + " " + root.words, Description: root.exampleText(),
			Commands: in.bind(root.subcommands, root.name), Writer: in.out, ErrWriter: in.err,
			HideVersion: true, HideHelpCommand: true, DisableSliceFlagSeparator: true, ExitErrHandler: func(*cli.Context, error) {},
		}
		err = app.RunContext(ctx, line.forUrfave())
	}
	if err = cmp.Or(err, in.out.failure()); err == nil {
		return 0
	}
	code, message := classify(ctx, err)
	if message != "" {
		in.say("%s%s", when(code == exitFailed || code == exitUsage || code == exitNotRun, "error: "), message)
	}
	return code
}

func classify(ctx context.Context, err error) (code int, message string) {
	if e, ok := errors.AsType[*exit](err); ok {
		return e.code, err.Error()
	}
	if _, ok := errors.AsType[*jobspec.Error](err); ok {
		return exitUsage, err.Error()
	}
	if ctx.Err() != nil {
		return exitInterrupted, ""
	}
	s := status.Convert(err)
	if s.Code() == codes.InvalidArgument {
		return exitUsage, s.Message()
	}
	if s.Code() == codes.Internal && strings.Contains(s.Message(), "invalid UTF-8") { // gRPC refuses to send it, whichever field it is in
		return exitUsage, "an argument is not UTF-8 text; check the encoding of the terminal or the script"
	}
	return exitFailed, s.Message()
}

// bind turns commands into urfave's.
func (in *invocation) bind(all []*command, parent string) []*cli.Command {
	var bound []*cli.Command
	for _, c := range all {
		path := parent + " " + c.name
		b := &cli.Command{
			Name: c.name, Usage: c.summary, Flags: c.flags, Hidden: c.hidden, HideHelpCommand: true,
			UsageText: strings.TrimSpace(path + " " + c.words), Description: when(!c.hidden, c.exampleText()), Subcommands: in.bind(c.subcommands, path),
			OnUsageError: func(_ *cli.Context, err error, _ bool) error {
				return exitf(exitUsage, "%v; see `%s --help`", err, path)
			},
		}
		if c.run != nil {
			b.Action = func(parsed *cli.Context) error {
				in.Context, in.command = parsed, c
				return c.run(in)
			}
		}
		bound = append(bound, b)
	}
	return bound
}

func (in *invocation) arg(i int) string { return in.Args().Get(i) }

// misuse is for arguments that do not have the command's form.
func (in *invocation) misuse(format string, args ...any) error {
	return misuse(in.Command.HelpName, in.command, fmt.Sprintf(format, args...))
}
