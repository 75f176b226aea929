package allocdir

import (
	"context"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"slices"

	"muster/nodeagent/internal/diskuse"
)

// Clear keeps logs that take no more than this, since they may say what went wrong.
const (
	keptLogBytes  = 512 << 10
	keptLogInodes = 50
)

// Usage returns the disk that the directory takes.
func (d Dir) Usage(ctx context.Context) diskuse.Usage { return diskuse.Of(ctx, string(d)) }

// Clear removes all that an alloc has written, apart from small logs. Its tasks must have ended.
func (d Dir) Clear(ctx context.Context) error {
	shared := filepath.Join(string(d), Shared)
	errs := []error{removeAllBut(string(d), Shared), removeAllBut(shared, filepath.Base(d.Logs()))}
	if logs := diskuse.Of(ctx, d.Logs()); logs.Bytes > keptLogBytes || logs.Inodes > keptLogInodes {
		errs = append(errs, diskuse.Remove(d.Logs()))
	}
	return errors.Join(errs...)
}

// removeAllBut removes what is in a directory, apart from one name.
func removeAllBut(dir, kept string) error {
	// A task that runs as root can put a link in the place of the directory itself.
	if info, err := os.Lstat(dir); err != nil || !info.IsDir() {
		return diskuse.Remove(dir)
	}
	entries, err := os.ReadDir(dir)
	errs := []error{err}
	for _, entry := range slices.DeleteFunc(entries, func(entry fs.DirEntry) bool { return entry.Name() == kept }) {
		errs = append(errs, diskuse.Remove(filepath.Join(dir, entry.Name())))
	}
	return errors.Join(errs...)
}
