package cgroup

import (
	"errors"
	"fmt"
	"os"
	"runtime"
	"slices"
	"syscall"
)

// Spawn calls fork so that the child is in a task's groups from its first instruction. fork must
// start the process on the calling goroutine, with attr. That goroutine is locked to its thread.
func (r *Root) Spawn(gs Groups, attr *syscall.SysProcAttr, fork func() error) error {
	v1 := gs.all()
	if r.subtree != "" {
		dir, err := os.Open(string(gs.Primary))
		if err != nil {
			return err
		}
		defer dir.Close()
		attr.UseCgroupFD = true
		attr.CgroupFD = int(dir.Fd())
		v1 = gs.Others
	}
	if len(v1) > 0 {
		return r.spawnV1(v1, fork)
	}
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	return fork()
}

// spawnV1 forks from a thread that has entered the groups. Version 1 cannot clone
// into a group, but a child is born in the group of the thread that forks it, and
// one thread can change its group without the rest of its process.
func (r *Root) spawnV1(groups []Group, fork func() error) error {
	done := make(chan error, 1)
	go onSpareThread(func() (reusable bool) {
		var err error
		for _, g := range groups {
			err = errors.Join(err, g.addCallingThread())
		}
		if err == nil {
			err = fork()
		} else {
			err = fmt.Errorf("entering the task's cgroup: %w", err)
		}

		var leaveErr error
		for _, home := range r.homes {
			_, err := home.WriteString(callingThread)
			leaveErr = errors.Join(leaveErr, err)
		}
		done <- err
		return leaveErr == nil
	})
	return <-done
}

// callingThread stands for the writer in a group's list of threads.
const callingThread = "0"

func (g Group) addCallingThread() error { return writeFile(g.file("tasks"), callingThread) }

// openHome opens the list of threads of one of this process's own groups, to which a thread returns after each fork.
func (r *Root) openHome(own Group) error {
	path := own.file("tasks")
	if slices.ContainsFunc(r.homes, func(home *os.File) bool { return home.Name() == path }) {
		return nil // Controllers may share a hierarchy.
	}
	home, err := os.OpenFile(path, os.O_WRONLY, 0)
	if err == nil {
		r.homes = append(r.homes, home)
	}
	return err
}

// onSpareThread runs f on a thread other than the main one, whose group the
// kernel takes for that of the whole process. Unless f reports that the thread
// can be used again, it stays locked, and so ends with its goroutine.
func onSpareThread(f func() (reusable bool)) {
	runtime.LockOSThread()
	if syscall.Gettid() != os.Getpid() {
		if reusable := f(); reusable {
			runtime.UnlockOSThread()
		}
		return
	}

	// While this goroutine holds the main thread, the next one cannot run on it.
	defer runtime.UnlockOSThread()
	done := make(chan struct{})
	go func() {
		defer close(done)
		onSpareThread(f)
	}()
	<-done
}
