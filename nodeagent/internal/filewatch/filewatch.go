package docker

import (
	"encoding/binary"
	"os"
	"sync"
	"time"

	"golang.org/x/sys/unix"
)

// pollInterval is how often a directory is looked at if the kernel will not watch it.
const pollInterval = 250 * time.Millisecond

// fileWatcher says when a file in a directory has changed. A user may have only a few instances of inotify, so all
// containers share one. Each watch fires once, so that a flood of output costs one event for each read, not for each line.
type fileWatcher struct {
	reader sync.WaitGroup

	mu      sync.Mutex // guards the fields below
	inotify *os.File   // nil until the first watch
	fd      int        // of inotify
	waiting map[int32]chan struct{}
}

// watch returns a channel that is closed at the next change in dir, or perhaps sooner.
func (w *fileWatcher) watch(dir string) (changed <-chan struct{}, stop func()) {
	done := make(chan struct{})
	id, err := w.add(dir, done)
	if err != nil {
		timer := time.AfterFunc(pollInterval, func() { close(done) })
		return done, func() { timer.Stop() }
	}
	return done, func() { w.remove(id) }
}

func (w *fileWatcher) add(dir string, done chan struct{}) (int32, error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.inotify == nil {
		fd, err := unix.InotifyInit1(unix.IN_CLOEXEC | unix.IN_NONBLOCK)
		if err != nil {
			return 0, err
		}
		w.inotify = os.NewFile(uintptr(fd), "inotify")
		w.fd = fd
		w.waiting = map[int32]chan struct{}{}
		w.reader.Go(w.readEvents)
	}

	id, err := unix.InotifyAddWatch(w.fd, dir, unix.IN_MODIFY|unix.IN_ONESHOT)
	if err != nil {
		return 0, err
	}
	w.waiting[int32(id)] = done
	return int32(id), nil
}

func (w *fileWatcher) remove(id int32) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.waiting[id] != nil {
		delete(w.waiting, id)
		_, _ = unix.InotifyRmWatch(w.fd, uint32(id)) // It may have just fired.
	}
}

func (w *fileWatcher) readEvents() {
	buffer := make([]byte, 4096)
	for {
		n, err := w.inotify.Read(buffer)
		if err != nil {
			return
		}
		for events := buffer[:n]; len(events) > 0; {
			var event unix.InotifyEvent
			size, _ := binary.Decode(events, binary.NativeEndian, &event) // The kernel returns only whole events.
			events = events[size+int(event.Len):]
			w.wake(event)
		}
	}
}

// wake ends the watch that an event is for, or all of them if events were lost.
func (w *fileWatcher) wake(event unix.InotifyEvent) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if event.Mask&unix.IN_Q_OVERFLOW != 0 {
		for _, done := range w.waiting {
			close(done)
		}
		clear(w.waiting)
	}
	if done := w.waiting[event.Wd]; done != nil {
		close(done)
		delete(w.waiting, event.Wd)
	}
}

// close may be called once nothing watches any more.
func (w *fileWatcher) close() {
	if w.inotify != nil {
		w.inotify.Close()
	}
	w.reader.Wait()
}
