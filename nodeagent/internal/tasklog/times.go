package tasklog

import (
	"encoding/binary"
	"fmt"
	"math"
	"os"
	"path/filepath"
	"sort"
	"time"
)

// A log holds only what the task wrote, so that other programs can read it. The times are in a hidden
// file beside each of its files, as a sequence of marks. A line has the time of the last mark at or before its start.
//
// The writer adds a mark before the output that it is for, and at most one in a millisecond. A task
// can change the file, so a reader takes nothing in it on trust.

const (
	// markSize is that of an offset of 4 bytes and a Unix time in milliseconds of 8, both big-endian.
	markSize = 12
	// marksPerRead is how many a reader takes from the file at once.
	marksPerRead = 128
)

// mark says when the output from an offset on was written.
type mark struct {
	offset int64
	millis int64
}

func (m mark) encode() []byte {
	encoded := binary.BigEndian.AppendUint32(make([]byte, 0, markSize), uint32(m.offset))
	return binary.BigEndian.AppendUint64(encoded, uint64(m.millis))
}

func decodeMark(encoded []byte) mark {
	const lastMilli = math.MaxInt64 / int64(time.Millisecond) // A later time has no UnixNano.
	millis := int64(binary.BigEndian.Uint64(encoded[4:]))
	return mark{offset: int64(binary.BigEndian.Uint32(encoded)), millis: min(max(millis, 0), lastMilli)}
}

// timesPath returns the path of the marks of the stream's file with that number.
func (s Stream) timesPath(dir string, number uint32) string {
	return filepath.Join(dir, fmt.Sprintf(".%s.%s.%d.times", s.Task, s.Kind, number))
}

// findMark returns how many of a file's marks are at or before an offset, and the last of
// those. If there is none it returns the first mark, and if the file has none the zero mark.
func findMark(file *os.File, offset int64) (n int64, last mark) {
	markAt := func(i int) mark {
		var encoded [markSize]byte
		_, _ = file.ReadAt(encoded[:], int64(i)*markSize) // What cannot be read is zero.
		return decodeMark(encoded[:])
	}
	size, _ := inspectEnd(file)
	count := sort.Search(int(size/markSize), func(i int) bool { return markAt(i).offset > offset })
	return int64(count), markAt(max(count-1, 0))
}

// markWriter adds the marks of one file. If the disk will not take one, the lines keep the time before it.
type markWriter struct {
	path   string
	file   *os.File // nil until the first mark
	size   int64
	millis int64 // of the last mark
}

// add says that the output from offset on has that time. offset is the end of the log.
func (w *markWriter) add(offset int64, at time.Time) {
	if w.file == nil {
		file, err := openFile(w.path, os.O_RDWR|os.O_CREATE)
		if err != nil {
			return
		}
		// After a power cut there may be marks for output that is gone, or half a mark.
		n, _ := findMark(file, offset)
		w.file, w.size = file, n*markSize
		_ = file.Truncate(w.size)
	}

	m := mark{offset: offset, millis: at.UnixMilli()}
	if m.millis == w.millis {
		return
	}
	if _, err := w.file.WriteAt(m.encode(), w.size); err == nil {
		w.size += markSize
		w.millis = m.millis
	}
}

func (w *markWriter) close() {
	if w.file != nil {
		w.file.Close()
	}
}

// markReader follows the marks of one file, for offsets that only grow.
type markReader struct {
	file   *os.File // nil if there are no marks
	unread int64    // the offset in file of what follows ahead
	ahead  []byte   // marks that have been read, and not reached
	block  [marksPerRead * markSize]byte
	time   time.Time
}

// openMarks returns a reader for the lines of log from an offset on.
// Lines that an earlier release has written have no marks, and get the earliest time that is known after them.
func openMarks(path string, log *os.File, offset int64) *markReader {
	r := &markReader{}
	if file, err := openFile(path, os.O_RDONLY); err == nil {
		n, last := findMark(file, offset)
		r.file, r.unread, r.time = file, n*markSize, time.UnixMilli(last.millis)
		if last.millis != 0 {
			return r
		}
	}
	if info, err := log.Stat(); err == nil {
		r.time = info.ModTime().Truncate(time.Millisecond)
	}
	return r
}

// timeAt returns the time of the line that begins at an offset, and the offset of the next mark.
func (r *markReader) timeAt(offset int64) (at time.Time, next int64) {
	for {
		if len(r.ahead) == 0 && r.file != nil {
			n, _ := r.file.ReadAt(r.block[:], r.unread)
			r.ahead = r.block[:n-n%markSize]
			r.unread += int64(len(r.ahead))
		}
		if len(r.ahead) == 0 {
			return r.time, math.MaxInt64
		}
		m := decodeMark(r.ahead)
		if m.offset > offset {
			return r.time, m.offset
		}
		r.time = time.UnixMilli(m.millis)
		r.ahead = r.ahead[markSize:]
	}
}

func (r *markReader) close() {
	if r != nil && r.file != nil {
		r.file.Close()
	}
}
