package logline

import (
	"cmp"
	"math"
	"slices"

	"google.golang.org/protobuf/proto"

	"muster/pb"
)

// A Source returns its next chunk, or nil at its end.
type Source func() *pb.LogChunk

// head is the earliest chunk of a source that has yet to be sent.
type head struct {
	chunk  *pb.LogChunk
	time   int64
	source Source
}

// Merge sends the sources' chunks in the order of their lines' times, and splits chunks as that needs.
// Each source keeps its own order, even if its clock was set back. A chunk with no times, such as a notice,
// follows the one before it at once. Of lines with the same time, those of the source that was sent last go first.
func Merge(sources []Source, send func(*pb.LogChunk) error) error {
	var heads []head // in order
	insert := func(chunk *pb.LogChunk, source Source) {
		if chunk == nil {
			return
		}
		h := head{chunk: chunk, time: math.MinInt64, source: source}
		if len(chunk.Spans) > 0 {
			h.time = timeOf(chunk.Spans[0])
		}
		i, _ := slices.BinarySearchFunc(heads, h, func(a, b head) int { return cmp.Compare(a.time, b.time) })
		heads = slices.Insert(heads, i, h)
	}
	for _, source := range slices.Backward(sources) {
		insert(source(), source)
	}

	for len(heads) > 0 {
		first := heads[0]
		heads = slices.Delete(heads, 0, 1)
		limit := int64(math.MaxInt64)
		if len(heads) > 0 {
			limit = heads[0].time
		}

		due, rest := splitAfter(first.chunk, limit)
		if err := send(due); err != nil {
			return err
		}
		if rest == nil {
			rest = first.source()
		}
		insert(rest, first.source)
	}
	return nil
}

func timeOf(span *pb.LogSpan) int64 { return span.Time.AsTime().UnixNano() }

// splitAfter cuts a chunk before its first line that is later than limit. rest is nil if there is none.
func splitAfter(chunk *pb.LogChunk, limit int64) (due, rest *pb.LogChunk) {
	n := slices.IndexFunc(chunk.Spans, func(span *pb.LogSpan) bool { return timeOf(span) > limit })
	if n <= 0 {
		return chunk, nil
	}

	size := 0
	for _, span := range chunk.Spans[:n] {
		size += int(span.Size)
	}
	if size > len(chunk.Data) || chunk.Cursor == nil { // No node's mistake may end a leader.
		return chunk, nil
	}
	due = &pb.LogChunk{Cursor: proto.CloneOf(chunk.Cursor), Data: chunk.Data[:size], Spans: chunk.Spans[:n], Gap: chunk.Gap}
	due.Cursor.Offset = chunk.Spans[n-1].Offset
	return due, &pb.LogChunk{Cursor: chunk.Cursor, Data: chunk.Data[size:], Spans: chunk.Spans[n:]}
}
