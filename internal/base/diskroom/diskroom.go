// Package diskroom keeps room on a disk that other programs may fill.
//
// Free space belongs to whoever writes first, so the only room that is safe is room that is
// already allocated. [Allocate] gives a file its blocks before it needs them. A [Reserve] holds
// blocks and inodes for files that do not exist yet, and lets go of them at the moment of need.
//
// Neither helps on a file system that writes every change to new blocks. Btrfs can be told not to,
// with [WriteInPlace]. ZFS cannot.
package diskroom

import (
	"bytes"
	"errors"
	"os"
	"syscall"
)

// step is how much is allocated at a time on a disk that cannot give all that is asked for.
const step = 1 << 20

// Space is the state of a file system, as an ordinary user finds it.
type Space struct {
	Bytes, FreeBytes int64
	// UnusedBytes also counts what only root may use.
	UnusedBytes int64
	// Inodes is zero if the file system makes them as it needs them.
	Inodes, FreeInodes int64
}

// IsFull reports whether even a small file may not fit.
func (s Space) IsFull() bool {
	outOfInodes := s.Inodes > 0 && s.FreeInodes < 4
	return s.FreeBytes < step || outOfInodes
}

// IsNoRoom reports whether an error is that of a full disk, or of a disk quota.
func IsNoRoom(err error) bool {
	return errors.Is(err, syscall.ENOSPC) || errors.Is(err, syscall.EDQUOT)
}

// Allocate makes sure that the first size bytes of a file can be written however full the disk becomes.
// It creates the file if need be, and changes neither its length nor its content. If the disk has too
// little room, the file keeps what it got. A file system that cannot allocate ahead is no error.
func Allocate(path string, size int64) error {
	file, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE, 0o600)
	if err != nil {
		return err
	}
	defer file.Close()

	err = allocate(file, size)
	if err == nil || errors.Is(err, errors.ErrUnsupported) {
		return nil
	}
	return &os.PathError{Op: "allocate", Path: path, Err: err}
}

// Overwrite gives a small file new content within the block that it has, which works on a
// full disk. Unlike replacing the file, it is not atomic. It creates a missing file with the mode 0600.
func Overwrite(path string, content []byte) error {
	if old, err := os.ReadFile(path); err == nil && bytes.Equal(old, content) {
		return nil // On Btrfs even this write needs room.
	}
	file, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE, 0o600)
	if err != nil {
		return err
	}
	if _, err := file.Write(content); err != nil {
		return errors.Join(err, file.Close())
	}
	return errors.Join(file.Truncate(int64(len(content))), file.Close())
}
