package pb

import (
	"bytes"
	"iter"
	"time"

	"google.golang.org/protobuf/types/known/timestamppb"
)

// LogSearch is the feature of a node that gives its lines' times, applies a reader's filter, and lists the logs that it keeps.
const LogSearch = "log-search"

// Filters reports whether the options leave out lines by their time or their text.
func (o *LogOptions) Filters() bool {
	return o.GetSince() != nil || o.GetUntil() != nil || o.GetGrep() != ""
}

// AppendLines adds lines of one time, which end at offset in their file.
func (c *LogChunk) AppendLines(lines []byte, at time.Time, offset uint32) {
	c.Data = append(c.Data, lines...)
	if len(c.Spans) == 0 || !c.Spans[len(c.Spans)-1].Time.AsTime().Equal(at) {
		c.Spans = append(c.Spans, &LogSpan{Time: timestamppb.New(at)})
	}
	last := c.Spans[len(c.Spans)-1]
	last.Size += uint32(len(lines))
	last.Offset = offset
}

// Lines yields each line with its newline, if it has one, and its time. That is zero from a node without LogSearch.
func (c *LogChunk) Lines() iter.Seq2[[]byte, time.Time] {
	return func(yield func([]byte, time.Time) bool) {
		spans := c.Spans
		var at time.Time
		left := 0 // of the current span's bytes
		for line := range bytes.Lines(c.Data) {
			if left <= 0 && len(spans) > 0 {
				at, left = spans[0].Time.AsTime(), int(spans[0].Size)
				spans = spans[1:]
			}
			left -= len(line)
			if !yield(line, at) {
				return
			}
		}
	}
}

// LastChange returns when a task last changed its state, which for an alloc that has ended is its end.
func (s *Status) LastChange() (last time.Time) {
	for _, task := range s.GetTasks() {
		if since := task.Since.AsTime(); since.After(last) {
			last = since
		}
	}
	return last
}
