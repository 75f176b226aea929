package pb

import (
	"cmp"
	"fmt"
	"strings"
)

// Outline says in one line what a spec runs: each group's count, and its tasks' images or commands.
func (s *JobSpec) Outline() string {
	groups := make([]string, len(s.Groups))
	for i, g := range s.Groups {
		programs := make([]string, len(g.Tasks))
		for j, t := range g.Tasks {
			programs[j] = cmp.Or(t.GetDocker().GetImage(), t.GetExec().GetCommand(), t.GetRawExec().GetCommand())
		}
		groups[i] = fmt.Sprintf("%s=%d (%s)", g.Name, g.Count, strings.Join(programs, ", "))
	}
	return strings.Join(groups, ", ")
}
