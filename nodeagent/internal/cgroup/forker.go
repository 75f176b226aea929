package cgroup

import (
	"errors"
	"fmt"
	"os"
	"runtime"
	"slices"
	"sync"
	"syscall"
)

// callingThread stands for the writer in a group's list of threads.
const callingThread = "0"

// forker forks into groups of version 1. That cannot clone into a group, but a child is born in the
// groups of the thread that forks it, and one thread can change its groups without the rest of its process.
//
// It has up to one thread for each core. Each goes from one task's groups straight to the
// next one's, and goes home when no request waits. The zero value is ready for use.
type forker struct {
	homes []*os.File // see addHome

	mu      sync.Mutex // guards the fields below
	waiting []forkRequest
	threads int
}

type forkRequest struct {
	groups []Group
	fork   func() error
	done   chan error
}

// addHome opens the list of threads of one of this process's own groups. It is called before the first fork.
func (f *forker) addHome(own Group) error {
	path := own.file("tasks")
	if slices.ContainsFunc(f.homes, func(home *os.File) bool { return home.Name() == path }) {
		return nil // Controllers may share a hierarchy.
	}
	home, err := os.OpenFile(path, os.O_WRONLY, 0)
	if err == nil {
		f.homes = append(f.homes, home)
	}
	return err
}

func (f *forker) close() {
	for _, home := range f.homes {
		home.Close()
	}
}

// forkIn calls fork on a thread that is in the groups, and returns when that thread has left them.
func (f *forker) forkIn(groups []Group, fork func() error) error {
	req := forkRequest{groups: groups, fork: fork, done: make(chan error, 1)}
	f.mu.Lock()
	f.waiting = append(f.waiting, req)
	if f.threads < runtime.NumCPU() {
		f.threads++
		go onSpareThread(f.serve)
	}
	f.mu.Unlock()
	return <-req.done
}

// next takes a request. If there is none, the calling thread is no longer the forker's.
func (f *forker) next() (forkRequest, bool) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if len(f.waiting) == 0 {
		f.threads--
		return forkRequest{}, false
	}
	req := f.waiting[0]
	f.waiting = slices.Delete(f.waiting, 0, 1)
	return req, true
}

// serve forks until no request waits, and reports whether the thread has then got home.
func (f *forker) serve() bool {
	answerLast := func() {}
	for {
		req, ok := f.next()
		if !ok {
			defer answerLast()
			return f.goHome() == nil
		}
		err := enter(req.groups)
		if err != nil {
			err = errors.Join(err, f.goHome())
		}
		answerLast()

		if err == nil {
			err = req.fork()
		}
		answerLast = func() { req.done <- err }
	}
}

func enter(groups []Group) error {
	for _, g := range groups {
		if err := writeFile(g.file("tasks"), callingThread); err != nil {
			return fmt.Errorf("entering the task's cgroup: %w", err)
		}
	}
	return nil
}

func (f *forker) goHome() error {
	var errs []error
	for _, home := range f.homes {
		_, err := home.WriteString(callingThread)
		errs = append(errs, err)
	}
	return errors.Join(errs...)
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
