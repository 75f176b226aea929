// Package allocdir lays out an alloc's directory, and is how the agent reads and
// writes inside it.
//
//	allocs/ID/alloc/{data,logs,tmp}     shared by the group's tasks
//	allocs/ID/TASK/{local,secrets,tmp}  one task's own
//	allocs/ID/TASK.resolv.conf          its DNS settings, if it has its own
//	allocs/ID/.inputs/TASK/KIND-N       the agent's notes on its artifacts and templates
//
// Only the agent's user can enter allocs/ID, which is what keeps secrets private.
// A task that runs as someone else reaches its directories through mounts.
//
// Tasks can change everything below alloc and TASK, and may plant links there.
// The agent therefore goes into those two only through an os.Root.
package allocdir

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"strconv"
)

// The directories that a task finds in its own, and the name of the one that its group shares.
const (
	Local   = "local"
	Secrets = "secrets"
	Shared  = "alloc"
)

const notesDir = ".inputs"

var validID = regexp.MustCompile(`^[0-9a-f]{1,64}$`)

// ValidID reports whether an alloc's id is safe to use as the name of a directory.
func ValidID(id string) bool { return validID.MatchString(id) }

// Dir is the path of one alloc's directory.
type Dir string

// For returns the directory of an alloc, which need not exist.
func For(dataDir, allocID string) Dir { return Dir(filepath.Join(dataDir, "allocs", allocID)) }

// Create makes the directory, unless it exists.
func (d Dir) Create() error { return os.MkdirAll(string(d), 0o700) }

// Remove removes the directory and all that is in it.
func (d Dir) Remove() error { return os.RemoveAll(string(d)) }

// Task returns the directories of one of the alloc's tasks.
func (d Dir) Task(name string) TaskDir {
	return TaskDir{Shared: filepath.Join(string(d), Shared), Own: filepath.Join(string(d), name)}
}

// Logs returns the directory that holds the output of all the alloc's tasks.
func (d Dir) Logs() string { return filepath.Join(string(d), Shared, "logs") }

// MoveDataFrom takes over the shared data directory of an earlier alloc, and the
// local directory of each named task. It can be repeated: it skips a directory
// that the earlier alloc no longer has, or that this one has already.
func (d Dir) MoveDataFrom(previous Dir, tasks []string) error {
	if err := d.Create(); err != nil {
		return err
	}

	paths := []string{filepath.Join(Shared, "data")}
	for _, task := range tasks {
		paths = append(paths, filepath.Join(task, Local))
	}

	var errs []error
	for _, path := range paths {
		target := filepath.Join(string(d), path)
		err := os.MkdirAll(filepath.Dir(target), 0o755)
		if err == nil {
			err = os.Rename(filepath.Join(string(previous), path), target)
		}
		if !errors.Is(err, fs.ErrNotExist) && !errors.Is(err, fs.ErrExist) {
			errs = append(errs, err)
		}
	}
	return errors.Join(errs...)
}

// Notes is the directory, out of every task's reach, in which the agent records
// what it has done for one task, so that the next agent does not do it again.
type Notes string

// Notes returns the notes on a task.
func (d Dir) Notes(task string) Notes { return Notes(filepath.Join(string(d), notesDir, task)) }

// RemoveNotes removes the notes on all the alloc's tasks.
func (d Dir) RemoveNotes() error { return os.RemoveAll(filepath.Join(string(d), notesDir)) }

// Create makes the directory, unless it exists.
func (n Notes) Create() error { return os.MkdirAll(string(n), 0o700) }

// Path returns the file for one kind of note on the task's artifact or template with that index.
func (n Notes) Path(kind string, index int) string {
	return filepath.Join(string(n), kind+"-"+strconv.Itoa(index))
}

// Has reports whether a note exists.
func (n Notes) Has(kind string, index int) bool {
	_, err := os.Stat(n.Path(kind, index))
	return err == nil
}

// Mark writes a note that has no content.
func (n Notes) Mark(kind string, index int) error {
	return os.WriteFile(n.Path(kind, index), nil, 0o600)
}

// Write replaces a note atomically, so that an agent that is killed leaves no half of one.
func (n Notes) Write(kind string, index int, content []byte) error {
	dir, err := os.OpenRoot(string(n))
	if err != nil {
		return err
	}
	defer dir.Close()

	return replaceIn(dir, filepath.Base(n.Path(kind, index)), NoSync, func(file *os.File) error {
		_, err := file.Write(content)
		return err
	})
}
