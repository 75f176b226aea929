package allocdir

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"github.com/google/renameio/v2"
	"golang.org/x/sys/unix"
)

// Open returns the directory that a path from a job file is in, and the path's name there.
func (d TaskDir) Open(path string) (*os.Root, string, error) {
	dir, name := d.Split(path)
	if !filepath.IsLocal(name) {
		return nil, "", fmt.Errorf("the path %s leads out of the task's directory", path)
	}
	root, err := os.OpenRoot(dir)
	return root, name, err
}

// Exists reports whether there is anything at a path.
func (d TaskDir) Exists(path string) bool { return d.Stat(path) != nil }

// Size returns the size of the file at a path, or zero if there is none.
func (d TaskDir) Size(path string) int64 {
	if info := d.Stat(path); info != nil {
		return info.Size()
	}
	return 0
}

// Stat describes what is at a path. It returns nil if that is nothing, or a link that leads out.
func (d TaskDir) Stat(path string) fs.FileInfo {
	root, name, err := d.Open(path)
	if err != nil {
		return nil
	}
	defer root.Close()

	info, err := root.Stat(name)
	if err != nil {
		return nil
	}
	return info
}

// MakeExecutable lets whoever may read a regular file run it. It refuses a
// file with another hard link, since that may be one of the host's.
func (d TaskDir) MakeExecutable(path string) error {
	file, err := d.OpenRegular(path, os.O_RDONLY)
	if err != nil {
		return err
	}
	defer file.Close()

	var stat unix.Stat_t
	if err := unix.Fstat(int(file.Fd()), &stat); err != nil {
		return err
	}
	if stat.Nlink != 1 || stat.Mode&unix.S_IFMT != unix.S_IFREG {
		return fmt.Errorf("%s is not a file of the task's own", path)
	}
	mode := fs.FileMode(stat.Mode).Perm()
	return file.Chmod(mode | mode&0o444>>2)
}

// OpenRegular opens an existing regular file. It neither waits on a pipe nor opens
// a device that a task has left in the file's place.
func (d TaskDir) OpenRegular(path string, flag int) (*os.File, error) {
	root, name, err := d.Open(path)
	if err != nil {
		return nil, err
	}
	defer root.Close()

	info, err := root.Stat(name)
	if err != nil {
		return nil, err
	}
	if !info.Mode().IsRegular() {
		return nil, fmt.Errorf("%s is not a regular file", name)
	}
	return root.OpenFile(name, flag|unix.O_NONBLOCK, 0)
}

// ReadFile returns the content of a regular file that has at most limit bytes.
func (d TaskDir) ReadFile(path string, limit int64) (string, error) {
	file, err := d.OpenRegular(path, os.O_RDONLY)
	if errors.Is(err, fs.ErrNotExist) {
		return "", fmt.Errorf("there is no file %s in the task's directory", path)
	}
	if err != nil {
		return "", err
	}
	defer file.Close()

	content, err := io.ReadAll(io.LimitReader(file, limit+1))
	if int64(len(content)) > limit {
		return "", fmt.Errorf("%s is larger than the limit of %d MiB", path, limit>>20)
	}
	return string(content), err
}

// WriteLocal writes a file in the task's local directory, in the place of whatever has its name.
func (d TaskDir) WriteLocal(name string, content []byte) error {
	root, err := os.OpenRoot(d.Own)
	if err != nil {
		return err
	}
	defer root.Close()

	path := filepath.Join(Local, name)
	if err := errors.Join(root.MkdirAll(filepath.Dir(path), 0o755), root.RemoveAll(path)); err != nil {
		return err
	}
	file, err := root.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o644)
	if err != nil {
		return err
	}
	_, err = file.Write(content)
	return errors.Join(err, file.Close())
}

// ErrIsDir is returned for a path at which a file was wanted and a directory found.
var ErrIsDir = errors.New("it is a directory")

// Replace creates or replaces a file atomically, and makes the directories that lead
// to it. fill is given the new file with mode 0600, and must not close it. A link
// at the path is itself replaced, and is not followed. It returns once the file is on disk.
func (d TaskDir) Replace(path string, fill func(*os.File) error) error {
	root, name, err := d.Open(path)
	if err != nil {
		return err
	}
	defer root.Close()

	if err := root.MkdirAll(filepath.Dir(name), 0o755); err != nil {
		return err
	}
	// renameio puts its temporary file at the top of the root that it is given.
	// That must be the file's own directory, or a secret would pass through a less private one.
	parent, err := root.OpenRoot(filepath.Dir(name))
	if err != nil {
		return err
	}
	defer parent.Close()

	err = replaceIn(parent, filepath.Base(name), fill)
	if err == nil {
		return d.syncParents(root, name)
	}
	if info, _ := root.Lstat(name); info != nil && info.IsDir() {
		return ErrIsDir
	}
	return err
}

// replaceIn replaces a file that is directly in dir. It syncs the file, and leaves dir to the caller.
func replaceIn(dir *os.Root, name string, fill func(*os.File) error) error {
	removeAbandoned(dir, name)
	pending, err := renameio.NewPendingFile(name, renameio.WithRoot(dir))
	if err != nil {
		return err
	}

	err = fill(pending.File)
	if err == nil {
		err = pending.CloseAtomicallyReplace()
	}
	if err != nil {
		_ = pending.Cleanup() // the first error says more
	}
	return err
}

// removeAbandoned removes the temporary files that an agent left by dying in the middle of a
// Replace, since they may hold secrets. renameio names one with a dot, the name and a random number.
func removeAbandoned(dir *os.Root, name string) {
	const fewestDigits = 12                 // of all but one in ten million such numbers, and of no file that a person names
	entries, _ := fs.ReadDir(dir.FS(), ".") // If this fails, the write will say why.
	for _, entry := range entries {
		number, named := strings.CutPrefix(entry.Name(), "."+name)
		if named && len(number) >= fewestDigits && strings.Trim(number, "0123456789") == "" {
			_ = dir.Remove(entry.Name())
		}
	}
}
