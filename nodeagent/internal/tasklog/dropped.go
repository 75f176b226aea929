package tasklog

import (
	"fmt"
	"os"
	"path/filepath"
)

// A full disk has no room for the notice that output was dropped, and may have none before the writer ends.
// Until the notice is written, the count is therefore kept in a tally: a hidden file that is one hole of
// that size, and so takes no block. Readers show it at the end of the stream, and a later writer takes it over.

func (s Stream) tallyPath(dir string) string {
	return filepath.Join(dir, fmt.Sprintf(".%s.%s.dropped", s.Task, s.Kind))
}

// readTally returns how many bytes were dropped after the end of the stream's files.
func (s Stream) readTally(dir string) int {
	file, err := openFile(s.tallyPath(dir), os.O_RDONLY)
	if err != nil {
		return 0
	}
	defer file.Close()
	size, _ := inspectEnd(file)
	return int(size)
}

// writeTally sets the count. A count of zero has no file.
func (s Stream) writeTally(dir string, dropped int) error {
	if dropped == 0 {
		removeFile(s.tallyPath(dir))
		return nil
	}
	file, err := openFile(s.tallyPath(dir), os.O_WRONLY|os.O_CREATE)
	if err != nil {
		return err
	}
	defer file.Close()
	return file.Truncate(int64(dropped))
}

// droppedNotice returns the line that stands for dropped output. With midLine, it first ends the line before it.
func droppedNotice(dropped int, midLine bool) []byte {
	var notice []byte
	if midLine {
		notice = append(notice, '\n')
	}
	return fmt.Appendf(notice, "[muster: %d bytes of output were dropped, because the log could not be written]\n", dropped)
}

// appendTally adds the notice of the stream's tally, if it has one, to the text with which its files end.
func (s Stream) appendTally(dir string, end []byte) []byte {
	dropped := s.readTally(dir)
	if dropped == 0 {
		return end
	}
	midLine := len(end) > 0 && end[len(end)-1] != '\n'
	return append(end, droppedNotice(dropped, midLine)...)
}
