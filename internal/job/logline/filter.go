// Package logline picks lines from tasks' output, and merges those of several streams by time.
// A node does both for its own files, and the leader merges what the nodes send.
package logline

import (
	"bytes"
	"errors"
	"fmt"
	"iter"
	"regexp"
	"time"

	"muster/pb"
)

// MaxPatternBytes bounds a pattern, and with it the time that a match can take.
const MaxPatternBytes = 1024

// Filter says which lines a reader wants. The zero Filter wants all.
type Filter struct {
	Since, Until time.Time // each is zero if it does not apply

	pattern *regexp.Regexp
	needles needles
}

// NewFilter returns the filter that a reader's options ask for.
func NewFilter(options *pb.LogOptions) (f Filter, err error) {
	if since := options.GetSince(); since != nil {
		f.Since = since.AsTime()
	}
	if until := options.GetUntil(); until != nil {
		f.Until = until.AsTime()
	}
	switch {
	case options.GetUntil() != nil && options.GetFollow():
		return f, errors.New("until cannot be used with follow")
	case options.GetUntil() != nil && f.Until.Before(f.Since):
		return f, errors.New("until is earlier than since")
	case len(options.GetGrep()) > MaxPatternBytes:
		return f, fmt.Errorf("grep takes at most %d bytes", MaxPatternBytes)
	case options.GetGrep() == "":
		return f, nil
	}

	f.pattern, err = regexp.Compile(options.Grep)
	if err != nil {
		return f, fmt.Errorf(`grep takes a regular expression, such as timeout, (?i)error|fatal or \[warn\]: %w`, err)
	}
	f.needles = needlesOf(options.Grep)
	return f, nil
}

// Covers reports whether lines of that time are wanted.
func (f *Filter) Covers(t time.Time) bool {
	return !t.Before(f.Since) && (f.Until.IsZero() || !t.After(f.Until))
}

// clockSlack allows for a node whose clock differs from the leader's, by which an alloc was placed.
const clockSlack = time.Minute

// Overlaps reports whether an alloc may have written wanted lines. ended is zero unless its node has seen it end.
func (f *Filter) Overlaps(placed, ended time.Time) bool {
	tooEarly := !ended.IsZero() && ended.Add(clockSlack).Before(f.Since)
	tooLate := !f.Until.IsZero() && placed.Add(-clockSlack).After(f.Until)
	return !tooEarly && !tooLate
}

// Matches yields where each stretch of lines that the pattern allows begins and ends in text.
func (f *Filter) Matches(text []byte) iter.Seq2[int, int] {
	return func(yield func(from, to int) bool) {
		if f.pattern == nil {
			yield(0, len(text))
			return
		}
		if !f.needles.foundIn(text) {
			return
		}
		end := 0
		for line := range bytes.Lines(text) {
			end += len(line)
			matches := f.needles.foundIn(line) && f.pattern.Match(bytes.TrimRight(line, "\r\n"))
			if matches && !yield(end-len(line), end) {
				return
			}
		}
	}
}
