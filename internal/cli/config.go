package cli

import (
	"errors"
	"fmt"
	"strings"

	"github.com/urfave/cli/v2"

	"muster/internal/base/textfmt"
	"muster/internal/job/hcl"
)

func configFlag() cli.Flag {
	return &cli.StringFlag{
		Name:    "config",
		EnvVars: envVars("config"),
		Usage:   "read the agent's settings from an HCL `FILE`; flags and variables beat it",
	}
}

// configPosition is a line of the agent's config file.
type configPosition struct {
	file string
	line int
}

func (p configPosition) String() string { return fmt.Sprintf("%s:%d", p.file, p.line) }

// settingName returns a flag's name as the config file spells it.
func settingName(flag string) string { return strings.ReplaceAll(flag, "-", "_") }

// applyConfig sets flags from the file that --config names. A flag keeps a value
// that it has from the command line or the environment.
func (in *invocation) applyConfig() error {
	if in.String("config") == "" {
		return nil
	}
	file, content, err := in.readFile(in.String("config"))
	if err != nil {
		return err
	}
	settings, err := hcl.ReadConfig(file, content)
	if err != nil {
		return err
	}

	in.configured = map[string]configPosition{}
	for _, s := range settings {
		if err := in.applySetting(configPosition{file: file, line: s.Line}, s.Name, s.Values); err != nil {
			return err
		}
	}
	return nil
}

func (in *invocation) applySetting(at configPosition, name string, values []string) error {
	flag := strings.ReplaceAll(strings.ToLower(name), "_", "-")
	f := in.command.flag(flag)
	if f == nil && in.command.name != "agent" {
		return nil // The file is the agent's. Other commands take only the settings that they have a use for.
	}
	if f == nil || flag == "config" {
		hint := textfmt.Suggest(name, in.command.settingNames(), "; `muster agent --help` lists them")
		return exitf(exitUsage, "%s: there is no setting %q%s", at, name, hint)
	}
	if _, isList := f.(*cli.StringSliceFlag); !isList && len(values) != 1 {
		return exitf(exitUsage, "%s: %s takes one value", at, name)
	}
	if in.IsSet(flag) {
		return nil
	}

	for _, value := range values {
		if err := in.Set(flag, value); err != nil {
			return exitf(exitUsage, "%s: %s cannot be %q", at, name, value)
		}
	}
	in.configured[flag] = at
	return nil
}

// settingNames returns what a config file may set for the command.
func (c *command) settingNames() []string {
	var names []string
	for _, flag := range c.flagNames() {
		if flag != "config" {
			names = append(names, settingName(flag))
		}
	}
	return names
}

// withConfigPosition rewords an error about a flag whose value came from the
// config file, so that it names the line and the setting there.
func (in *invocation) withConfigPosition(err error) error {
	bad, ok := errors.AsType[*flagError](err)
	if !ok {
		return err
	}
	at, ok := in.configured[bad.flag]
	if !ok {
		return err
	}
	return exitf(exitUsage, "%s: %s %s", at, settingName(bad.flag), bad.problem)
}
