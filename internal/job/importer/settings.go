package importer

import (
	"strconv"
	"strings"
	"time"
)

// settings hands out the members of a JSON object, and reports those that are
// of the wrong type or that nothing asked for.
type settings struct {
	*result
	from  *value
	asked map[string]bool
}

func (r *result) settings(from *value) settings { return settings{r, from, map[string]bool{}} }

// get returns a member, or an empty value on the object's line.
func (s settings) get(key string, want kind) *value {
	s.asked[key] = true
	found := &value{line: s.from.line, key: key}
	for _, kid := range s.from.kids {
		switch {
		case kid.key != key || kid.kind == null:
		case kid.kind == want:
			found = kid
		case want == object:
			s.problem(kid.line, "%s is left out: it must be an object", key)
		default:
			s.problem(kid.line, "%s is left out: it must be a single value", key)
		}
	}
	return found
}

func (s settings) scalar(key string) *value { return s.get(key, scalar) }

func (s settings) flag(key string) bool {
	v := s.scalar(key)
	on, err := strconv.ParseBool(v.text)
	if err != nil && v.text != "" {
		s.problem(v.line, "%s is taken as false: %.40q is neither true nor false", key, v.text)
	}
	return on
}

func (s settings) time(key string) time.Time {
	v := s.scalar(key)
	stamp := strings.Replace(strings.TrimSpace(v.text), " ", "T", 1)
	t, err := time.Parse(time.RFC3339, stamp)
	if err != nil {
		t, err = time.Parse("2006-01-02T15:04:05Z0700", stamp)
	}
	if err != nil && v.text != "" {
		s.problem(v.line, "%s is left out: %.40q is not a time such as 2030-01-02T15:04:05Z", key, v.text)
	}
	return t
}

// entries returns the members of an object that maps names to text.
func (s settings) entries(key string) []*value {
	var entries []*value
	for _, kid := range s.get(key, object).kids {
		if kid.kind != scalar || !isVariableName(kid.key) {
			s.problem(kid.line, "%.40q in %s is left out: it needs a name without = and a single value", kid.key, key)
			continue
		}
		entries = append(entries, kid)
	}
	return entries
}

// done reports each setting in use that was not asked for and is not harmless.
func (s settings) done(harmless ...string) {
	for _, key := range harmless {
		s.asked[key] = true
	}
	for _, kid := range s.from.kids {
		if !s.asked[kid.key] && !kid.isUnset() {
			s.problem(kid.line, "%.40q is left out: Muster has nothing to turn it into", kid.key)
		}
	}
}
