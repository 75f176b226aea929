package dkron

import (
	"regexp"
	"slices"
	"strings"

	"muster/internal/base/textfmt"
	"muster/internal/job"
	"muster/internal/job/importer"
)

// This file warns of what a command had from Dkron's agent, of which an export says nothing.

// reportInherited warns once of the commands that name no user, and once of those that name no directory.
func reportInherited(r *importer.Result, commands []converter) {
	report := func(lacks func(*importer.Job) bool, format string) {
		var names []string
		line := 0
		for _, c := range commands {
			if !lacks(c.job) {
				continue
			}
			if names == nil {
				line = c.value.line
			}
			names = append(names, c.job.Name)
		}
		if names != nil {
			r.Problemf(line, format, textfmt.JoinFirst(names, 10))
		}
	}
	report(func(j *importer.Job) bool { return j.User == "" },
		"with no su, %s ran as the user of Dkron's agent, and will run as that of Muster's; set user if they differ")
	report(func(j *importer.Job) bool { return j.WorkDir == "" },
		"with no cwd, %s ran in the directory of Dkron's agent, and will run in a new one each time; set work_dir if that matters")
}

var (
	singleQuoted = regexp.MustCompile(`'[^']*'`)
	variableUse  = regexp.MustCompile(`(?:^|[^\\$])\$\{?([A-Z][A-Z0-9_]*)\b`)
	// shellVariables are those that a shell sets by itself.
	shellVariables = []string{"PWD", "OLDPWD", "PPID", "IFS", "RANDOM", "LINENO", "OPTARG", "OPTIND"}
)

// inheritedVariables returns the variables that a script reads, and that neither it, its env nor the node sets.
func inheritedVariables(script string, env map[string]string) []string {
	const mostChecked = 100
	var names []string
	for _, m := range variableUse.FindAllStringSubmatch(singleQuoted.ReplaceAllString(script, ""), mostChecked) {
		name := m[1]
		_, inEnv := env[name]
		given := inEnv || job.IsNodeName(name) || slices.Contains(shellVariables, name)
		assigned := strings.Contains(script, name+"=") || strings.Contains(script, "for "+name+" ")
		if !given && !assigned && !slices.Contains(names, name) {
			names = append(names, name)
		}
	}
	return names
}
