package tasklog

import (
	"bytes"
	"os"
	"time"
)

// Writer appends to one stream. It never fails, because a task must not block
// on its output: what the disk will not take is dropped, and the log says so.
type Writer struct {
	dir      string
	stream   Stream
	maxFiles uint32
	maxSize  int64 // of each file, in bytes

	file    *os.File   // the stream's last file, which the first write opens
	number  uint32     // of file
	size    int64      // of file
	midLine bool       // file ends in an unfinished line
	dropped int        // bytes that were lost, and that the log does not mention yet
	tallied int        // what the stream's tally says
	marks   markWriter // of file
	at      time.Time  // of the output that was appended last
	resumed bool       // the tally of an earlier writer has been taken over
}

// NewWriter returns a writer that continues where the stream's files end.
func NewWriter(dir string, stream Stream, maxFiles uint32, maxSize int64) *Writer {
	return &Writer{dir: dir, stream: stream, maxFiles: maxFiles, maxSize: maxSize}
}

// Append adds output that the task has just written.
func (w *Writer) Append(p []byte) { w.AppendAt(p, time.Now()) }

// AppendAt adds output that was written at that time. If earlier output was dropped, a notice of that comes first.
func (w *Writer) AppendAt(p []byte, at time.Time) {
	if len(p) == 0 && w.dropped == 0 {
		return
	}
	w.at = at
	if !w.resumed {
		w.resumed = true
		w.tallied = w.stream.readTally(w.dir)
		w.dropped += w.tallied
	}
	defer w.updateTally()

	if w.dropped > 0 {
		_ = w.ensureOpen() // This finds out whether the last line is unfinished. If it fails, so does the write.
		if unwritten := w.write(droppedNotice(w.dropped, w.midLine)); unwritten > 0 {
			w.dropped += len(p)
			return
		}
	}
	w.dropped = w.write(p)
}

// updateTally makes the tally say what the log does not. If that fails, the next Append tries again.
func (w *Writer) updateTally() {
	if w.tallied == w.dropped {
		return
	}
	if err := w.stream.writeTally(w.dir, w.dropped); err == nil {
		w.tallied = w.dropped
	}
}

// NoteDropped counts output that was lost before it reached the writer. The next Append says so.
func (w *Writer) NoteDropped(bytes int) { w.dropped += bytes }

// write writes p, rotating as needed, and returns how many bytes it could not write.
func (w *Writer) write(p []byte) (unwritten int) {
	for len(p) > 0 {
		if err := w.ensureOpen(); err != nil {
			break
		}
		fitting := w.fittingLen(p)
		if fitting == 0 {
			if err := w.open(w.number + 1); err != nil {
				break
			}
			continue
		}

		w.marks.add(w.size, w.at)
		n, err := w.file.Write(p[:fitting])
		if n > 0 {
			w.size += int64(n)
			w.midLine = p[n-1] != '\n'
			p = p[n:]
		}
		if err != nil {
			break
		}
	}
	return len(p)
}

// fittingLen returns how many bytes of p belong in the current file. Zero means that it is time to rotate.
func (w *Writer) fittingLen(p []byte) int {
	room := int(max(0, w.maxSize-w.size))
	if w.marks.size >= max(w.maxSize, marksPerRead*markSize) {
		room = 0 // The lines are so short that their times take more than they do.
	}
	if len(p) <= room {
		return len(p)
	}
	if end := bytes.LastIndexByte(p[:room], '\n'); end >= 0 {
		return end + 1
	}
	if !w.midLine && w.size > 0 {
		return 0
	}

	// The line has begun in this file, or would fit in no file. So the file overruns its size to end it.
	roomWithOverrun := int(max(0, w.maxSize+maxLineSize-w.size))
	p = p[:min(len(p), roomWithOverrun)]
	if end := bytes.IndexByte(p, '\n'); end >= 0 {
		return end + 1
	}
	return len(p)
}

// ensureOpen opens the stream's last file, unless a file is open.
func (w *Writer) ensureOpen() error {
	if w.file != nil {
		return nil
	}
	if numbers := List(w.dir)[w.stream]; len(numbers) > 0 {
		return w.open(numbers[len(numbers)-1])
	}
	return w.open(0)
}

// open makes the file with that number the current one, and removes the one that this puts beyond maxFiles.
func (w *Writer) open(number uint32) error {
	// The old file goes first, as that may free the disk space for the new one.
	if number >= w.maxFiles {
		removeFile(w.stream.path(w.dir, number-w.maxFiles))
		removeFile(w.stream.timesPath(w.dir, number-w.maxFiles))
	}
	file, err := openFile(w.stream.path(w.dir, number), os.O_RDWR|os.O_CREATE|os.O_APPEND)
	if err != nil {
		return err
	}
	w.Suspend()

	w.file = file
	w.marks = markWriter{path: w.stream.timesPath(w.dir, number)}
	w.number = number
	w.size, w.midLine = inspectEnd(file)
	return nil
}

// inspectEnd returns a file's size, and whether it ends in an unfinished line.
func inspectEnd(file *os.File) (size int64, midLine bool) {
	info, err := file.Stat()
	if err != nil || info.Size() == 0 {
		return 0, false
	}
	var last [1]byte
	_, err = file.ReadAt(last[:], info.Size()-1)
	return info.Size(), err == nil && last[0] != '\n'
}

// Position is a place in a stream.
type Position struct {
	File   uint32
	Offset int64
}

// Position returns where the stream ends.
func (w *Writer) Position() Position {
	_ = w.ensureOpen() // If this fails, the next write tries again.
	return Position{File: w.number, Offset: w.size}
}

// BytesSince returns how many bytes follow a position, in the files that are still there.
func (w *Writer) BytesSince(p Position) (n int64) {
	for _, number := range List(w.dir)[w.stream] {
		info, err := os.Lstat(w.stream.path(w.dir, number))
		if err != nil {
			continue
		}
		switch {
		case number == p.File:
			n += max(0, info.Size()-p.Offset)
		case number > p.File:
			n += info.Size()
		}
	}
	return n
}

// Suspend closes the file as it is, even in the middle of a line, for a later writer to continue.
func (w *Writer) Suspend() {
	if w.file != nil {
		w.file.Close()
	}
	w.marks.close()
}

// Close writes the notice of any output that was dropped last. It also ends the
// last line, so that the task's next attempt begins on a line of its own.
func (w *Writer) Close() {
	w.Append(nil)
	if w.midLine && w.dropped == 0 {
		w.at = time.Now()
		w.write([]byte{'\n'})
	}
	w.Suspend()
}
