package tasklog

import (
	"errors"
	"io/fs"
	"path/filepath"

	"golang.org/x/sys/unix"
)

// Move moves the files of every stream to another directory on the same disk. It leaves whatever else a task has put in from.
func Move(from, to string) error {
	dir, err := openDir(from)
	if err != nil {
		return err
	}
	defer dir.Close()

	var errs []error
	for s, numbers := range List(from) {
		paths := []string{s.tallyPath(to)}
		for _, number := range numbers {
			paths = append(paths, s.timesPath(to, number), s.path(to, number))
		}
		for _, path := range paths {
			var stat unix.Stat_t
			name := filepath.Base(path)
			if err := unix.Fstatat(int(dir.Fd()), name, &stat, unix.AT_SYMLINK_NOFOLLOW); err != nil || !isPlainFile(&stat) {
				continue
			}
			if err := unix.Renameat(int(dir.Fd()), name, unix.AT_FDCWD, path); err != nil {
				errs = append(errs, &fs.PathError{Op: "move", Path: path, Err: err})
			}
		}
	}
	return errors.Join(errs...)
}
