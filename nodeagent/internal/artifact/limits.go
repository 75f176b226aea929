package artifact

import (
	"context"
	"fmt"
	"io"
	"io/fs"
	"path/filepath"
	"time"

	"github.com/dustin/go-humanize"
	"golang.org/x/sys/unix"

	"muster/internal/base/loop"
)

// measureInterval is how often the size of a clone is measured, as git has no limit of its own.
const measureInterval = time.Second

// Limits bound one artifact.
type Limits struct {
	Bytes int64 // of the download, and of what it unpacks to
	Files int
	Time  time.Duration // for the whole fetch
	Stall time.Duration // how long a server may send nothing
}

// LimitsFor returns the limits for an artifact on the disk that dir is on. The
// download, the staged files and their copy exist together for a moment, and must
// not fill the disk, so an artifact may have a quarter of the free space.
func LimitsFor(dir string) Limits {
	limits := Limits{Bytes: 16 << 30, Files: 200_000, Time: 30 * time.Minute, Stall: time.Minute}
	var disk unix.Statfs_t
	if unix.Statfs(dir, &disk) == nil {
		limits.Bytes = min(limits.Bytes, int64(disk.Bavail*uint64(disk.Bsize)/4))
	}
	return limits
}

func errTooLarge(limit int64) error {
	return fmt.Errorf("it is larger than the limit of %s", humanize.IBytes(uint64(limit)))
}

func errTooManyFiles(limit int) error {
	return fmt.Errorf("it has more files than the limit of %d", limit)
}

// monitorDir returns an error when dir has outgrown the limits, or nil when ctx ends.
func (l Limits) monitorDir(ctx context.Context, dir string) error {
	for loop.Sleep(ctx, measureInterval) {
		if err := l.checkDir(dir); err != nil {
			return err
		}
	}
	return nil
}

func (l Limits) checkDir(dir string) error {
	var size int64
	var files int
	return filepath.WalkDir(dir, func(_ string, entry fs.DirEntry, err error) error {
		if err != nil {
			return nil // Git has just removed the entry.
		}
		files++
		if info, err := entry.Info(); err == nil {
			size += info.Size()
		}

		if files > l.Files {
			return errTooManyFiles(l.Files)
		}
		if size > l.Bytes {
			return errTooLarge(l.Bytes)
		}
		return nil
	})
}

// hookReader calls a function before each read. An error from it fails the read.
type hookReader struct {
	io.Reader
	beforeRead func() error
}

func (r hookReader) Read(p []byte) (int, error) {
	if err := r.beforeRead(); err != nil {
		return 0, err
	}
	return r.Reader.Read(p)
}
