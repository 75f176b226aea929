package dkron

import (
	"fmt"
	"strconv"
	"strings"
	"time"

	"muster/internal/job/importer"
)

// object hands out the members of a JSON object. It notes a problem for each that
// is of the wrong type, or that nothing asked for.
type object struct {
	*importer.Result
	value *value
	asked map[string]bool
}

func newObject(r *importer.Result, v *value) object {
	return object{Result: r, value: v, asked: map[string]bool{}}
}

// member returns a member of the wanted kind, or else an empty value on the object's line.
func (o object) member(key string, want kind) *value {
	o.asked[key] = true
	found := &value{line: o.value.line, key: key}
	for _, child := range o.value.children {
		switch {
		case child.key != key || child.kind == kindNull:
		case child.kind == want:
			found = child
		case want == kindObject:
			o.Problemf(child.line, "%s is left out: it must be an object", key)
		default:
			o.Problemf(child.line, "%s is left out: it must be a single value", key)
		}
	}
	return found
}

func (o object) scalar(key string) *value { return o.member(key, kindScalar) }

func (o object) boolean(key string) bool {
	v := o.scalar(key)
	on, err := strconv.ParseBool(v.text)
	if err != nil && v.text != "" {
		o.Problemf(v.line, "%s is taken as false: %.40q is neither true nor false", key, v.text)
	}
	return on
}

func (o object) time(key string) time.Time {
	v := o.scalar(key)
	text := strings.Replace(strings.TrimSpace(v.text), " ", "T", 1)
	for _, layout := range []string{time.RFC3339, "2006-01-02T15:04:05Z0700"} {
		if t, err := time.Parse(layout, text); err == nil {
			return t
		}
	}
	if v.text != "" {
		o.Problemf(v.line, "%s is left out: %.40q is not a time such as 2030-01-02T15:04:05Z", key, v.text)
	}
	return time.Time{}
}

// entries returns the members of an object that maps names to text.
func (o object) entries(key string) []*value {
	var entries []*value
	for _, child := range o.member(key, kindObject).children {
		if child.kind != kindScalar || !isVariableName(child.key) {
			o.Problemf(child.line, "%.40q in %s is left out: it needs a name without = and a single value", child.key, key)
			continue
		}
		entries = append(entries, child)
	}
	return entries
}

func isVariableName(name string) bool { return name != "" && !strings.Contains(name, "=") }

// done notes each member in use that was not asked for, and is not one of the harmless ones.
func (o object) done(harmless ...string) {
	for _, key := range harmless {
		o.asked[key] = true
	}
	for _, child := range o.value.children {
		if !o.asked[child.key] && !child.isUnset() {
			o.Problemf(child.line, "%.40q is left out: Muster has nothing to turn it into", child.key)
		}
	}
}

// refusal says why a job cannot be imported, and which line is at fault.
type refusal struct {
	line int
	why  error
}

func (v *value) refusef(format string, args ...any) *refusal {
	return &refusal{line: v.line, why: fmt.Errorf(format, args...)}
}
