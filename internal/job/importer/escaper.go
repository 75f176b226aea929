package importer

import (
	"strings"

	"muster/internal/job"
)

// FindResolved returns the first ${name} in text that the node would resolve in the job's task, or "".
func (j *Job) FindResolved(text string) string {
	for ref := range job.References(text) {
		if j.resolves(ref.Name) {
			return text[ref.Start:ref.End]
		}
	}
	return ""
}

func (j *Job) resolves(name string) bool {
	_, inEnv := j.Env[name]
	return inEnv || job.IsNodeName(name)
}

// escaper keeps the node from expanding a ${name} in imported text. The node has
// no escape, but it never scans what it has put in, so the dollar sign is fetched
// from a meta value.
type escaper struct {
	job *Job
	// key is that of the meta value, which the task needs only if used is set.
	key  string
	used bool
}

func newEscaper(j *Job) *escaper {
	e := &escaper{job: j, key: "dollar"}
	for {
		_, inMeta := j.Meta[e.key]
		_, inEnv := j.Env["MUSTER_META_"+e.key]
		if !inMeta && !inEnv {
			return e
		}
		e.key += "_"
	}
}

// escape returns a value for env or for the driver's config that the node turns back into text.
func (e *escaper) escape(text string) string {
	var escaped strings.Builder
	copied := 0
	for ref := range job.References(text) {
		if e.job.resolves(ref.Name) {
			e.used = true
			escaped.WriteString(text[copied:ref.Start] + "${MUSTER_META_" + e.key + "}")
			copied = ref.Start + len("$")
		}
	}
	return escaped.String() + text[copied:]
}
