package tasklog

import (
	"bytes"
	"errors"
	"io"
	"io/fs"
	"os"
	"slices"

	"muster/pb"
)

// Reader reads one stream in order, across rotations.
type Reader struct {
	dir    string
	stream Stream
	number uint32   // of the file that is being read
	offset int64    // in that file
	file   *os.File // kept open, so that it can be read to its end after it is rotated away
	gap    bool     // output was rotated away unread, which the next chunk must say
	ended  bool     // a final read has reached the end, and has looked at the tally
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
	buf := NewBuffer()
	newlines := lines + 1 // The last n lines follow the newline that is n+1 from the end.
	for _, number := range slices.Backward(files) {
		file, err := openFile(stream.path(dir, number), os.O_RDONLY)
		if err != nil {
			break
		}
		r.number = number
		r.offset, newlines = scanBackward(file, newlines, buf)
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

// NewBuffer returns a buffer for Next.
func NewBuffer() []byte { return make([]byte, maxLineSize) }

// Next returns the next whole lines, or nil at the end. files are the numbers of
// the stream's files, listed before the call. With final, a last line that has
// no end yet is returned too, and then the notice of any output that was dropped
// after it. The chunk's data is valid until buf is used again.
func (r *Reader) Next(files []uint32, final bool, buf []byte) (*pb.LogChunk, error) {
	for {
		// Once a later file exists, this one will not grow.
		next, _ := slices.BinarySearch(files, r.number+1)
		complete := next < len(files)

		n, err := r.read(buf)
		missing := errors.Is(err, fs.ErrNotExist)
		if err != nil && !missing {
			return nil, err
		}

		// Half a line is held back, unless it fills the buffer or its end will never come.
		data := buf[:n]
		lastNewline := bytes.LastIndexByte(data, '\n')
		waitForLineEnd := n < len(buf) && !complete && !final
		if final && !complete && n < len(buf) && lastNewline < 0 {
			return r.consumeEnd(data), nil
		}
		if lastNewline >= 0 || waitForLineEnd {
			data = data[:lastNewline+1]
		}
		if len(data) > 0 {
			return r.consume(data), nil
		}
		if !complete {
			return nil, nil
		}

		if missing || files[next] != r.number+1 {
			r.gap = true
		}
		r.Close()
		r.number = files[next]
		r.offset = 0
	}
}

// consume moves the reader past data, and returns it as a chunk.
func (r *Reader) consume(data []byte) *pb.LogChunk {
	r.offset += int64(len(data))
	chunk := &pb.LogChunk{
		Cursor: &pb.LogCursor{Task: r.stream.Task, Stream: r.stream.Kind, File: r.number, Offset: uint32(r.offset)},
		Data:   data,
		Gap:    r.gap,
	}
	r.gap = false
	return chunk
}

// consumeEnd is consume for what follows the stream's last whole line. It returns nil if there is nothing to show.
func (r *Reader) consumeEnd(data []byte) *pb.LogChunk {
	shown := data
	if !r.ended {
		r.ended = true
		shown = r.stream.appendTally(r.dir, data)
	}
	if len(shown) == 0 {
		return nil
	}
	chunk := r.consume(data)
	chunk.Data = shown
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
	if r.file != nil {
		r.file.Close()
		r.file = nil
	}
}
