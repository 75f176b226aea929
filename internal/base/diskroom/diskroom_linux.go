package diskroom

import (
	"cmp"
	"errors"
	"math"
	"os"

	"golang.org/x/sys/unix"
)

// SpaceAt returns the state of the file system that a path is on.
func SpaceAt(path string) (Space, error) {
	var disk unix.Statfs_t
	if err := unix.Statfs(path, &disk); err != nil {
		return Space{}, &os.PathError{Op: "statfs", Path: path, Err: err}
	}
	return spaceOf(&disk), nil
}

func spaceOf(disk *unix.Statfs_t) Space {
	// Bsize is only the best size for a write, which on virtiofs is far larger than a block.
	blockSize := uint64(cmp.Or(disk.Frsize, disk.Bsize))
	space := Space{
		Bytes:       int64(disk.Blocks * blockSize),
		FreeBytes:   int64(disk.Bavail * blockSize),
		UnusedBytes: int64(disk.Bfree * blockSize),
	}
	// A file system with no limit on inodes may say that more are free than it has. CephFS gives the largest number there is.
	if disk.Ffree <= disk.Files && disk.Files <= math.MaxInt64 {
		space.Inodes = int64(disk.Files)
		space.FreeInodes = int64(disk.Ffree)
	}
	return space
}

// allocate takes the file to have no holes but at its end.
func allocate(file *os.File, size int64) error {
	fd := int(file.Fd())
	var stat unix.Stat_t
	if err := unix.Fstat(fd, &stat); err != nil {
		return err
	}
	allocated := stat.Blocks * 512
	if allocated >= size {
		return nil
	}

	// The count includes the blocks that map the others, so the first hole may be a little before it.
	offset := max(0, allocated-step)
	err := fallocate(fd, offset, size-offset)
	if !IsNoRoom(err) {
		return err
	}

	// Some file systems give all or nothing, and what they leave free is soon taken by another writer.
	for ; offset < size; offset += step {
		if err := fallocate(fd, offset, min(step, size-offset)); err != nil {
			return err
		}
	}
	return nil
}

func fallocate(fd int, offset, length int64) error {
	for {
		err := unix.Fallocate(fd, unix.FALLOC_FL_KEEP_SIZE, offset, length)
		if !errors.Is(err, unix.EINTR) {
			return err
		}
	}
}

// RefusesToAllocateAgain reports whether a path is on a file system that, when it
// is full, fails a request to allocate blocks even if the file has them already.
func RefusesToAllocateAgain(path string) bool {
	var disk unix.Statfs_t
	if err := unix.Statfs(path, &disk); err != nil {
		return false
	}
	return disk.Type == unix.XFS_SUPER_MAGIC || disk.Type == unix.BTRFS_SUPER_MAGIC
}

// noCopyOnWrite is FS_NOCOW_FL, which `chattr +C` sets.
const noCopyOnWrite = 0x00800000

// WriteInPlace has an empty file, or the files that are made in a directory from now on, changed within the
// blocks that they have. Btrfs would take new blocks for each write, and so gain nothing from those that were
// allocated ahead. It keeps no checksums of such files. Other file systems refuse the request, which is no error.
func WriteInPlace(path string) {
	file, err := os.Open(path)
	if err != nil {
		return
	}
	defer file.Close()
	flags, err := unix.IoctlGetUint32(int(file.Fd()), unix.FS_IOC_GETFLAGS)
	if err == nil && flags&noCopyOnWrite == 0 {
		_ = unix.IoctlSetPointerInt(int(file.Fd()), unix.FS_IOC_SETFLAGS, int(flags|noCopyOnWrite))
	}
}
