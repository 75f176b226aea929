package hcl

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"unicode"

	"github.com/hashicorp/hcl/v2"

	"muster/internal/base/textfmt"
)

const (
	// maxReported is how many errors, or warnings, are reported for one file.
	maxReported = 10
	// maxCollected is how many are kept while reading, from which the first in the file are picked.
	maxCollected = 10 * maxReported
)

// Problem is an error or a warning, with its place.
type Problem struct {
	File string
	// Line is zero if the problem is with the file as a whole.
	Line    int
	Message string
	// Excerpt is the text of the line.
	Excerpt string
}

func (p Problem) String() string {
	if p.Line == 0 {
		return p.File + ": " + p.Message
	}
	return fmt.Sprintf("%s:%d: %s", p.File, p.Line, p.Message)
}

// Error holds all that is wrong with a job file.
type Error struct{ Problems []Problem }

func (e *Error) Error() string {
	var lines []string
	for _, p := range e.Problems {
		lines = append(lines, p.String())
		if p.Excerpt != "" {
			lines = append(lines, fmt.Sprintf("%6d | %s", p.Line, p.Excerpt))
		}
	}
	return strings.Join(lines, "\n")
}

func fileError(file string, line int, message string) *Error {
	return &Error{Problems: []Problem{{File: file, Line: line, Message: message}}}
}

const tooLargeMessage = "the job is larger than the limit of 1 MiB, counting its variables and the files that it reads; " +
	"keep large data outside it"

func tooLarge(file string) *Error { return fileError(file, 0, tooLargeMessage) }

func (r *reader) problem(at hcl.Range, message string) Problem {
	p := Problem{File: cmp.Or(at.Filename, r.source.Filename), Line: at.Start.Line, Message: textfmt.Truncate(message, 600)}
	text := r.source.Text
	if p.File == r.source.Filename && p.Line > 0 && at.Start.Byte < len(text) {
		start := strings.LastIndexByte(text[:at.Start.Byte], '\n') + 1
		line, _, _ := strings.Cut(text[start:], "\n")
		p.Excerpt = strings.Map(replaceControl, textfmt.Truncate(strings.TrimSpace(line), 120))
	}
	return p
}

// replaceControl replaces a control character, which a terminal would obey or hide.
func replaceControl(r rune) rune {
	if r != '\t' && unicode.IsControl(r) {
		return unicode.ReplacementChar
	}
	return r
}

func (r *reader) errorf(at hcl.Range, format string, args ...any) {
	if len(r.errors) < maxCollected {
		r.errors = append(r.errors, r.problem(at, fmt.Sprintf(format, args...)))
	}
}

func (r *reader) warnf(at hcl.Range, format string, args ...any) {
	if len(r.warnings) < maxCollected {
		r.warnings = append(r.warnings, r.problem(at, fmt.Sprintf(format, args...)))
	}
}

// check records err, and reports whether it is nil.
func (r *reader) check(at hcl.Range, err error) bool {
	if err != nil {
		r.errorf(at, "%v", err)
	}
	return err == nil
}

// checkDiagnostics records HCL's own errors, and reports whether there were none.
func (r *reader) checkDiagnostics(diags hcl.Diagnostics) bool {
	for _, d := range diags {
		var at hcl.Range
		if d.Subject != nil {
			at = *d.Subject
		}
		message := d.Summary
		if d.Detail != "" {
			message += ": " + strings.Join(strings.Fields(d.Detail), " ")
		}
		r.errorf(at, "%s", message)
	}
	return !diags.HasErrors()
}

// err returns the errors that have been recorded, of which there must be one.
func (r *reader) err() *Error { return &Error{Problems: r.sensitive.hideIn(firstProblems(r.errors))} }

// firstProblems returns the first few problems in the order of the file. It drops
// repeats, since a block that several groups inherit is read several times.
func firstProblems(problems []Problem) []Problem {
	slices.SortStableFunc(problems, func(a, b Problem) int {
		return cmp.Or(cmp.Compare(a.File, b.File), cmp.Compare(a.Line, b.Line), cmp.Compare(a.Message, b.Message))
	})
	problems = slices.Compact(problems)
	return problems[:min(len(problems), maxReported)]
}
