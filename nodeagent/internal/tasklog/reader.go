package tasklog

import (
	"bytes"
	"context"
	"errors"
	"io"
	"io/fs"
	"os"
	"slices"
	"sync"
	"time"

	"muster/internal/job/logline"
	"muster/pb"
)

// Reader reads one stream in order, across rotations.
type Reader struct {
	// Filter says which lines Next returns.
	Filter logline.Filter

	dir      string
	stream   Stream
	number   uint32      // of the file that is being read
	offset   int64       // in that file
	file     *os.File    // kept open, so that it can be read to its end after it is rotated away
	marks    *markReader // of file; nil while the reader is at the end
	lineTime time.Time   // that of the line whose first piece has been read; else zero
	gap      bool        // output was rotated away unread, which the next chunk must say
	ended    bool        // a final read has reached the end, and has looked at the tally
}

// NewReader returns a reader at a position in the stream. Zero is the stream's
// very start, so if that has been rotated away, the first chunk has a gap.
func NewReader(dir string, stream Stream, file, offset uint32) *Reader {
	return &Reader{dir: dir, stream: stream, number: file, offset: int64(offset)}
}

// NewTailReader returns a reader that starts that many lines before the end of
// the stream. files are the numbers of the stream's files, as List returns them.
func NewTailReader(dir string, stream Stream, files []uint32, lines int) *Reader {
	r := &Reader{dir: dir, stream: stream}
	buf := buffers.Get().(*[maxLineSize]byte)
	defer buffers.Put(buf)
	newlines := lines + 1 // The last n lines follow the newline that is n+1 from the end.
	for _, number := range slices.Backward(files) {
		file, err := openFile(stream.path(dir, number), os.O_RDONLY)
		if err != nil {
			break
		}
		r.number = number
		r.offset, newlines = scanBackward(file, newlines, buf[:])
		file.Close()
		if newlines == 0 {
			break
		}
	}
	return r
}

// scanBackward returns the offset just after the newline that is that many from the
// end of file. If the file has too few, it returns zero and how many are still to be found.
func scanBackward(file *os.File, newlines int, buf []byte) (offset int64, missing int) {
	offset, _ = file.Seek(0, io.SeekEnd)
	for offset > 0 && newlines > 0 {
		block := buf[:min(offset, int64(len(buf)))]
		offset -= int64(len(block))
		n, _ := file.ReadAt(block, offset)
		block = block[:n]

		for {
			i := bytes.LastIndexByte(block, '\n')
			if i < 0 {
				break
			}
			newlines--
			if newlines == 0 {
				return offset + int64(i) + 1, 0
			}
			block = block[:i]
		}
	}
	return offset, newlines
}

// buffers are borrowed for one call at a time, so that a reader that waits holds none.
var buffers = sync.Pool{New: func() any { return new([maxLineSize]byte) }}

// minReadSize is the least that a reader takes from a file at once.
const minReadSize = 4 << 10

// Next returns the next whole lines that the filter allows, or nil at the end. They have about size bytes at most,
// or are a piece of a line that is too long. files are the numbers of the stream's files, listed before the call. With
// final, a last line that has no end yet is returned too, and then the notice of any output that was dropped after it.
func (r *Reader) Next(ctx context.Context, files []uint32, final bool, size int) (*pb.LogChunk, error) {
	buf := buffers.Get().(*[maxLineSize]byte)
	defer buffers.Put(buf)
	size = min(max(size, minReadSize), maxLineSize)

	for ctx.Err() == nil { // A search may go far before it finds a line.
		text, inFile, err := r.peek(files, final, buf[:], size)
		if err != nil || len(text) == 0 {
			r.marks.close()
			r.marks = nil
			return nil, err
		}
		if chunk := r.consume(text, inFile); len(chunk.Data) > 0 || chunk.Gap {
			return chunk, nil
		}
	}
	return nil, ctx.Err()
}

// peek returns the text at the reader's position, and how much of that is in the
// file. The text is empty at the end. It moves on to the next file as that needs.
func (r *Reader) peek(files []uint32, final bool, buf []byte, size int) (text []byte, inFile int, err error) {
	for {
		// Once a later file exists, this one will not grow.
		next, _ := slices.BinarySearch(files, r.number+1)
		complete := next < len(files)

		n, err := r.read(buf[:size])
		if n == size && bytes.IndexByte(buf[:n], '\n') < 0 {
			n, err = r.read(buf)
		}
		missing := errors.Is(err, fs.ErrNotExist)
		if err != nil && !missing {
			return nil, 0, err
		}

		// Half a line is held back, unless it fills the buffer or its end will never come.
		data := buf[:n]
		lastNewline := bytes.LastIndexByte(data, '\n')
		waitForLineEnd := n < len(buf) && !complete && !final
		if final && !complete && n < len(buf) && lastNewline < 0 && !r.ended {
			r.ended = true
			return r.stream.appendTally(r.dir, data), n, nil
		}
		if lastNewline >= 0 || waitForLineEnd {
			data = data[:lastNewline+1]
		}
		if len(data) > 0 || !complete {
			return data, len(data), nil
		}

		if missing || files[next] != r.number+1 {
			r.gap = true
			r.lineTime = time.Time{}
		}
		r.Close()
		r.number = files[next]
		r.offset = 0
	}
}

// consume moves the reader past text, and returns the lines of it that the filter allows.
func (r *Reader) consume(text []byte, inFile int) *pb.LogChunk {
	start := r.offset
	r.offset += int64(inFile)
	if r.marks == nil {
		r.marks = openMarks(r.stream.timesPath(r.dir, r.number), r.file, start)
	}
	// lineAt returns the time of the line that begins at an index of text, and where the lines of that time end.
	lineAt := func(i int) (at time.Time, end int) {
		at, next := r.marks.timeAt(start + int64(i))
		if i == 0 && !r.lineTime.IsZero() {
			at, next = r.lineTime, start+1
		}
		last := int(min(next-start, int64(len(text)))) - 1
		restOfLine, _, _ := bytes.Cut(text[last:], []byte{'\n'})
		return at, min(last+len(restOfLine)+1, len(text))
	}

	first, _ := lineAt(0)
	chunk := &pb.LogChunk{
		Cursor: &pb.LogCursor{Task: r.stream.Task, Stream: r.stream.Kind, File: r.number, Offset: uint32(r.offset)},
		Gap:    r.gap && !first.Before(r.Filter.Since),
	}
	for from, to := range r.Filter.Matches(text) {
		for from < to {
			at, end := lineAt(from)
			end = min(end, to)
			if r.Filter.Covers(at) {
				chunk.AppendLines(text[from:end], at, uint32(min(start+int64(end), r.offset)))
			}
			from = end
		}
	}

	r.gap = false
	r.lineTime = time.Time{}
	if !bytes.HasSuffix(text, []byte{'\n'}) {
		r.lineTime = first // Such text is one piece of one line.
	}
	return chunk
}

// read fills buf from the reader's position, without moving it. The end of the file is no error.
func (r *Reader) read(buf []byte) (int, error) {
	if r.file == nil {
		file, err := openFile(r.stream.path(r.dir, r.number), os.O_RDONLY)
		if err != nil {
			return 0, err
		}
		r.file = file
	}
	n, err := r.file.ReadAt(buf, r.offset)
	if errors.Is(err, io.EOF) {
		return n, nil
	}
	return n, err
}

// Close releases the reader's file.
func (r *Reader) Close() {
	r.marks.close()
	r.marks = nil
	if r.file != nil {
		r.file.Close()
		r.file = nil
	}
}
