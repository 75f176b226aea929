package cgroup

import (
	"encoding/binary"
	"fmt"
	"os"
	"sync"
	"time"

	"golang.org/x/sys/unix"
)

// alarm counts the times that a version 1 group, or one above it, has been out of memory.
type alarm struct {
	eventfd *os.File

	mu    sync.Mutex // guards total, and makes it one step to move the kernel's count there
	total uint64
}

func newAlarm(g Group) (*alarm, error) {
	control, err := unix.Open(g.file("memory.oom_control"), unix.O_RDONLY|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil, err
	}
	defer unix.Close(control)

	// Go's poller can wait on a non-blocking descriptor, which saves a thread for each task.
	fd, err := unix.Eventfd(0, unix.EFD_CLOEXEC|unix.EFD_NONBLOCK)
	if err != nil {
		return nil, err
	}
	if err := writeFile(g.file("cgroup.event_control"), fmt.Sprint(fd, control)); err != nil {
		unix.Close(fd)
		return nil, err
	}
	return &alarm{eventfd: os.NewFile(uintptr(fd), "eventfd")}, nil
}

// sharedAlarm returns the alarm of a parent of tasks' groups, which lasts as long as the root. It is nil if there can be none.
func (r *Root) sharedAlarm(parent Group) *alarm {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.alarms[parent] == nil {
		a, err := newAlarm(parent)
		if err != nil {
			return nil
		}
		if r.alarms == nil {
			r.alarms = map[Group]*alarm{}
		}
		r.alarms[parent] = a
	}
	return r.alarms[parent]
}

// count returns how often the alarm has been raised.
func (a *alarm) count() uint64 {
	if raw, err := a.eventfd.SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) { a.collect(fd) }) // A closed alarm keeps its last count.
	}
	a.mu.Lock()
	defer a.mu.Unlock()
	return a.total
}

// wait reports true when the alarm is raised, and false once it has been interrupted.
func (a *alarm) wait() bool {
	raw, err := a.eventfd.SyscallConn()
	return err == nil && raw.Read(a.collect) == nil
}

// collect takes the alarms that the kernel has counted since the last call, and reports whether there were any.
func (a *alarm) collect(fd uintptr) bool {
	a.mu.Lock()
	defer a.mu.Unlock()
	var count [8]byte
	if _, err := unix.Read(int(fd), count[:]); err != nil {
		return false
	}
	a.total += binary.NativeEndian.Uint64(count[:])
	return true
}

func (a *alarm) interrupt() { _ = a.eventfd.SetReadDeadline(time.Unix(1, 0)) }

func (a *alarm) close() { a.eventfd.Close() }
