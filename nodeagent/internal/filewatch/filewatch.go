// Package filewatch says when a file has changed, so that waiting for one costs no CPU.
package filewatch

import (
	"encoding/binary"
	"os"
	"sync"
	"time"

	"golang.org/x/sys/unix"
)

// pollInterval is how often a path is looked at if the kernel will not watch it, as when it does not exist yet.
const pollInterval = 250 * time.Millisecond

// Each watch fires once, so that a flood of output costs one event for each read, not for each line.
const events = unix.IN_MODIFY | unix.IN_DELETE_SELF | unix.IN_MOVE_SELF | unix.IN_DONT_FOLLOW | unix.IN_ONESHOT

// Watcher holds any number of watches in one instance of inotify, of which a user may have only a few.
// The zero value is ready for use.
type Watcher struct {
	reader sync.WaitGroup

	mu      sync.Mutex // guards the fields below
	inotify *os.File   // nil until the first watch
	fd      int        // of inotify
	// waiting is by the kernel's number for a watch, which all who wait for one path share.
	waiting map[int32]map[*waiter]struct{}
}

type waiter struct{ changed func() }

// AfterChange calls changed once, at the next write to the file at path or to one in that
// directory, or perhaps sooner. changed must not block or use the watcher. stop ends the watch.
func (w *Watcher) AfterChange(path string, changed func()) (stop func()) {
	waiter := &waiter{changed: changed}
	id, err := w.add(path, waiter)
	if err != nil {
		timer := time.AfterFunc(pollInterval, changed)
		return func() { timer.Stop() }
	}
	return func() { w.remove(id, waiter) }
}

// Changed is AfterChange with a channel that is closed.
func (w *Watcher) Changed(path string) (changed <-chan struct{}, stop func()) {
	done := make(chan struct{})
	return done, w.AfterChange(path, func() { close(done) })
}

func (w *Watcher) add(path string, added *waiter) (int32, error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.inotify == nil {
		fd, err := unix.InotifyInit1(unix.IN_CLOEXEC | unix.IN_NONBLOCK)
		if err != nil {
			return 0, err
		}
		w.inotify = os.NewFile(uintptr(fd), "inotify")
		w.fd = fd
		w.waiting = map[int32]map[*waiter]struct{}{}
		w.reader.Go(w.readEvents)
	}

	watch, err := unix.InotifyAddWatch(w.fd, path, events)
	if err != nil {
		return 0, err
	}
	id := int32(watch)
	if w.waiting[id] == nil {
		w.waiting[id] = map[*waiter]struct{}{}
	}
	w.waiting[id][added] = struct{}{}
	return id, nil
}

func (w *Watcher) remove(id int32, removed *waiter) {
	w.mu.Lock()
	defer w.mu.Unlock()
	waiters, armed := w.waiting[id]
	delete(waiters, removed)
	if armed && len(waiters) == 0 {
		delete(w.waiting, id)
		_, _ = unix.InotifyRmWatch(w.fd, uint32(id)) // It may have just fired.
	}
}

func (w *Watcher) readEvents() {
	buffer := make([]byte, 4096)
	for {
		n, err := w.inotify.Read(buffer)
		if err != nil {
			return
		}
		for rest := buffer[:n]; len(rest) > 0; {
			var event unix.InotifyEvent
			size, _ := binary.Decode(rest, binary.NativeEndian, &event) // The kernel returns only whole events.
			rest = rest[size+int(event.Len):]
			w.wake(event)
		}
	}
}

// wake ends the watch that an event is for, or all of them if events were lost.
func (w *Watcher) wake(event unix.InotifyEvent) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if event.Mask&unix.IN_Q_OVERFLOW == 0 {
		w.fireLocked(event.Wd)
		return
	}
	for id := range w.waiting {
		w.fireLocked(id)
	}
}

func (w *Watcher) fireLocked(id int32) {
	for waiter := range w.waiting[id] {
		waiter.changed()
	}
	delete(w.waiting, id)
}

// Close may be called once no more watches will be added.
func (w *Watcher) Close() {
	w.mu.Lock()
	if w.inotify != nil {
		clear(w.waiting) // A later stop must not use the descriptor's number.
		w.inotify.Close()
	}
	w.mu.Unlock()
	w.reader.Wait()
}
