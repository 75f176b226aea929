package cli

import (
	"cmp"
	"errors"
	"net"
	"slices"
	"strconv"
	"strings"

	"muster/internal/base/datadir"
	"muster/internal/base/textfmt"

	"github.com/urfave/cli/v2"
)

// env returns the variable that stands for a flag.
func env(flag string) []string {
	return []string{"MUSTER_" + strings.ToUpper(strings.ReplaceAll(flag, "-", "_"))}
}

func dataDirFlag() cli.Flag {
	return &cli.StringFlag{
		Name: "data-dir", EnvVars: env("data-dir"), Usage: "the node's data `DIR`",
		DefaultText: "/var/lib/muster for root, else ~/.local/state/muster",
	}
}

func namespaceFlag() cli.Flag {
	return &cli.StringFlag{Name: "namespace", EnvVars: env("namespace"), Usage: "work in this `NAMESPACE`; a job whose name is unique needs none"}
}

func switchFlag(name, usage string, aliases ...string) cli.Flag {
	return &cli.BoolFlag{Name: name, Aliases: aliases, Usage: usage, DisableDefaultText: true}
}

// abandonFlag is the one flag that leaves data behind. No variable stands for it, so that it is always typed.
func abandonFlag(usage string) cli.Flag { return switchFlag("abandon-data", usage) }

// abandonIfStuck is the usage of that flag on a command that starts a job.
const abandonIfStuck = "let slots that cannot run on the node that holds their data start elsewhere, without it"

func jsonFlag() cli.Flag { return switchFlag("json", "print JSON") }

// readFlags are for a command that reads about a job.
func readFlags(own ...cli.Flag) []cli.Flag {
	return append(own, jsonFlag(), namespaceFlag(), dataDirFlag())
}

// changeFlags are for a command that changes a job and follows the change.
func changeFlags(own ...cli.Flag) []cli.Flag {
	return append(followFlags(own...), namespaceFlag(), dataDirFlag())
}

func followFlags(own ...cli.Flag) []cli.Flag {
	return append(own,
		switchFlag("detach", "return once the change is committed", "d"),
		&cli.DurationFlag{Name: "timeout", Usage: "stop following after `DURATION`, and cancel nothing", DefaultText: "none"})
}

// fileFlags are for a command that reads job files.
func fileFlags(own ...cli.Flag) []cli.Flag {
	return slices.Concat([]cli.Flag{
		&cli.StringSliceFlag{Name: "var", Usage: "set a variable of the job file, as `NAME=VALUE`", KeepSpace: true},
		&cli.StringSliceFlag{Name: "var-file", Usage: "set variables from an HCL or JSON `FILE`"},
	}, own)
}

// aDuration completes "must be ...". It shows hours, as there is no unit for days.
const aDuration = "a duration such as 30s, 10m or 168h"

func wholeNumber(what, text string, least uint32) (uint32, error) {
	n, err := strconv.ParseUint(text, 10, 32)
	if errors.Is(err, strconv.ErrRange) {
		return 0, exitf(exitUsage, "%s is far too large, at %s", what, text)
	} else if err != nil || uint32(n) < least {
		return 0, exitf(exitUsage, "%s must be a whole number from %d up, in digits alone, not %q", what, least, text)
	}
	return uint32(n), nil
}

// numberIfSet returns nil for a flag that was not given.
func (in *invocation) numberIfSet(flag string) (*uint32, error) {
	if !in.IsSet(flag) {
		return nil, nil
	}
	n, err := wholeNumber("--"+flag, in.String(flag), 0)
	return &n, err
}

func oneOf(what, given string, choices []string) error {
	if slices.Contains(choices, given) {
		return nil
	}
	return exitf(exitUsage, "%s must be %s, not %q%s", what, textfmt.Either(choices), given, textfmt.Suggest(given, choices, ""))
}

func hasPort(address string) bool {
	_, port, _ := net.SplitHostPort(address)
	_, err := strconv.ParseUint(port, 10, 16)
	return err == nil
}

func (in *invocation) dataDir() string { return cmp.Or(in.String("data-dir"), datadir.Default()) }
