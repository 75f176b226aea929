package render

import (
	"errors"
	"fmt"
	"regexp"
	"strconv"
	"strings"

	"muster/internal/base/textfmt"
)

// Error is a fault in a template, or an input that it lacks.
type Error struct {
	Line  int // counted from 1; zero if no line is to blame
	Cause string
}

func (e *Error) Error() string {
	if e.Line == 0 {
		return e.Cause
	}
	return fmt.Sprintf("line %d: %s", e.Line, e.Cause)
}

// fault is an error of a function whose text is known to hold no secret. Any
// other may quote its argument, and is not shown.
type fault string

func (f fault) Error() string { return string(f) }

func faultf(format string, args ...any) error { return fault(fmt.Sprintf(format, args...)) }

// unanswered is an error of the Source.
type unanswered struct{ error }

var (
	place  = regexp.MustCompile(`(?s)^template: .*?:(\d+)(?::\d+)?: (?:executing ".*?" at <(.*?)>: )?(.*)$`)
	caller = regexp.MustCompile(`^error calling (\w+): `)
	// harmless matches what text/template says in terms of names and types alone.
	harmless = regexp.MustCompile(`^(can't evaluate field|map has no entry|nil pointer|nil data|wrong (type|number)|` +
		`incompatible types|invalid type|index (out )?of|can't (index|slice|give)|len of|undefined variable|template ".*" not defined|\w+ (is not a method|has arguments))`)
)

func located(err error) *Error {
	m := place.FindStringSubmatch(err.Error())
	if m == nil {
		return &Error{Cause: err.Error()}
	}
	line, _ := strconv.Atoi(m[1])
	return &Error{line, textfmt.Clip(m[3], 300)}
}

// explain puts an error of execution into words that quote no value.
func explain(err error) error {
	if err == nil {
		return nil
	} else if u, ok := errors.AsType[unanswered](err); ok {
		return u.error
	} else if limit, ok := errors.AsType[overLimit](err); ok {
		return &Error{Cause: string(limit)}
	}
	e, function := located(err), ""
	if m := caller.FindStringSubmatch(e.Cause); m != nil {
		function, e.Cause = m[1]+": ", strings.TrimPrefix(e.Cause, m[0])
	}
	switch f, ours := errors.AsType[fault](err); {
	case ours:
		e.Cause = string(f)
	case strings.HasPrefix(e.Cause, "range can't iterate"):
		e.Cause = "range needs a list, a map or a number"
	case strings.HasSuffix(e.Cause, "index out of range"):
		e.Cause = "index out of range: the list is too short"
	case !harmless.MatchString(e.Cause):
		e.Cause = "the value is not of the kind that is needed here"
	}
	e.Cause = function + e.Cause
	return e
}

// quote returns a name for an error, unless it may have been made of a secret.
func (r *rendering) quote(name string) string {
	if r.readSecret && !strings.Contains(r.text, name) {
		return "with the name that is computed here"
	}
	return strconv.Quote(name)
}
