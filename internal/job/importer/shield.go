package importer

import (
	"regexp"
	"strings"
)

var (
	reference = regexp.MustCompile(`\$\{[^${}]+\}`)

	// ofTheNode matches a reference that the node resolves in any task.
	ofTheNode = regexp.MustCompile(`\$\{(PATH|LANG|TZ|(NOMAD_|MUSTER_|attr\.|node\.|meta\.)[^${}]*)\}`)
)

// A shield keeps the node from expanding a ${name} in imported text. The node
// has no escape, but it never scans what it has put in, so the dollar sign is
// fetched from a meta value. Meta, unlike env, is visible to env values too.
type shield struct {
	env  map[string]string
	key  string // of the meta value
	used bool
}

func newShield(j *job) *shield {
	s := &shield{env: j.env, key: "dollar"}
	for {
		_, inMeta := j.meta[s.key]
		_, inEnv := j.env["MUSTER_META_"+s.key]
		if !inMeta && !inEnv {
			return s
		}
		s.key += "_"
	}
}

// envValue shields a value in env, which cannot see the other entries.
func (s *shield) envValue(text string) string { return ofTheNode.ReplaceAllStringFunc(text, s.hide) }

// setting shields a value in the driver's config.
func (s *shield) setting(text string) string {
	return reference.ReplaceAllStringFunc(text, func(ref string) string {
		if _, set := s.env[ref[2:len(ref)-1]]; set || ofTheNode.MatchString(ref) {
			return s.hide(ref)
		}
		return ref
	})
}

func (s *shield) hide(ref string) string {
	s.used = true
	return "${MUSTER_META_" + s.key + "}" + strings.TrimPrefix(ref, "$")
}
