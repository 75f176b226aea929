package pb

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
)

// Hidden stands in the place of a secret.
const Hidden = "(hidden)"

// Outline says in one line what a version runs: each group's count, and its tasks' images or commands.
func (v *Version) Outline() string {
	s := v.Spec
	groups := make([]string, len(s.Groups))
	for i, g := range s.Groups {
		programs := make([]string, len(g.Tasks))
		for j, t := range g.Tasks {
			programs[j] = t.program()
			if slices.ContainsFunc(v.Source.GetSensitive(), func(secret string) bool { return strings.Contains(programs[j], secret) }) {
				programs[j] = Hidden
			}
		}
		groups[i] = fmt.Sprintf("%s=%d (%s)", g.Name, g.Count, strings.Join(programs, ", "))
	}
	return strings.Join(groups, ", ")
}

// program returns the image or the command that a task runs.
func (t *Task) program() string {
	if driver, ok := t.Driver.(interface{ image() string }); ok {
		return driver.image()
	}
	return cmp.Or(t.GetExec().GetCommand(), t.GetRawExec().GetCommand())
}

// DriverSecret returns the password in a task's config, or "" if it has none.
func (t *Task) DriverSecret() string {
	if driver, ok := t.Driver.(interface{ secret() string }); ok {
		return driver.secret()
	}
	return ""
}
