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

// logsClearedMark is an empty file in the alloc's directory, which says that Clear has removed the logs.
const logsClearedMark = ".logs-cleared"

// Part says which of an alloc's files are meant.
type Part int

const (
	// Everything is all that an alloc has written.
	Everything Part = iota
	// AllButData leaves out what MoveDataFrom would take over.
	AllButData
)

// Usage returns the disk that a part of the directory takes.
func (d Dir) Usage(ctx context.Context, part Part) diskuse.Usage {
	if part == Everything {
		return diskuse.Of(ctx, string(d))
	}
	paths, _ := d.pathsOf(part) // What cannot be read is left out.
	usage := diskuse.Of(ctx, d.Logs())
	for _, path := range paths {
		usage = usage.Plus(diskuse.Of(ctx, path))
	}
	return usage
}

// Clear removes a part of what an alloc has written, apart from small logs. Its tasks must have ended.
func (d Dir) Clear(ctx context.Context, part Part) error {
	paths, err := d.pathsOf(part)
	errs := []error{err}
	for _, path := range paths {
		errs = append(errs, diskuse.Remove(path))
	}
	// This comes last, when no link is left on the way to the logs.
	if logs := diskuse.Of(ctx, d.Logs()); logs.Bytes > keptLogBytes || logs.Inodes > keptLogInodes {
		errs = append(errs, diskuse.Remove(d.Logs()), os.WriteFile(filepath.Join(string(d), logsClearedMark), nil, 0o600))
	}
	return errors.Join(errs...)
}

// LogsCleared reports whether Clear has removed the logs.
func (d Dir) LogsCleared() bool {
	_, err := os.Lstat(filepath.Join(string(d), logsClearedMark))
	return err == nil
}

// pathsOf returns the files and directories that make up a part, without the logs.
func (d Dir) pathsOf(part Part) ([]string, error) {
	entries, err := os.ReadDir(string(d))
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}

	var paths []string
	errs := []error{err}
	for _, entry := range entries {
		if entry.Name() == logsClearedMark {
			continue
		}
		path := filepath.Join(string(d), entry.Name())
		var kept []string
		if entry.Name() == Shared {
			kept = append(kept, filepath.Base(d.Logs()))
		}
		if part == AllButData {
			kept = append(kept, dataIn(entry.Name()))
		}
		// A task that runs as root can put a link in the place of a directory.
		if !entry.IsDir() || len(kept) == 0 {
			paths = append(paths, path)
			continue
		}

		inside, err := os.ReadDir(path)
		errs = append(errs, err)
		for _, child := range inside {
			if !slices.Contains(kept, child.Name()) {
				paths = append(paths, filepath.Join(path, child.Name()))
			}
		}
	}
	return paths, errors.Join(errs...)
}

// dataIn returns the name of a sticky disk's directory within a task's own directory, or within the shared one.
func dataIn(dir string) string {
	if dir == Shared {
		return "data"
	}
	return Local
}
