package cli

import (
	"cmp"
	"slices"
	"strings"

	"github.com/urfave/cli/v2"

	"muster/internal/base/datadir"
	"muster/pb"
)

// envVars returns the environment variable that stands for a flag.
func envVars(flag string) []string {
	return []string{"MUSTER_" + strings.ToUpper(strings.ReplaceAll(flag, "-", "_"))}
}

// longName returns a flag's name, as opposed to its aliases.
func longName(f cli.Flag) string { return f.Names()[0] }

func boolFlag(name, usage string, aliases ...string) cli.Flag {
	return &cli.BoolFlag{Name: name, Aliases: aliases, Usage: usage, DisableDefaultText: true}
}

func isBoolFlag(f cli.Flag) bool {
	_, ok := f.(*cli.BoolFlag)
	return ok
}

func jsonFlag() cli.Flag { return boolFlag("json", "print JSON") }

func dataDirFlag() cli.Flag {
	return &cli.StringFlag{
		Name:        "data-dir",
		EnvVars:     envVars("data-dir"),
		Usage:       "the node's data `DIR`",
		DefaultText: "/var/lib/muster for root, else ~/.local/state/muster",
	}
}

// dataDir returns the value of --data-dir, or its default.
func (in *invocation) dataDir() string { return cmp.Or(in.String("data-dir"), datadir.Default()) }

func namespaceFlag() cli.Flag {
	return &cli.StringFlag{
		Name:    "namespace",
		EnvVars: envVars("namespace"),
		Usage:   "work in this `NAMESPACE`; a job whose name is unique needs none",
	}
}

// jobArg returns the job that the first argument and --namespace name.
func (in *invocation) jobArg() *pb.JobRef {
	return &pb.JobRef{Namespace: in.String("namespace"), Name: in.arg(0)}
}

// abandonFlag is the one flag that leaves data behind. No environment variable
// stands for it, so that it is always typed.
func abandonFlag(usage string) cli.Flag { return boolFlag("abandon-data", usage) }

// abandonOnStartFlag is abandonFlag for a command that starts a job.
func abandonOnStartFlag() cli.Flag {
	return abandonFlag("let slots that cannot run on the node that holds their data start elsewhere, without it")
}

// queryFlags adds the flags of a command that reads from a namespace.
func queryFlags(own ...cli.Flag) []cli.Flag {
	return append(own, jsonFlag(), namespaceFlag(), dataDirFlag())
}

// jobChangeFlags adds the flags of a command that changes a job and follows the change.
func jobChangeFlags(own ...cli.Flag) []cli.Flag {
	return append(followFlags(own...), namespaceFlag(), dataDirFlag())
}

// followFlags adds the flags of a command that waits for what it has begun.
func followFlags(own ...cli.Flag) []cli.Flag {
	return append(own,
		boolFlag("detach", "return once the change is committed", "d"),
		&cli.DurationFlag{Name: "timeout", Usage: "stop following after `DURATION`, and cancel nothing", DefaultText: "none"},
	)
}

// jobFileFlags adds the flags of a command that reads job files.
func jobFileFlags(own ...cli.Flag) []cli.Flag {
	return slices.Concat([]cli.Flag{
		&cli.StringSliceFlag{Name: "var", Usage: "set a variable of the job file, as `NAME=VALUE`", KeepSpace: true},
		&cli.StringSliceFlag{Name: "var-file", Usage: "set variables from an HCL or JSON `FILE`"},
	}, own)
}
