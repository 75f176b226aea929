package cli

import (
	"context"
	"os"
	"os/signal"
	"strings"
	"syscall"

	"github.com/urfave/cli/v2"
)

// invocation is one run of a command.
type invocation struct {
	// Context gives the command's flags and arguments.
	*cli.Context
	// ctx ends at Ctrl-C or SIGTERM.
	ctx     context.Context
	command *command

	stdin          *os.File
	stdout, stderr *output

	// argv is what followed "--" for a command that takes another command to
	// run. It is nil if there was no "--".
	argv []string
	// configured says, by flag name, where the config file has set a flag.
	configured map[string]configPosition
}

// Main runs the command line, and returns its exit code.
func Main(args []string, stdin, stdout, stderr *os.File) int {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()

	in := &invocation{ctx: ctx, stdin: stdin, stdout: &output{file: stdout}, stderr: &output{file: stderr}}
	err := in.run(args)
	if err == nil {
		return 0
	}

	code, message := exitStatus(ctx, err)
	if message == "" {
		return code
	}
	switch code {
	case exitFailed, exitUsage, exitNotRun:
		in.notef("error: %s", message)
	default:
		in.notef("%s", message)
	}
	return code
}

// run finds the command that args name, and runs it.
func (in *invocation) run(args []string) error {
	root := rootCommand()
	line, err := parseCommandLine(root, args)
	if err != nil {
		return err
	}
	in.argv = line.argv

	app := &cli.App{
		Name:                      root.name,
		HelpName:                  root.name,
		Usage:                     root.summary,
		UsageText:                 root.name + " " + root.args,
		Description:               root.exampleText(),
		Commands:                  in.urfaveCommands(root.subcommands, root.name),
		Writer:                    in.stdout,
		ErrWriter:                 in.stderr,
		HideVersion:               true,
		HideHelpCommand:           true,
		DisableSliceFlagSeparator: true,
		ExitErrHandler:            func(*cli.Context, error) {}, // Main prints the error and picks the code.
	}
	if err := app.RunContext(in.ctx, line.urfaveArgs()); err != nil {
		return err
	}
	return in.stdout.writeError()
}

// urfaveCommands converts commands to those of urfave/cli. The parent is the
// full name of the command that holds them, such as "muster node".
func (in *invocation) urfaveCommands(commands []*command, parent string) []*cli.Command {
	var all []*cli.Command
	for _, c := range commands {
		fullName := parent + " " + c.name
		converted := &cli.Command{
			Name:            c.name,
			Usage:           c.summary,
			UsageText:       strings.TrimSpace(fullName + " " + c.args),
			Flags:           c.flags,
			Subcommands:     in.urfaveCommands(c.subcommands, fullName),
			Hidden:          c.hidden,
			HideHelpCommand: true,
			OnUsageError: func(_ *cli.Context, err error, _ bool) error {
				return exitf(exitUsage, "%v; see `%s --help`", err, fullName)
			},
		}
		if !c.hidden {
			converted.Description = c.exampleText()
		}
		if c.run != nil {
			converted.Action = func(parsed *cli.Context) error {
				in.Context = parsed
				in.command = c
				return c.run(in)
			}
		}
		all = append(all, converted)
	}
	return all
}

// arg returns the argument at index i, or "" if there are fewer.
func (in *invocation) arg(i int) string { return in.Args().Get(i) }
