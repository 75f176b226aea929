package tasklog

import (
	"os"
	"time"
)

// Note adds a remark of Muster's own, on a line by itself. It has the time of the output before it, as more may be about to be copied.
func (w *Writer) Note(text string) {
	_ = w.ensureOpen() // This finds out whether the last line is unfinished. If it fails, so does the write.
	line := "[muster: " + text + "]\n"
	if w.midLine {
		line = "\n" + line
	}
	w.AppendAt([]byte(line), w.lastTime())
}

// lastTime returns the time of the stream's last output, or the present if that is not known.
func (w *Writer) lastTime() time.Time {
	if !w.at.IsZero() {
		return w.at
	}
	if file, err := openFile(w.marks.path, os.O_RDONLY); err == nil {
		defer file.Close()
		if n, last := findMark(file, w.size); n > 0 {
			return time.UnixMilli(last.millis)
		}
	}
	return time.Now()
}

// Before reports whether p is an earlier place than other.
func (p Position) Before(other Position) bool {
	if p.File != other.File {
		return p.File < other.File
	}
	return p.Offset < other.Offset
}
