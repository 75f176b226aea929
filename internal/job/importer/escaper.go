package importer

import (
	"regexp"
	"strings"
)

var (
	anyReference = regexp.MustCompile(`\$\{[^${}]+\}`)
	// nodeReference matches a reference that the node resolves in any task.
	nodeReference = regexp.MustCompile(`\$\{(PATH|LANG|TZ|(NOMAD_|MUSTER_|attr\.|node\.|meta\.)[^${}]*)\}`)
)

// FindNodeReference returns the first ${name} in text that the node resolves in any task, or "".
func FindNodeReference(text string) string { return nodeReference.FindString(text) }

// escaper keeps the node from expanding a ${name} in imported text. The node has
// no escape, but it never scans what it has put in, so the dollar sign is fetched
// from a meta value. Meta, unlike env, is visible to env values too.
type escaper struct {
	env map[string]string
	// key is that of the meta value, which the task needs only if used is set.
	key  string
	used bool
}

func newEscaper(j *Job) *escaper {
	e := &escaper{env: j.Env, key: "dollar"}
	for {
		_, inMeta := j.Meta[e.key]
		_, inEnv := j.Env["MUSTER_META_"+e.key]
		if !inMeta && !inEnv {
			return e
		}
		e.key += "_"
	}
}

// escapeEnv escapes a value in env, which cannot see the other entries.
func (e *escaper) escapeEnv(text string) string {
	return nodeReference.ReplaceAllStringFunc(text, e.escape)
}

// escapeConfig escapes a value in the driver's config, which can see all of env.
func (e *escaper) escapeConfig(text string) string {
	return anyReference.ReplaceAllStringFunc(text, func(ref string) string {
		name := ref[len("${") : len(ref)-len("}")]
		if _, inEnv := e.env[name]; inEnv || nodeReference.MatchString(ref) {
			return e.escape(ref)
		}
		return ref
	})
}

func (e *escaper) escape(ref string) string {
	e.used = true
	return "${MUSTER_META_" + e.key + "}" + strings.TrimPrefix(ref, "$")
}
