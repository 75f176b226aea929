package taskenv

import (
	"iter"
	"regexp"
	"slices"
	"strings"

	"muster/internal/job"
)

// A job file has no way to keep a ${name} from the node, and a shell script may give HOME and its like
// another value. To resolve the last reference in `HOME=/tmp/x; rm -r ${HOME}` would remove the wrong
// directory. So where a text shows that it changes such a variable, the references are left to its shell.

// shellVariables are those that the node takes from the host, and that scripts also use as their own.
var shellVariables = []string{"HOME", "USER", "LOGNAME", "LANG", "TZ"}

var (
	// assignment matches up to the end of a word that sets a variable, and captures the name.
	assignment = regexp.MustCompile(`\b(\w+)=[^\s;&]*[\s;&]`)
	// binding matches the start of a for loop or of a read command, and captures the words that may be names.
	binding = regexp.MustCompile(`\b(?:for|read)[ \t]([\w \t-]+)`)
	// sourcing matches the start of a command that runs a file in the same shell, which may set anything.
	sourcing = regexp.MustCompile(`(?:^|[\n;&({]|\bthen|\bdo)\s*(?:\.|source)[ \t]`)
	// otherLogin matches a command that passes quoted text to the shell of another user or host.
	otherLogin = regexp.MustCompile(`\b(?:su|sudo|runuser|doas|ssh|docker|podman|chroot)[ \t]`)
)

// script knows from which offsets on a text has variables of its own. An offset is the text's length for never.
type script struct {
	text      string
	changedAt map[string]int
	sourcedAt int

	// The single quotes after the first otherLogin have been counted up to counted.
	counted, quotes int
}

func readScript(text string) *script {
	endOfFirst := func(pattern *regexp.Regexp) int {
		if m := pattern.FindStringIndex(text); m != nil {
			return m[1]
		}
		return len(text)
	}
	s := &script{text: text, changedAt: map[string]int{}, sourcedAt: endOfFirst(sourcing), counted: endOfFirst(otherLogin)}
	for _, name := range shellVariables {
		s.changedAt[name] = len(text)
	}
	for _, pattern := range []*regexp.Regexp{assignment, binding} {
		for _, m := range pattern.FindAllStringSubmatchIndex(text, -1) {
			for name := range strings.FieldsSeq(text[m[2]:m[3]]) {
				if at, ok := s.changedAt[name]; ok {
					s.changedAt[name] = min(at, m[1])
				}
			}
		}
	}
	return s
}

// owns reports whether a reference to one of shellVariables is for a shell to resolve. It must be asked in the text's order.
func (s *script) owns(ref job.Reference) bool {
	if s.counted < ref.Start {
		s.quotes += strings.Count(s.text[s.counted:ref.Start], "'")
		s.counted = ref.Start
	}
	changed := ref.Start >= min(s.changedAt[ref.Name], s.sourcedAt)
	quoted := s.quotes%2 == 1
	escaped := strings.HasSuffix(s.text[:ref.Start], `\`)
	return changed || quoted || escaped
}

// nodeReferences returns the references in a text that are for the node to resolve.
func (e *Env) nodeReferences(text string) iter.Seq[job.Reference] {
	return func(yield func(job.Reference) bool) {
		var s *script
		for ref := range job.References(text) {
			if slices.Contains(shellVariables, ref.Name) && !e.jobSets(ref.Name) {
				if s == nil {
					s = readScript(text)
				}
				if s.owns(ref) {
					continue
				}
			}
			if !yield(ref) {
				return
			}
		}
	}
}
