package sandbox

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"slices"

	"golang.org/x/sys/unix"

	"muster/pb"
)

// placeholder is the name of a directory that keeps one of the task's directories from being empty.
const placeholder = ".mounts"

// privateDirs are the top directories in which an isolated task sees nothing of the host's.
var privateDirs = []string{"alloc", "dev", "local", "proc", "secrets", "tmp"}

// hostView works out how the host's files show through an isolated task's directory.
type hostView struct {
	taskDir  *os.Root
	confined bool     // only systemDirs show
	replaced []string // the paths at which nothing of the host's is to be mounted
}

// shows reports whether the task sees the host's entry of that name in /.
func (v *hostView) shows(name string) bool {
	if v.confined {
		return slices.Contains(systemDirs, name)
	}
	return !slices.Contains(privateDirs, name)
}

// makeRoomFor sees to it that a mount will have a mount point. None can be made in one of the host's
// directories, which are read-only. So the task's directory of that name is made non-empty, which merges the two.
func (v *hostView) makeRoomFor(m pendingMount) error {
	// The kernel undoes a mount on a file of the host's when the host replaces that file, as
	// it does those in /etc. So a file that is mounted there gets a mount point of the task's own.
	replaces := filepath.Dir(m.target) == "/etc" && !m.isDir()
	if _, err := os.Stat(m.target); err == nil && !replaces {
		return nil
	}
	// If this fails, so does the mount.
	_ = v.taskDir.MkdirAll(filepath.Join(".", filepath.Dir(m.target), placeholder), 0o755)
	if !replaces {
		return nil
	}

	v.replaced = append(v.replaced, m.target)
	if own, err := v.taskDir.Lstat(m.target[1:]); err == nil && own.Mode().Type() == fs.ModeSymlink {
		return v.taskDir.Remove(m.target[1:]) // it would lead the mount back to a file of the host's
	}
	return nil
}

// mounts returns the mounts that make the entries of the host's directory dir show through the task's directory.
func (v *hostView) mounts(dir string) ([]pendingMount, error) {
	entries, err := os.ReadDir(dir)
	if err != nil {
		return nil, err
	}
	var mounts []pendingMount
	for _, entry := range entries {
		path := filepath.Join(dir, entry.Name())
		if dir == "/" && !v.shows(entry.Name()) {
			continue
		}
		idle := entry.IsDir() && isIdleAutomount(path)
		if idle || slices.Contains(v.replaced, path) {
			continue
		}
		more, err := v.entryMounts(path, entry)
		if err != nil && !errors.Is(err, fs.ErrNotExist) {
			return nil, err
		}
		mounts = append(mounts, more...)
	}
	return mounts, nil
}

// entryMounts returns the mounts for the host's entry at path. What the task
// has at the same path takes precedence, and two directories are merged. An empty
// file or directory of the task's does not count: it is only a mount point.
func (v *hostView) entryMounts(path string, entry fs.DirEntry) ([]pendingMount, error) {
	relative := path[1:]
	own, err := v.taskDir.Lstat(relative)
	switch {
	case err != nil:
		if entry.Type() == fs.ModeSymlink {
			destination, err := os.Readlink(path)
			if err != nil {
				return nil, err
			}
			return []pendingMount{{target: path, symlink: destination}}, nil
		}
	case own.IsDir():
		if !isEmptyDir(v.taskDir, relative) {
			// What is in a directory that is closed to other users must stay out of reach.
			if !isPublicDir(path) {
				return nil, nil
			}
			return v.mounts(path)
		}
	case own.Size() > 0 || entry.IsDir(): // A directory cannot be mounted on a file, even an empty one.
		return nil, nil
	}
	return cloneMounts(&pb.Mount{Source: path, Target: path, Readonly: true})
}

// isIdleAutomount reports whether dir is an automount point with nothing mounted on or below it, as /efi often is.
// To enter it would be to wait for a mount that can never arrive in the sandbox's private namespace.
func isIdleAutomount(dir string) bool {
	// This rules nearly all directories out, and unlike statfs it does not wait for a file server.
	var stat unix.Statx_t
	err := unix.Statx(unix.AT_FDCWD, dir, unix.AT_NO_AUTOMOUNT|unix.AT_STATX_DONT_SYNC, unix.STATX_NLINK|unix.STATX_SIZE, &stat)
	if err != nil || stat.Size > 0 || stat.Nlink > 2 {
		return false
	}

	fd, err := unix.Open(dir, unix.O_PATH|unix.O_CLOEXEC, 0) // O_DIRECTORY would trigger the mount
	if err != nil {
		return false
	}
	defer unix.Close(fd)
	var filesystem unix.Statfs_t
	err = unix.Fstatfs(fd, &filesystem)
	return err == nil && filesystem.Type == unix.AUTOFS_SUPER_MAGIC
}

// isPublicDir reports whether path is a directory that every user may list and enter.
func isPublicDir(path string) bool {
	info, err := os.Stat(path)
	return err == nil && info.IsDir() && info.Mode()&0o005 == 0o005
}

func isEmptyDir(root *os.Root, dir string) bool {
	f, err := root.OpenFile(dir, os.O_RDONLY|unix.O_DIRECTORY, 0)
	if err != nil {
		return true
	}
	defer f.Close()
	names, _ := f.Readdirnames(1)
	return len(names) == 0
}
