package docker

import (
	"bufio"
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"math"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"sync"
	"syscall"
	"time"

	"github.com/docker/go-units"
	"github.com/moby/moby/api/types/container"
)

// This file reads the files of the engine's json-file logging driver. Each line of them is one message.
// The engine appends to NAME. When that is full, it renames NAME.1 to NAME.2 and NAME to NAME.1, and so on.

const jsonFileDriver = "json-file"

// recordStart begins each message. It cannot be part of a message's text, where quotes are escaped.
const recordStart = `{"log":"`

// rotation is how many files the engine keeps, and how large they get. It is zero if that is unknown, or it keeps all.
type rotation struct {
	files int
	size  int64
}

func rotationOf(config container.LogConfig) rotation {
	size, err := units.FromHumanSize(config.Config["max-size"])
	if config.Type != jsonFileDriver || err != nil {
		return rotation{}
	}
	files, _ := strconv.Atoi(config.Config["max-file"])
	return rotation{files: max(files, 1), size: size}
}

// canReadFiles reports whether the engine keeps a container's output in plain files that are open to the agent.
// An engine that keeps a single file may empty it in place, which a reader cannot tell from no change.
func canReadFiles(c container.InspectResponse, r rotation) bool {
	config := c.HostConfig.LogConfig
	compressed, _ := strconv.ParseBool(config.Config["compress"])
	if config.Type != jsonFileDriver || compressed || r.files == 1 || !filepath.IsAbs(c.LogPath) {
		return false
	}
	_, err := os.ReadDir(filepath.Dir(c.LogPath))
	return err == nil
}

// cursor is a place in the engine's files, whatever their names are by now. The zero cursor is their start.
type cursor struct {
	Inode  uint64
	Begun  int64 // the time of the file's first message, which tells it from a later file with the same inode
	Offset int64
}

// logFile is one of the engine's files. While it is open it can be read, even after the engine has removed it.
type logFile struct {
	*os.File
	inode  uint64
	offset int64 // how far it has been read
	// afterGap is set if the engine may have removed files between the one that is read before it and this one.
	afterGap bool
}

// logFiles reads a container's messages in order.
type logFiles struct {
	path     string // of the newest file
	rotation rotation

	cursor cursor // just after the last message that was read
	// reached goes with the zero cursor. It is the time up to which messages are not needed.
	reached int64
	// unfinished is set if the last read ended in the middle of a message.
	unfinished bool

	open []*logFile // the file that is being read, and after it the newer ones
}

// readers are borrowed for one read at a time, so that a quiet container holds none.
var readers = sync.Pool{New: func() any { return bufio.NewReaderSize(nil, 64<<10) }}

// read passes the messages after the cursor to visit, and calls gap where some are missing. A message's text is
// valid during the call. If visit returns false, that message stays unread and read returns.
func (f *logFiles) read(visit func(message) bool, gap func(reason string)) error {
	if len(f.open) == 0 {
		if err := f.seek(gap); err != nil || len(f.open) == 0 {
			return err
		}
	}
	for {
		// Only a file that already had a successor before it was read is certain to have been read to its end.
		if err := f.openSuccessors(); err != nil {
			return err
		}
		complete, err := f.readFirst(visit, gap)
		if err != nil || !complete || len(f.open) == 1 {
			return err
		}

		if f.unfinished {
			gap(gapDamaged)
		}
		f.open[0].Close()
		f.open = f.open[1:]
		if f.open[0].afterGap {
			gap(gapDiscarded)
		}
	}
}

// seek opens the cursor's file and those after it. If that file is gone, it opens all that are left.
func (f *logFiles) seek(gap func(string)) error {
	files, err := f.openAll()
	if err != nil {
		return err
	}
	f.open = files
	if f.cursor == (cursor{}) {
		mayHaveDiscarded := len(files) > 0 && len(files) == f.rotation.files
		if mayHaveDiscarded && files[0].begun() > f.reached {
			gap(gapDiscarded)
		}
		return nil
	}

	at := slices.IndexFunc(files, func(file *logFile) bool { return file.inode == f.cursor.Inode && file.begun() == f.cursor.Begun })
	if at < 0 {
		f.cursor = cursor{}
		gap(gapDiscarded)
		return nil
	}
	closeFiles(files[:at])
	f.open = files[at:]
	f.open[0].offset = f.cursor.Offset
	return nil
}

// openSuccessors opens the files that follow the one being read, unless some are open.
func (f *logFiles) openSuccessors() error {
	current := f.open[0]
	if len(f.open) > 1 || inodeAt(f.path) == current.inode {
		return nil
	}
	files, err := f.openAll()
	if err != nil || len(files) == 0 {
		return err
	}
	at := slices.IndexFunc(files, func(file *logFile) bool { return file.inode == current.inode })
	files[0].afterGap = at < 0
	closeFiles(files[:at+1])
	f.open = append(f.open, files[at+1:]...)
	return nil
}

// openAll opens the files that there are, and returns them with the oldest first.
//
// A rotation moves each file to a higher number, so going from low to high may meet one twice but
// misses none. If the newest has changed meanwhile there may have been several, and it starts again.
func (f *logFiles) openAll() ([]*logFile, error) {
	for {
		newest := inodeAt(f.path)
		var files []*logFile
		for number := range max(f.rotation.files, 1) {
			file, err := f.openNumber(number)
			switch {
			case errors.Is(err, fs.ErrNotExist):
			case err != nil:
				closeFiles(files)
				return nil, err
			case slices.ContainsFunc(files, func(other *logFile) bool { return other.inode == file.inode }):
				file.Close()
			default:
				files = append(files, file)
			}
		}
		if inodeAt(f.path) == newest {
			slices.Reverse(files)
			return files, nil
		}
		closeFiles(files)
	}
}

