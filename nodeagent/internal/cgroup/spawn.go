package cgroup

import (
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"syscall"
)

// Spawn calls fork so that the child is in the group from its first instruction.
// fork must start the process on the calling goroutine, with attr.
func (g Group) Spawn(attr *syscall.SysProcAttr, fork func() error) error {
	switch {
	case g == "":
		return fork()
	case g.isV2():
		return g.spawnV2(attr, fork)
	default:
		return g.spawnV1(fork)
	}
}

func (g Group) spawnV2(attr *syscall.SysProcAttr, fork func() error) error {
	dir, err := os.Open(string(g))
	if err != nil {
		return err
	}
	defer dir.Close()
	attr.UseCgroupFD = true
	attr.CgroupFD = int(dir.Fd())
	return fork()
}

// spawnV1 forks from a thread that has entered the group. Version 1 cannot clone
// into a group, but a child is born in the group of the thread that forks it, and
// one thread can change its group without the rest of its process.
func (g Group) spawnV1(fork func() error) error {
	const callingThread = "0"
	// The thread must leave for a group that it may write to, as it may to the parent of the Root.
	outside := Group(filepath.Dir(filepath.Dir(string(g))))

	done := make(chan error, 1)
	go onSpareThread(func() (reusable bool) {
		if err := writeFile(g.file("tasks"), callingThread); err != nil {
			done <- fmt.Errorf("entering the task's cgroup: %w", err)
			return true
		}
		forkErr := fork()
		leaveErr := writeFile(outside.file("tasks"), callingThread)
		done <- forkErr
		return leaveErr == nil
	})
	return <-done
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
