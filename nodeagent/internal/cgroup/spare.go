package cgroup

import (
	"os"
	"sync"
	"time"

	"golang.org/x/sys/unix"
)

// spareLifetime is how long spare groups are kept after the last was added.
const spareLifetime = time.Second

// maxSpares is how many ended tasks' groups are kept.
const maxSpares = 1000

// spares are ended tasks' groups of version 1, other than the primary ones. They hold nothing of a task
// but its settings, and to rename one costs far less than to remove it and make the next. The zero value is ready for use.
type spares struct {
	mu     sync.Mutex         // guards the fields below
	byName map[string][]Group // by the name of the task that had them
	expiry *time.Timer
}

// add takes a task's empty groups, or reports that it has enough.
func (s *spares) add(name string, groups []Group) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	if len(s.byName) >= maxSpares {
		return false
	}
	if s.byName == nil {
		s.byName = map[string][]Group{}
		s.expiry = time.AfterFunc(spareLifetime, s.removeAll)
	}
	s.byName[name] = groups
	s.expiry.Reset(spareLifetime)
	return true
}

// renameTo makes spare groups those of a task, if there are any.
func (s *spares) renameTo(name string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.byName[name] != nil { // They are those of its last attempt.
		delete(s.byName, name)
		return
	}
	for from, groups := range s.byName {
		delete(s.byName, from)
		for _, g := range groups {
			if err := unix.Rename(string(g), string(g.parent().child(name))); err != nil {
				_ = g.remove() // The caller makes what is missing.
			}
		}
		return
	}
}

func (s *spares) removeAll() {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, groups := range s.byName {
		_ = Groups{Others: groups}.remove() // Close tries again.
	}
	clear(s.byName)
}

// removeLeftSpares removes every spare in the root, also one that is not listed. No start may be under way.
func (r *Root) removeLeftSpares() {
	for _, dir := range r.dirs {
		if dir != r.dirs[memory] && dir != r.primary {
			removeEmptyChildren(dir)
		}
	}
}

func removeEmptyChildren(dir Group) {
	entries, _ := os.ReadDir(string(dir))
	for _, entry := range entries {
		if entry.IsDir() {
			_ = dir.child(entry.Name()).remove() // This fails for a group that has a task.
		}
	}
}
