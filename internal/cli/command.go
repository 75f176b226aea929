package cli

import (
	"slices"
	"strings"

	"github.com/urfave/cli/v2"
)

// command describes one command, or a group of them.
type command struct {
	name string
	// args is the form of the arguments. JOB must be given, [JOB] may be, and
	// FILE... may be repeated. The shell completes JOB, NODE, SERVICE and SHELL.
	args    string
	summary string
	// example has one example on each line.
	example string
	flags   []cli.Flag
	// hidden keeps the command out of help and completion.
	hidden bool

	// A command has either run or subcommands.
	run         runFunc
	subcommands []*command
}

// runFunc does the work of a command.
type runFunc func(*invocation) error

// rootCommand returns the tree of all commands, in the order that help lists them.
func rootCommand() *command {
	return &command{
		name:    "muster",
		args:    "COMMAND [ARGUMENTS] [FLAGS]",
		summary: "run services on one machine or ten thousand",
		example: "muster dev --nodes 3 examples/hello.hcl\nmuster run --help",
		subcommands: slices.Concat(nodeProcessCommands(), []*command{
			runCommand(), validateCommand(), planCommand(),
			statusCommand(), problemsCommand(), whyCommand(), topCommand(), logsCommand(), execCommand(), eventsCommand(),
			stopCommand(), startCommand(), restartCommand(), scaleCommand(), promoteCommand(),
			historyCommand(), inspectCommand(), revertCommand(), tagCommand(),
			runsCommand(), triggerCommand(), cancelCommand(), pauseCommand(), resumeCommand(), importCommand(),
			allocCommand(), serviceCommand(), networkCommand(), ingressCommand(), gcCommand(), nodeCommand(), varCommand(),
			namespaceCommand(), tokenCommand(), clusterCommand(),
			etcdEnvCommand(), versionCommand(), uiCommand(), completionCommand(), completeCommand(),
		}),
	}
}

// commandGroup returns a command that only holds others. Its help shows the
// first example of each.
func commandGroup(name, summary string, subcommands ...*command) *command {
	var examples []string
	for _, sub := range subcommands {
		if !sub.hidden {
			first, _, _ := strings.Cut(sub.example, "\n")
			examples = append(examples, first)
		}
	}
	return &command{
		name:        name,
		args:        "COMMAND",
		summary:     summary,
		example:     strings.Join(examples, "\n"),
		subcommands: subcommands,
	}
}

func (c *command) exampleText() string {
	return "Example: " + strings.ReplaceAll(c.example, "\n", "\n         ")
}

// takesCommand reports whether what follows "--" is a command to run.
func (c *command) takesCommand() bool { return strings.Contains(c.args, " -- ") }

// subcommand returns the subcommand with that name, or nil.
func (c *command) subcommand(name string) *command {
	for _, sub := range c.subcommands {
		if sub.name == name {
			return sub
		}
	}
	return nil
}

// subcommandNames returns the names of the subcommands that are not hidden.
func (c *command) subcommandNames() []string {
	var names []string
	for _, sub := range c.subcommands {
		if !sub.hidden {
			names = append(names, sub.name)
		}
	}
	return names
}

// flag returns the flag with that name or alias, or nil.
func (c *command) flag(name string) cli.Flag {
	for _, f := range c.flags {
		if slices.Contains(f.Names(), name) {
			return f
		}
	}
	return nil
}

// flagNames returns the long name of each flag.
func (c *command) flagNames() []string {
	var names []string
	for _, f := range c.flags {
		names = append(names, longName(f))
	}
	return names
}
