// Package allocdir lays out an alloc's directory, and is how the agent reads and
// writes inside it.
//
//	allocs/ID/alloc/{data,logs,tmp}     shared by the group's tasks
//	allocs/ID/TASK/{local,secrets,tmp}  one task's own
//	allocs/ID/TASK.resolv.conf          its DNS settings, if it has its own
//	allocs/ID/.inputs/TASK/KIND-N       the agent's notes on its artifacts, templates and mounts
//
// Only the agent's user can enter allocs/ID, which is what keeps secrets private.
// A task that runs as someone else reaches its directories through mounts.
//
// Tasks can change everything below alloc and TASK, and may plant links there.
// The agent therefore goes into those two only through an os.Root.
//
// A note says that something is done, so it is written only once that is on disk,
// and is itself on disk before the agent goes on.
package allocdir

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"strconv"

	"muster/internal/base/durable"
	"muster/nodeagent/internal/diskuse"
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

// Remove removes the directory and all that is in it, but for whatever a task has mounted there.
func (d Dir) Remove() error {
	for _, task := range d.tasks() {
		task.unmountAll()
	}
	return diskuse.Remove(string(d))
}

// Task returns the directories of one of the alloc's tasks.
func (d Dir) Task(name string) TaskDir {
	return TaskDir{Shared: filepath.Join(string(d), Shared), Own: filepath.Join(string(d), name)}
}

// Logs returns the directory that holds the output of all the alloc's tasks.
func (d Dir) Logs() string { return filepath.Join(string(d), Shared, "logs") }

// MoveDataFrom takes over the shared data directory of an earlier alloc, and the
// local directory of each named task. It can be repeated: it skips a directory
// that the earlier alloc no longer has, or that this one has already.
// It returns once what it has moved is on disk in its new place.
func (d Dir) MoveDataFrom(previous Dir, tasks []string) error {
	if err := d.Create(); err != nil {
		return err
	}

	// The shared directory lies beside those of the tasks, so it can be treated as one.
	errs := []error{moveData(previous.Task(Shared), d.Task(Shared), "data")}
	for _, task := range tasks {
		errs = append(errs, moveData(previous.Task(task), d.Task(task), Local))
	}
	return errors.Join(errs...)
}

// moveData moves a directory that is directly in from.Own.
func moveData(from, to TaskDir, name string) error {
	if err := os.MkdirAll(to.Own, 0o755); err != nil {
		return err
	}
	err := os.Rename(filepath.Join(from.Own, name), filepath.Join(to.Own, name))
	if errors.Is(err, fs.ErrNotExist) || errors.Is(err, fs.ErrExist) {
		return nil
	}
	if err != nil {
		return err
	}
	return errors.Join(to.Sync(name), durable.SyncDir(from.Own))
}

// Notes is the directory, out of every task's reach, in which the agent records
// what it has done for one task, so that the next agent does not do it again.
type Notes string

// Notes returns the notes on a task.
func (d Dir) Notes(task string) Notes { return Notes(filepath.Join(string(d), notesDir, task)) }

// RemoveNotes removes the notes on all the alloc's tasks.
func (d Dir) RemoveNotes() error { return diskuse.Remove(filepath.Join(string(d), notesDir)) }

// Create makes the directory, unless it exists.
func (n Notes) Create() error { return durable.MkdirAll(string(n), 0o700) }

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
func (n Notes) Mark(kind string, index int) error { return n.Write(kind, index, nil) }

// Write replaces a note atomically, so that no crash leaves half of one.
func (n Notes) Write(kind string, index int, content []byte) error {
	dir, err := os.OpenRoot(string(n))
	if err != nil {
		return err
	}
	defer dir.Close()

	err = replaceIn(dir, filepath.Base(n.Path(kind, index)), func(file *os.File) error {
		_, err := file.Write(content)
		return err
	})
	if err != nil {
		return err
	}
	return durable.SyncDir(string(n))
}
