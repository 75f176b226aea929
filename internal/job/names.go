package job

import (
	"fmt"
	"regexp"
	"strings"
	"unicode"

	"muster/internal/base/textfmt"
)

var namespacePattern = regexp.MustCompile(`^[A-Za-z0-9][A-Za-z0-9_-]*$`)

// CheckName says whether a job, group, task or tag may have that name.
func CheckName(name string) error {
	unprintable := func(r rune) bool { return !unicode.IsPrint(r) || r == unicode.ReplacementChar }
	if name == "" || len(name) > maxName || strings.TrimSpace(name) != name || strings.ContainsFunc(name, unprintable) {
		return fmt.Errorf("%q cannot be a name: use 1 to %d bytes of printable text, with no space at either end",
			textfmt.Truncate(name, 40), maxName)
	}
	return nil
}

// CheckKey says whether a map, such as env or meta, may have that key.
func CheckKey(mapName, key string) error {
	if key == "" || strings.ContainsAny(key, "=\x00") {
		return fmt.Errorf("%q cannot be the name of a variable in %s", key, mapName)
	}
	return nil
}

func checkNamespace(name string) error {
	if len(name) > maxName || !namespacePattern.MatchString(name) {
		return fmt.Errorf("%q cannot be a namespace: use up to %d letters, digits, - and _", name, maxName)
	}
	return nil
}

// NameSet holds the names of things that must all have different ones.
type NameSet map[string]bool

// Add adds the name of a thing of some kind, such as "task". It is an error if the set has it already.
func (s NameSet) Add(kind, name string) error {
	if s[name] {
		return fmt.Errorf("the name %q is used twice; give this %s another", name, kind)
	}
	s[name] = true
	return nil
}

// checkName checks the name of the scope's message, and adds it to those of its siblings.
func (s scope) checkName(kind, name string, siblings NameSet) {
	if given := s.setting(self).Name; given != "" {
		kind = given
	}
	s.check(self, siblings.Add(kind, name))
	s.check(self, CheckName(name))
}

// IsUnresolved reports whether a text holds a ${name}, so that only the node can tell what it comes to.
func IsUnresolved(text string) bool { return strings.Contains(text, "${") }

// checkResolved refuses a ${name} in a setting that decides which nodes suit.
func (s scope) checkResolved(field, text string) {
	if IsUnresolved(text) {
		s.errorf(field, "%s is needed before there is a node, so it cannot hold a ${name} of the node's; use a variable", s.name(field))
	}
}
