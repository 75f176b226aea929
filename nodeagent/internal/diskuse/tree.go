// Package diskuse measures and frees the disk that tasks use.
//
// A task may change its directories while they are walked, and may have mounted a volume in them.
// So a walk goes from descriptor to descriptor, follows no link, and leaves every mount alone.
package diskuse

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"io"
	"io/fs"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"
)

const (
	// maxDepth bounds the directories that a walk holds open.
	maxDepth = 512
	// batchSize is how many names are read from a directory at a time.
	batchSize = 256
	// blockSize is the unit of a file's count of blocks, on every file system.
	blockSize = 512
)

// Usage is an amount of disk. It counts what is allocated, so a sparse file is small.
type Usage struct{ Bytes, Inodes int64 }

// Plus returns the sum of two amounts.
func (u Usage) Plus(other Usage) Usage {
	return Usage{Bytes: u.Bytes + other.Bytes, Inodes: u.Inodes + other.Inodes}
}

// Minus returns the difference of two amounts.
func (u Usage) Minus(other Usage) Usage {
	return Usage{Bytes: u.Bytes - other.Bytes, Inodes: u.Inodes - other.Inodes}
}

// Of returns what a path and all below it take. It leaves out what it cannot read, and what it has not reached when ctx ends.
func Of(ctx context.Context, path string) Usage {
	var usage Usage
	counted := map[uint64]bool{} // the inodes that have several names
	w := walker{ctx: ctx, visit: func(e entry) error {
		if e.stat.Nlink > 1 && !e.isDir() {
			if counted[e.stat.Ino] {
				return nil
			}
			counted[e.stat.Ino] = true
		}
		usage = usage.Plus(Usage{Bytes: int64(e.stat.Blocks) * blockSize, Inodes: 1})
		return nil
	}}
	_ = w.walk(unix.AT_FDCWD, path, 0)
	return usage
}

// Remove removes a path and all below it but mounts. It is no error if there is no such path.
func Remove(path string) error {
	for {
		hoisted := false
		w := walker{ctx: context.Background(), visit: func(e entry) error {
			if !e.isDir() {
				return unix.Unlinkat(e.parent, e.name, 0)
			}
			err := unix.Unlinkat(e.parent, e.name, unix.AT_REMOVEDIR)
			if err != nil && e.depth == maxDepth {
				// The walk has not entered this one. Near the top, the next walk will.
				err = unix.Renameat(e.parent, e.name, unix.AT_FDCWD, filepath.Join(path, rand.Text()))
				hoisted = hoisted || err == nil
			}
			return err
		}}
		err := w.walk(unix.AT_FDCWD, path, 0)
		if err == nil {
			return nil
		}
		if !hoisted {
			return &fs.PathError{Op: "remove", Path: path, Err: err}
		}
	}
}

// entry is a file that a walk has come to.
type entry struct {
	parent int // the descriptor of its directory
	name   string
	depth  int
	stat   unix.Statx_t
}

func (e entry) isDir() bool { return e.stat.Mode&unix.S_IFMT == unix.S_IFDIR }

// walker visits each file of a tree, a directory after all that is in it. It goes on after an error, and returns the first.
type walker struct {
	ctx   context.Context
	visit func(entry) error
	top   unix.Statx_t
}

func (w *walker) walk(parent int, name string, depth int) error {
	e := entry{parent: parent, name: name, depth: depth}
	err := unix.Statx(parent, name, unix.AT_SYMLINK_NOFOLLOW|unix.AT_NO_AUTOMOUNT, unix.STATX_BASIC_STATS, &e.stat)
	if err != nil {
		return unlessGone(err)
	}
	if depth == 0 {
		w.top = e.stat
	}
	if w.isMount(&e.stat) {
		return nil
	}

	if e.isDir() && depth < maxDepth {
		err = w.walkInside(e)
	}
	return cmp.Or(unlessGone(err), unlessGone(w.visit(e)))
}

func (w *walker) isMount(stat *unix.Statx_t) bool {
	if stat.Attributes_mask&unix.STATX_ATTR_MOUNT_ROOT != 0 {
		return stat.Attributes&unix.STATX_ATTR_MOUNT_ROOT != 0
	}
	// Before Linux 5.8, only a mount of another file system can be told.
	return stat.Dev_major != w.top.Dev_major || stat.Dev_minor != w.top.Dev_minor
}

func (w *walker) walkInside(e entry) error {
	dir, restore, err := openDir(e)
	if err != nil {
		return err
	}
	defer dir.Close()
	defer restore()

	var first error
	for w.ctx.Err() == nil {
		names, err := dir.Readdirnames(batchSize)
		if errors.Is(err, io.EOF) {
			return first
		}
		if err != nil {
			return err
		}
		for _, name := range names {
			first = cmp.Or(first, w.walk(int(dir.Fd()), name, e.depth+1))
		}
	}
	return w.ctx.Err()
}

// openDir opens a directory. One that this user owns and has shut itself out of is opened up until restore is called.
func openDir(e entry) (dir *os.File, restore func(), err error) {
	mode := uint32(e.stat.Mode) &^ unix.S_IFMT
	isShut := e.stat.Uid != 0 && int(e.stat.Uid) == os.Geteuid() && mode&unix.S_IRWXU != unix.S_IRWXU
	if isShut {
		_ = unix.Fchmodat(e.parent, e.name, mode|unix.S_IRWXU, 0) // If this fails, so does what needs it.
	}
	fd, err := unix.Openat(e.parent, e.name, unix.O_RDONLY|unix.O_DIRECTORY|unix.O_NOFOLLOW|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil, nil, err
	}
	restore = func() {
		if isShut {
			_ = unix.Fchmod(fd, mode)
		}
	}
	return os.NewFile(uintptr(fd), e.name), restore, nil
}

func unlessGone(err error) error {
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	return err
}

// SameDisk reports whether path a draws on the free space of the disk that b is on.
func SameDisk(a, b string) bool {
	var statA, statB unix.Stat_t
	if unix.Stat(a, &statA) != nil || unix.Stat(b, &statB) != nil {
		return false
	}
	if statA.Dev == statB.Dev {
		return true
	}

	// An overlay and a subvolume of Btrfs have device numbers of their own, and give the size of what is under them.
	var diskA, diskB unix.Statfs_t
	if unix.Statfs(a, &diskA) != nil || unix.Statfs(b, &diskB) != nil {
		return false
	}
	kind := uint32(diskA.Type)
	isView := kind == unix.OVERLAYFS_SUPER_MAGIC || kind == unix.BTRFS_SUPER_MAGIC
	return isView && diskA.Blocks == diskB.Blocks && diskA.Bsize == diskB.Bsize
}
