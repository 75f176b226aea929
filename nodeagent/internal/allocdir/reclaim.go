package allocdir

import (
	"errors"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"syscall"
)

// MayHoldData reports whether anything is in the directories that MoveDataFrom would take over.
func (d Dir) MayHoldData() bool {
	root, err := os.OpenRoot(string(d))
	if err != nil {
		return !errors.Is(err, fs.ErrNotExist)
	}
	defer root.Close()
	entries, err := fs.ReadDir(root.FS(), ".")
	if err != nil {
		return true
	}

	for _, entry := range entries {
		if entry.IsDir() && !isEmpty(root, filepath.Join(entry.Name(), dataIn(entry.Name()))) {
			return true
		}
	}
	return false
}

// isEmpty reports whether a path is known to be absent, or to be a directory with nothing in it.
func isEmpty(root *os.Root, path string) bool {
	dir, err := root.OpenFile(path, os.O_RDONLY|syscall.O_DIRECTORY, 0)
	if err != nil {
		return errors.Is(err, fs.ErrNotExist)
	}
	defer dir.Close()
	_, err = dir.Readdirnames(1)
	return errors.Is(err, io.EOF)
}
