package logline

import (
	"fmt"
	"slices"
	"testing"
	"time"

	"pgregory.net/rapid"

	"muster/internal/testing/property"
	"muster/pb"
)

func TestMergeSendsEachLineOnceInOrderWithACursorThatFollowsIt(t *testing.T) {
	property.Check(t, func(t *rapid.T) {
		var sources []Source
		total := 0
		for s := range rapid.IntRange(0, 4).Draw(t, "sources") {
			seconds := slices.Sorted(slices.Values(rapid.SliceOfN(rapid.Int64Range(1, 9), 0, 12).Draw(t, "seconds")))
			total += len(seconds)
			var chunks []*pb.LogChunk
			for i, second := range seconds {
				if i == 0 || rapid.Bool().Draw(t, "new chunk") {
					chunks = append(chunks, &pb.LogChunk{Cursor: &pb.LogCursor{Task: fmt.Sprint(s)}})
				}
				last := chunks[len(chunks)-1]
				last.Cursor.Offset = uint32(i + 1)
				last.AppendLines(fmt.Appendf(nil, "%d %d\n", i, second), time.Unix(second, 0), last.Cursor.Offset)
			}
			sources = append(sources, func() (next *pb.LogChunk) {
				if len(chunks) > 0 {
					next, chunks = chunks[0], chunks[1:]
				}
				return next
			})
		}

		sent := map[string]uint32{}
		var latest time.Time
		err := Merge(sources, func(chunk *pb.LogChunk) error {
			task := chunk.Cursor.Task
			for line, at := range chunk.Lines() {
				if string(line) != fmt.Sprintf("%d %d\n", sent[task], at.Unix()) || at.Before(latest) {
					return fmt.Errorf("after %d lines of %s and second %d comes %q at %d", sent[task], task, latest.Unix(), line, at.Unix())
				}
				latest = at
				sent[task]++
				total--
			}
			if chunk.Cursor.Offset != sent[task] {
				return fmt.Errorf("after %d lines the cursor is %s", sent[task], chunk.Cursor)
			}
			return nil
		})
		if err != nil || total != 0 {
			t.Fatalf("%d lines are left: %v", total, err)
		}
	})
}
