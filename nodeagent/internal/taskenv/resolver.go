package taskenv

import (
	"iter"
	"slices"
	"strings"

	"muster/internal/job"
	"muster/internal/job/constraint"
)

// MaxSize bounds what a task's variables and settings come to once each ${name} is
// resolved. It is more than Linux lets a program be started with.
const MaxSize = 8 << 20

// layer says which block of the job a definition is in. One in env hides one in meta, and both hide those of the node.
type layer int

const (
	envLayer layer = iota
	metaLayer
)

// resolver works out values that may refer to each other. It serves one call, and
// visits each definition once, however often that is referred to.
type resolver struct {
	env *Env
	// active holds the definitions that are being worked out. A reference to one of them gets
	// what it hides, which is how PATH = "${PATH}:/opt/bin" works, and what ends a cycle.
	active map[definitionKey]bool
	values map[definitionKey]string
	sizes  map[definitionKey]int
}

// definitionKey names a value of the job that holds references.
type definitionKey struct {
	layer layer
	name  string
}

func (e *Env) newResolver() *resolver {
	return &resolver{env: e, active: map[definitionKey]bool{}, values: map[definitionKey]string{}, sizes: map[definitionKey]int{}}
}

// find returns the text that a name stands for. If references in that text are to be resolved, it also returns its key.
func (r *resolver) find(name string) (text string, key *definitionKey, ok bool) {
	e := r.env
	if value, ok := e.secrets[name]; ok {
		return value, nil, true
	}
	if value, ok := e.declared[name]; ok && !r.active[definitionKey{layer: envLayer, name: name}] {
		return value, keyIfUnresolved(envLayer, name, value), true
	}
	if entry, ok := e.meta[name]; ok && !r.active[definitionKey{layer: metaLayer, name: entry.key}] {
		if entry.literal {
			return entry.text, nil, true
		}
		return entry.text, keyIfUnresolved(metaLayer, entry.key, entry.text), true
	}
	if value, ok := e.builtin[name]; ok {
		return value, nil, true
	}
	if value, ok := e.aliases[name]; ok {
		return value, nil, true
	}
	value, ok := e.node.Lookup(name)
	return value, nil, ok || constraint.IsNodeValue(name) || slices.Contains(e.unset, name)
}

func keyIfUnresolved(l layer, name, text string) *definitionKey {
	if !job.IsUnresolved(text) {
		return nil
	}
	return &definitionKey{layer: l, name: name}
}

// value returns what a name stands for.
func (r *resolver) value(name string) (string, bool) {
	text, key, ok := r.find(name)
	if key == nil {
		return text, ok
	}
	return once(r, r.values, *key, text, r.expand), true
}

// valueSize returns the length of what value would return, without building it.
func (r *resolver) valueSize(name string) (int, bool) {
	text, key, ok := r.find(name)
	if key == nil {
		return len(text), ok
	}
	return once(r, r.sizes, *key, text, r.size), true
}

// once returns the result of work on a definition's text, which it keeps in results.
func once[T any](r *resolver, results map[definitionKey]T, key definitionKey, text string, work func(string) T) T {
	result, done := results[key]
	if !done {
		r.active[key] = true
		result = work(text)
		delete(r.active, key)
		results[key] = result
	}
	return result
}

// expand replaces each ${name} that is known. It never scans what it has put in.
func (r *resolver) expand(text string) string { return r.replace(text, job.References(text)) }

// replace is expand for some of the text's references.
func (r *resolver) replace(text string, references iter.Seq[job.Reference]) string {
	var pieces []string
	copied := 0
	for ref := range references {
		if value, ok := r.value(ref.Name); ok {
			pieces = append(pieces, text[copied:ref.Start], value)
			copied = ref.End
		}
	}
	return strings.Join(append(pieces, text[copied:]), "")
}

// size returns the length of what expand would return, or some number over MaxSize if it is that.
func (r *resolver) size(text string) int {
	size := len(text)
	for ref := range job.References(text) {
		if n, ok := r.valueSize(ref.Name); ok {
			size = min(size+n, 2*MaxSize) - (ref.End - ref.Start)
		}
	}
	return size
}
