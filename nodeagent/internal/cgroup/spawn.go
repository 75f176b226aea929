package cgroup

import (
	"errors"
	"fmt"
	"os"
	"runtime"
	"syscall"
)

// Spawn calls fork so that the child is in the groups from its first instruction. fork must
// start the process on the calling goroutine, with attr. That goroutine is locked to its thread.
func (gs Groups) Spawn(attr *syscall.SysProcAttr, fork func() error) error {
	v1 := gs.all()
	if gs.Primary != "" && gs.Primary.isV2() {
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
		return spawnV1(v1, fork)
	}
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	return fork()
}

// spawnV1 forks from a thread that has entered the groups. Version 1 cannot clone
// into a group, but a child is born in the group of the thread that forks it, and
// one thread can change its group without the rest of its process.
func spawnV1(groups []Group, fork func() error) error {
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

		// The thread goes back to the parent of the Root, where it came from.
		var leaveErr error
		for _, g := range groups {
			leaveErr = errors.Join(leaveErr, g.parent().parent().addCallingThread())
		}
		done <- err
		return leaveErr == nil
	})
	return <-done
}

func (g Group) addCallingThread() error { return writeFile(g.file("tasks"), "0") }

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
