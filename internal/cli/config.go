package cli

import (
	"strings"

	"github.com/urfave/cli/v2"

	"muster/internal/base/textfmt"
	"muster/internal/job/jobspec"
)

func configFlag() cli.Flag {
	return &cli.StringFlag{Name: "config", EnvVars: env("config"), Usage: "read the agent's settings from an HCL `FILE`; flags and variables beat it"}
}

// applyConfig gives each flag that has no value of its own, and none from a variable, the one in the config file.
func (in *invocation) applyConfig() error {
	if in.String("config") == "" {
		return nil
	}
	file, content, err := in.readFile(in.String("config"))
	if err != nil {
		return err
	}
	settings, err := jobspec.Settings(file, content)
	if err != nil {
		return err
	}
	var known []string
	for _, f := range in.command.flags {
		if name := f.Names()[0]; name != "config" {
			known = append(known, strings.ReplaceAll(name, "-", "_"))
		}
	}
	for _, s := range settings {
		flag := strings.ReplaceAll(strings.ToLower(s.Name), "_", "-")
		f := in.command.flag(flag)
		if f == nil && in.command.name != "agent" { // which takes only the settings that it has a use for
			continue
		}
		if f == nil || flag == "config" {
			return exitf(exitUsage, "%s:%d: there is no setting %q%s", file, s.Line, s.Name, textfmt.Suggest(s.Name, known, "; `muster agent --help` lists them"))
		}
		if _, many := f.(*cli.StringSliceFlag); !many && len(s.Values) != 1 {
			return exitf(exitUsage, "%s:%d: %s takes one value", file, s.Line, s.Name)
		}
		if in.IsSet(flag) {
			continue
		}
		for _, value := range s.Values {
			if in.Set(flag, value) != nil {
				return exitf(exitUsage, "%s:%d: %s cannot be %q", file, s.Line, s.Name, value)
			}
		}
		in.origins = append(in.origins, origin{flag, file, s.Line})
	}
	return nil
}

// origin says that a flag has its value from a config file.
type origin struct {
	flag, file string
	line       int
}

// locate says where a flag's bad value was given, if that was in the config file.
func (in *invocation) locate(err error) error {
	for _, o := range in.origins {
		if rest, about := strings.CutPrefix(err.Error(), "--"+o.flag+" "); about {
			return exitf(exitUsage, "%s:%d: %s %s", o.file, o.line, strings.ReplaceAll(o.flag, "-", "_"), rest)
		}
	}
	return err
}