func (f *logFiles) openNumber(number int) (*logFile, error) {
	path := f.path
	if number > 0 {
		path = fmt.Sprint(path, ".", number)
	}
	file, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	info, err := file.Stat()
	if err != nil {
		return nil, errors.Join(err, file.Close())
	}
	return &logFile{File: file, inode: inodeOf(info)}, nil
}

// readFirst reads the first of the open files. It reports whether it got to the end.
func (f *logFiles) readFirst(visit func(message) bool, gap func(string)) (complete bool, err error) {
	file := f.open[0]
	lines := readers.Get().(*bufio.Reader)
	defer readers.Put(lines)
	lines.Reset(io.NewSectionReader(file, file.offset, math.MaxInt64))

	for {
		line, err := readLine(lines)
		if errors.Is(err, io.EOF) {
			f.unfinished = len(line) > 0
			return true, nil
		}
		if err != nil {
			return false, err
		}

		m, torn := lastMessage(line)
		if torn > 0 {
			f.advance(torn, 0)
			gap(gapDamaged)
		}
		if torn == len(line) {
			continue
		}
		if !visit(m) {
			return false, nil
		}
		f.advance(len(line)-torn, m.time)
	}
}

// advance moves the cursor past so many bytes, which are a message of that time, or damage if it is zero.
func (f *logFiles) advance(length int, at int64) {
	file := f.open[0]
	if file.offset == 0 {
		f.cursor = cursor{Inode: file.inode, Begun: at}
	}
	file.offset += int64(length)
	f.cursor.Offset = file.offset
}

// atBlockStart reports whether the next message may be the first thing in a block of the disk.
func (f *logFiles) atBlockStart() bool {
	return len(f.open) == 0 || f.open[0].offset%smallestBlock == 0
}

func (f *logFiles) close() {
	closeFiles(f.open)
	f.open = nil
}

func closeFiles(files []*logFile) {
	for _, file := range files {
		file.Close()
	}
}

// begun returns the time of the file's first message, or zero if it has none.
func (file *logFile) begun() int64 {
	line, _ := readLine(bufio.NewReader(io.NewSectionReader(file, 0, math.MaxInt64)))
	m, _ := parseMessage(line)
	return m.time
}

func inodeOf(info fs.FileInfo) uint64 { return info.Sys().(*syscall.Stat_t).Ino }

// inodeAt returns zero if there is no such file.
func inodeAt(path string) uint64 {
	info, err := os.Stat(path)
	if err != nil {
		return 0
	}
	return inodeOf(info)
}

// readLine is ReadBytes, without a copy for a line that fits the buffer.
func readLine(r *bufio.Reader) ([]byte, error) {
	line, err := r.ReadSlice('\n')
	if !errors.Is(err, bufio.ErrBufferFull) {
		return line, err
	}
	line = slices.Clone(line)
	rest, err := r.ReadBytes('\n')
	return append(line, rest...), err
}

// lastMessage returns the message that ends a line, and how many bytes before it are damaged. If there is none, all are.
// A full disk cuts a record short, and the engine goes on with a later one on the same line once it has room.
func lastMessage(line []byte) (m message, torn int) {
	for {
		if m, ok := parseMessage(line[torn:]); ok {
			return m, torn
		}
		next := bytes.Index(line[torn+1:], []byte(recordStart))
		if next < 0 {
			return message{}, len(line)
		}
		torn += 1 + next
	}
}

// parseMessage reads one line of the engine's files, which it may overwrite.
func parseMessage(line []byte) (message, bool) {
	if m, ok := parsePlainMessage(line); ok {
		return m, true
	}
	var entry struct {
		Log, Stream string
		Time        time.Time
	}
	if err := json.Unmarshal(line, &entry); err != nil || entry.Time.IsZero() {
		return message{}, false
	}
	return message{stderr: entry.Stream == "stderr", time: entry.Time.UnixNano(), text: []byte(entry.Log)}, true
}

// parsePlainMessage reads a whole line of output with nothing escaped in it. That is the form
// of the short lines that come fastest, with which a JSON decoder would not keep up.
func parsePlainMessage(line []byte) (message, bool) {
	rest, isEntry := bytes.CutPrefix(line, []byte(recordStart))
	end := bytes.IndexByte(rest, '\\')
	if !isEntry || end < 0 || bytes.IndexByte(rest[:end], '"') >= 0 {
		return message{}, false
	}
	text, rest := rest[:end+1], rest[end:]
	rest, stdout := bytes.CutPrefix(rest, []byte(`\n","stream":"stdout","time":"`))
	rest, stderr := bytes.CutPrefix(rest, []byte(`\n","stream":"stderr","time":"`))
	stamp, closed := bytes.CutSuffix(rest, []byte("\"}\n"))

	var at time.Time
	if stdout == stderr || !closed || at.UnmarshalText(stamp) != nil {
		return message{}, false
	}
	text[end] = '\n'
	return message{stderr: stderr, time: at.UnixNano(), text: text}, true
}
