package tasklog

import (
	"bytes"
	"io"
	"maps"
	"os"
	"slices"
	"strings"
)

// Tail returns the end of every stream in dir, as valid UTF-8 of about limit
// bytes in all. Each task's standard error follows its standard output.
func Tail(dir string, limit int) string {
	streams := List(dir)
	var tail strings.Builder
	for _, s := range slices.SortedFunc(maps.Keys(streams), Stream.Compare) {
		tail.Write(s.appendTally(dir, streamTail(dir, s, streams[s], limit/len(streams))))
	}
	return strings.ToValidUTF8(tail.String(), "?")
}

// streamTail returns about the last limit bytes of a stream. If it must cut, it begins with a whole line where there is one.
func streamTail(dir string, s Stream, files []uint32, limit int) []byte {
	// One byte more than the limit shows whether anything is cut, and whether the cut is between lines.
	var tail []byte
	for _, number := range slices.Backward(files) {
		tail = append(lastBytes(s.path(dir, number), limit+1-len(tail)), tail...)
		if len(tail) <= limit {
			continue
		}
		if _, wholeLines, _ := bytes.Cut(tail, []byte{'\n'}); len(wholeLines) > 0 {
			return wholeLines
		}
		break
	}
	return tail
}

// lastBytes returns the last n bytes of a file, or as many as can be read.
func lastBytes(path string, n int) []byte {
	file, err := openFile(path, os.O_RDONLY)
	if err != nil {
		return nil
	}
	defer file.Close()
	size, _ := file.Seek(0, io.SeekEnd)
	end := make([]byte, min(size, int64(n)))
	n, _ = file.ReadAt(end, size-int64(len(end)))
	return end[:n]
}
