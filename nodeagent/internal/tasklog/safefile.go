package tasklog

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"
)

// Tasks can write to the directory of the logs, and to the one above it. So a
// task could put a link, a FIFO or a device in place of the directory or of a
// log. The functions here follow no such link, and open only regular files.

var errNotALog = errors.New("something else has been put in place of the log")

func openDir(dir string) (*os.File, error) {
	return os.OpenFile(dir, os.O_RDONLY|unix.O_DIRECTORY|unix.O_NOFOLLOW, 0)
}

// openFile opens a regular file that has no other hard link. With O_CREATE, it first removes anything else of that name.
func openFile(path string, flags int) (*os.File, error) {
	dir, err := openDir(filepath.Dir(path))
	if err != nil {
		return nil, err
	}
	defer dir.Close()
	dirFD := int(dir.Fd())
	name := filepath.Base(path)

	var stat unix.Stat_t
	if err := unix.Fstatat(dirFD, name, &stat, unix.AT_SYMLINK_NOFOLLOW); err == nil && !isPlainFile(&stat) {
		if flags&os.O_CREATE == 0 {
			return nil, &fs.PathError{Op: "open", Path: path, Err: errNotALog}
		}
		_ = unix.Unlinkat(dirFD, name, 0)
	}

	// The file may have been swapped since that check. So the open must not block, and what it opened is checked again.
	fd, err := unix.Openat(dirFD, name, flags|unix.O_NOFOLLOW|unix.O_NONBLOCK|unix.O_NOCTTY|unix.O_CLOEXEC, 0o644)
	if err != nil {
		return nil, &fs.PathError{Op: "open", Path: path, Err: err}
	}
	if err := unix.Fstat(fd, &stat); err != nil || !isPlainFile(&stat) {
		unix.Close(fd)
		return nil, &fs.PathError{Op: "open", Path: path, Err: errNotALog}
	}
	_ = unix.SetNonblock(fd, false)
	return os.NewFile(uintptr(fd), path), nil
}

func isPlainFile(stat *unix.Stat_t) bool {
	return stat.Mode&unix.S_IFMT == unix.S_IFREG && stat.Nlink <= 1
}

func removeFile(path string) {
	if dir, err := openDir(filepath.Dir(path)); err == nil {
		_ = unix.Unlinkat(int(dir.Fd()), filepath.Base(path), 0)
		dir.Close()
	}
}

// readDir returns nothing if there is no directory, as for a task that has written nothing.
func readDir(path string) []fs.DirEntry {
	dir, err := openDir(path)
	if err != nil {
		return nil
	}
	defer dir.Close()
	entries, _ := dir.ReadDir(-1)
	return entries
}
