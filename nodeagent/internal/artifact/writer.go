package artifact

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path"
	"path/filepath"
)

// executableMode is for a file that comes with no mode, since that is most often the task's program.
const executableMode = 0o755

// writer makes files below a root, within the limits.
type writer struct {
	ctx    context.Context
	root   *os.Root
	limits Limits
	owner  *Owner // nil leaves the files to this process's user

	bytes int64 // written so far
	files int   // entries made so far, of any type
}

// add makes one entry of any type. It checks the name and the limit, makes the parent
// directories, removes what is in the way, and then calls create with the cleaned name.
func (w *writer) add(name string, create func(name string) error) error {
	if !filepath.IsLocal(name) {
		return fmt.Errorf("the name %q leads out of the destination", name)
	}
	w.files++
	if w.files > w.limits.Files {
		return errTooManyFiles(w.limits.Files)
	}
	name = path.Clean(name)
	if err := errors.Join(w.ctx.Err(), w.mkdirAll(path.Dir(name))); err != nil {
		return err
	}

	if info, err := w.root.Lstat(name); err == nil && info.IsDir() {
		return fmt.Errorf("%s is a directory, where a file is to go", name)
	}
	// An existing file is replaced and not opened, because it may be a link or a pipe that a task made.
	_ = w.root.Remove(name)
	if err := create(name); err != nil {
		return err
	}
	if w.owner == nil {
		return nil
	}
	return w.root.Lchown(name, w.owner.UID, w.owner.GID)
}

// mkdirAll makes a directory and its parents, unless it exists.
func (w *writer) mkdirAll(name string) error {
	info, err := w.root.Stat(name)
	if err == nil && info.IsDir() {
		return nil
	}
	// For a name that is not local, add has the clearer error.
	if err != nil && filepath.IsLocal(name) && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return w.add(name, func(name string) error {
		if err := w.root.Mkdir(name, 0o755); err != nil {
			return err
		}
		return w.root.Chmod(name, 0o755) // The umask may have cleared some bits.
	})
}

// writeFile keeps only the permission bits of mode. The owner can always read the file, and nobody else can write it.
func (w *writer) writeFile(name string, mode fs.FileMode, content io.Reader) error {
	return w.add(name, func(name string) error {
		f, err := w.root.OpenFile(name, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
		if err != nil {
			return err
		}
		// One byte more than is allowed shows that the limit is exceeded.
		n, err := io.Copy(f, io.LimitReader(w.cancellable(content), w.limits.Bytes-w.bytes+1))
		w.bytes += n
		if w.bytes > w.limits.Bytes {
			err = errTooLarge(w.limits.Bytes)
		}
		return errors.Join(err, f.Chmod(mode&0o755|0o400), f.Close())
	})
}

// cancellable returns a reader that fails once the writer's context has ended.
func (w *writer) cancellable(r io.Reader) io.Reader {
	return hookReader{Reader: r, beforeRead: w.ctx.Err}
}

func (w *writer) symlink(name, target string) error {
	return w.add(name, func(name string) error { return w.root.Symlink(target, name) })
}

func (w *writer) hardLink(name, target string) error {
	return w.add(name, func(name string) error { return w.root.Link(target, name) })
}

// copyTree copies all that is in from to the directory destination.
func (w *writer) copyTree(from *os.Root, destination string) error {
	return fs.WalkDir(from.FS(), ".", func(name string, entry fs.DirEntry, err error) error {
		to := path.Join(destination, name)
		switch {
		case err != nil:
			return err
		case entry.IsDir():
			return w.mkdirAll(to)
		case entry.Type() == fs.ModeSymlink:
			return w.copyLink(from, name, to)
		default:
			return w.copyFile(from, name, to, 0)
		}
	})
}

// copyLink copies a symbolic link. It refuses one that leads out of the artifact,
// because whatever reads or mounts the task's files might follow it.
func (w *writer) copyLink(from *os.Root, name, to string) error {
	target, err := from.Readlink(name)
	if err != nil {
		return err
	}
	_, err = from.Stat(name)
	danglesInside := errors.Is(err, fs.ErrNotExist) && filepath.IsLocal(path.Join(path.Dir(name), target))
	if err != nil && !danglesInside {
		return fmt.Errorf("the link %s leads to %s, which is not in the artifact", name, target)
	}
	return w.symlink(to, target)
}

// copyFile copies a regular file, and adds the bits of addMode to its mode.
func (w *writer) copyFile(from *os.Root, name, to string, addMode fs.FileMode) error {
	f, err := from.Open(name)
	if err != nil {
		return err
	}
	defer f.Close()
	info, err := f.Stat()
	if err != nil {
		return err
	}
	return w.writeFile(to, info.Mode()|addMode, f)
}

// copyOnlyFile copies the one file that is in from, at any depth, to the path destination.
func (w *writer) copyOnlyFile(from *os.Root, destination string) error {
	var files []string
	err := fs.WalkDir(from.FS(), ".", func(name string, entry fs.DirEntry, err error) error {
		if err == nil && !entry.IsDir() {
			files = append(files, name)
		}
		return err
	})
	if err != nil {
		return err
	}
	if len(files) != 1 {
		return fmt.Errorf(`mode = "file" needs one file, and it holds %d; leave mode out to unpack them all`, len(files))
	}
	return w.copyFile(from, files[0], destination, executableMode)
}
