package allocdir

import (
	"errors"
	"io"
	"io/fs"
	"os"
	"path"
	"path/filepath"

	"golang.org/x/sys/unix"

	"muster/internal/base/durable"
)

// maxSyncedFiles is how many files and directories are synced one by one. Each costs a
// flush of the device, so for a larger tree one sync of the whole file system is cheaper,
// although that also waits for what other tasks have written.
const maxSyncedFiles = 64

// Sync puts the file or the tree at a path on disk, with the directories that lead to it.
func (d TaskDir) Sync(path string) error {
	root, name, err := d.Open(path)
	if err != nil {
		return err
	}
	defer root.Close()

	if err := syncTree(root, name, d.Logs()); err != nil {
		return err
	}
	return d.syncParents(root, name)
}

// SyncAll puts all that is in the task's directories on disk, except for the logs.
func (d TaskDir) SyncAll() error { return errors.Join(d.Sync("."), d.Sync(Shared)) }

// SyncVolume puts a file of the host on disk, or what is in a directory. A socket, a pipe or a device is left alone.
func SyncVolume(path string) error {
	info, err := os.Stat(path)
	switch {
	case err != nil:
		return err
	case info.IsDir():
		return syncIn(path, ".")
	case info.Mode().IsRegular():
		path, err = filepath.EvalSymlinks(path)
		if err != nil {
			return err
		}
		return syncIn(filepath.Dir(path), filepath.Base(path))
	default:
		return nil
	}
}

// syncIn syncs the file or the tree with that name in a directory of the host.
func syncIn(dir, name string) error {
	root, err := os.OpenRoot(dir)
	if err != nil {
		return err
	}
	defer root.Close()
	return syncTree(root, name, "")
}

// syncParents syncs each directory from the one that holds name up to the node's data directory.
func (d TaskDir) syncParents(root *os.Root, name string) error {
	for name != "." {
		name = path.Dir(name)
		if err := syncFile(root, name); err != nil {
			return syncFilesystem(root)
		}
	}
	alloc := filepath.Dir(d.Own)
	allocs := filepath.Dir(alloc)
	return errors.Join(durable.SyncDir(alloc), durable.SyncDir(allocs), durable.SyncDir(filepath.Dir(allocs)))
}

// syncTree syncs the regular files and directories at and below top, but not the directory whose full path is skip.
func syncTree(root *os.Root, top, skip string) error {
	names, ok := listTree(root, top, skip)
	if !ok {
		return syncFilesystem(root)
	}
	for _, name := range names {
		err := syncFile(root, name)
		if isFailedWrite(err) {
			return err
		}
		if err != nil {
			// A task has made the file unreadable or has put something else in its place, or it has no fsync.
			return syncFilesystem(root)
		}
	}
	return nil
}

// isFailedWrite reports whether an error of syncFile says that data has not reached the disk.
func isFailedWrite(err error) bool {
	failure, ok := errors.AsType[*fs.PathError](err)
	unsupported := errors.Is(err, unix.EINVAL) || errors.Is(err, errors.ErrUnsupported)
	return ok && failure.Op == "sync" && !unsupported
}

// listTree returns what syncTree is to sync. It returns false if that is too much, or cannot all be read.
func listTree(root *os.Root, top, skip string) (names []string, ok bool) {
	info, err := root.Stat(top)
	if err != nil {
		return nil, false
	}
	names = []string{top}
	var dirs []string
	if info.IsDir() {
		dirs = append(dirs, top)
	}

	for i := 0; i < len(dirs); i++ {
		entries, ok := readSmallDir(root, dirs[i])
		if !ok || len(names)+len(entries) > maxSyncedFiles {
			return nil, false
		}
		for _, entry := range entries {
			name := path.Join(dirs[i], entry.Name())
			switch {
			case entry.IsDir() && filepath.Join(root.Name(), name) != skip:
				dirs = append(dirs, name)
				names = append(names, name)
			case entry.Type().IsRegular():
				names = append(names, name)
			}
		}
	}
	return names, true
}

// readSmallDir reads no more of a directory than shows that it has over maxSyncedFiles entries.
func readSmallDir(root *os.Root, name string) ([]fs.DirEntry, bool) {
	dir, err := root.OpenFile(name, os.O_RDONLY|unix.O_DIRECTORY, 0)
	if err != nil {
		return nil, false
	}
	defer dir.Close()

	entries, err := dir.ReadDir(maxSyncedFiles)
	return entries, err == nil || errors.Is(err, io.EOF)
}

func syncFile(root *os.Root, name string) error {
	file, err := root.OpenFile(name, os.O_RDONLY|unix.O_NONBLOCK, 0)
	if err != nil {
		return err
	}
	defer file.Close()
	return file.Sync()
}

func syncFilesystem(root *os.Root) error {
	dir, err := root.Open(".")
	if err != nil {
		return err
	}
	defer dir.Close()
	return os.NewSyscallError("syncfs", unix.Syncfs(int(dir.Fd())))
}
