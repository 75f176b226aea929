package tasklog

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"
)

// Tasks can write to the directory of the logs, and to the one above it. So
// neither it nor a file in it is trusted to be what its name says.

var errNotALog = errors.New("something else has been put in place of the log")

func openDir(dir string) (*os.File, error) {
	return os.OpenFile(dir, os.O_RDONLY|unix.O_DIRECTORY|unix.O_NOFOLLOW, 0)
}

// openFile opens a plain file that has no other name.
func openFile(path string, flags int) (*os.File, error) {
	dir, err := openDir(filepath.Dir(path))
	if err != nil {
		return nil, err
	}
	defer dir.Close()
	name := filepath.Base(path)
	var stat unix.Stat_t
	plain := func() bool { return stat.Mode&unix.S_IFMT == unix.S_IFREG && stat.Nlink <= 1 }
	if unix.Fstatat(int(dir.Fd()), name, &stat, unix.AT_SYMLINK_NOFOLLOW) == nil && !plain() {
		if flags&os.O_CREATE == 0 {
			return nil, &fs.PathError{Op: "open", Path: path, Err: errNotALog}
		}
		_ = unix.Unlinkat(int(dir.Fd()), name, 0)
	}
	fd, err := unix.Openat(int(dir.Fd()), name, flags|unix.O_NOFOLLOW|unix.O_NONBLOCK|unix.O_NOCTTY|unix.O_CLOEXEC, 0o644)
	if err == nil && (unix.Fstat(fd, &stat) != nil || !plain()) {
		unix.Close(fd)
		err = errNotALog
	}
	if err != nil {
		return nil, &fs.PathError{Op: "open", Path: path, Err: err}
	}
	_ = unix.SetNonblock(fd, false)
	return os.NewFile(uintptr(fd), path), nil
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
