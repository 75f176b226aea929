package render

import (
	"errors"
	"fmt"
	"regexp"
	"strconv"
	"strings"

	"muster/internal/base/textfmt"
)

// maxCauseBytes bounds the cause that is taken from an error of text/template.
const maxCauseBytes = 300

// Error is a mistake in a template, or an input that it lacks.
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

// safeError is an error of a function whose text is known to hold no secret. Any
// other error of a function may quote its argument, and is not shown.
type safeError string

func (e safeError) Error() string { return string(e) }

func safeErrorf(format string, args ...any) error { return safeError(fmt.Sprintf(format, args...)) }

// externalError wraps an error of the Source or of the context. It is no fault
// of the template, and is returned as it is.
type externalError struct{ error }

// The errors of text/template have no types and no fields for a line or a cause,
// so these patterns take their text apart. If its wording changes they match
// less, and more is hidden.
var (
	// positionPattern captures the line, the action and the cause.
	positionPattern = regexp.MustCompile(`(?s)^template: .*?:(\d+)(?::\d+)?: (?:executing ".*?" at <(.*?)>: )?(.*)$`)
	// callPattern captures the name of a function that has failed.
	callPattern = regexp.MustCompile(`^error calling (\w+): `)
	// safePattern matches the causes that hold only names and types, and no value.
	safePattern = regexp.MustCompile(`^(can't evaluate field|map has no entry|nil pointer|nil data|wrong (type|number)|` +
		`incompatible types|invalid type|index (out )?of|can't (index|slice|give)|len of|undefined variable|` +
		`template ".*" not defined|\w+ (is not a method|has arguments))`)
)

// splitError takes an error of text/template apart into its line and its cause.
func splitError(err error) *Error {
	m := positionPattern.FindStringSubmatch(err.Error())
	if m == nil {
		return &Error{Cause: err.Error()}
	}
	line, _ := strconv.Atoi(m[1]) // The pattern allows only digits.
	return &Error{Line: line, Cause: textfmt.Truncate(m[3], maxCauseBytes)}
}

// redactError puts an error of execution into words that quote no value.
func redactError(err error) error {
	if external, ok := errors.AsType[externalError](err); ok {
		return external.error
	}
	if limit, ok := errors.AsType[limitError](err); ok {
		return &Error{Cause: string(limit)}
	}

	e := splitError(err)
	function, cause := "", e.Cause
	if m := callPattern.FindStringSubmatch(cause); m != nil {
		function = m[1] + ": "
		cause = strings.TrimPrefix(cause, m[0])
	}

	safe, isSafe := errors.AsType[safeError](err)
	switch {
	case isSafe:
		cause = string(safe)
	case strings.HasPrefix(cause, "range can't iterate"):
		cause = "range needs a list, a map or a number"
	case strings.HasSuffix(cause, "index out of range"):
		cause = "index out of range: the list is too short"
	case !safePattern.MatchString(cause):
		cause = "the value is not of the kind that is needed here"
	}
	return &Error{Line: e.Line, Cause: function + cause}
}

// quoteName returns a name for an error, unless it may have been computed from a secret.
func (r *renderer) quoteName(name string) string {
	if r.readSecret && !strings.Contains(r.text, name) {
		return "with the name that is computed here"
	}
	return strconv.Quote(name)
}
