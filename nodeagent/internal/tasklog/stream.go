// Package tasklog writes and reads a task's output. Each stream is a sequence of
// files, <task>.stdout.0, <task>.stdout.1 and so on, that end on line boundaries.
// Their lines' times are kept beside them: see times.go.
//
// A writer and its readers share nothing but the files, so they may be in
// different processes. A reader knows that a file is complete once a later one exists.
package tasklog

import (
	"cmp"
	"fmt"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"muster/pb"
)

// maxLineSize is how far a file may overrun its size to end a line, and how
// much of one line a reader holds back while it waits for the end.
const maxLineSize = 64 << 10

// Stream names one output stream of one task.
type Stream struct {
	Task string
	Kind pb.LogCursor_Stream
}

// Compare orders streams by task, with standard output first.
func (s Stream) Compare(other Stream) int {
	return cmp.Or(cmp.Compare(s.Task, other.Task), cmp.Compare(s.Kind, other.Kind))
}

// path returns the path of the stream's file with that number.
func (s Stream) path(dir string, number uint32) string {
	return filepath.Join(dir, fmt.Sprintf("%s.%s.%d", s.Task, s.Kind, number))
}

// List returns the numbers of each stream's files in dir, in order.
func List(dir string) map[Stream][]uint32 {
	streams := map[Stream][]uint32{}
	for _, entry := range readDir(dir) {
		if s, number, ok := parseFileName(entry.Name()); ok && entry.Type().IsRegular() {
			streams[s] = append(streams[s], number)
		}
	}
	for _, numbers := range streams {
		slices.Sort(numbers)
	}
	return streams
}

// parseFileName is the inverse of Stream.path. It reads from the end, because a task's name may hold dots.
func parseFileName(name string) (s Stream, number uint32, ok bool) {
	rest, digits := cutLastDot(name)
	task, kind := cutLastDot(rest)
	s = Stream{Task: task, Kind: pb.LogCursor_Stream(pb.LogCursor_Stream_value[kind])}
	n, err := strconv.ParseUint(digits, 10, 32)
	return s, uint32(n), err == nil && s.Kind != pb.LogCursor_no_stream
}

func cutLastDot(name string) (before, after string) {
	i := strings.LastIndexByte(name, '.')
	return name[:max(i, 0)], name[i+1:]
}
