// Package sandbox starts a process as another user, on certain cores, or in
// namespaces of its own. It also starts the commands that are run beside a task.
//
// Go can run no code between a fork and an exec. So Muster starts its own
// executable as a helper, which sets everything up and then becomes the task by
// exec: no helper stays behind.
//
// The parent and the helper talk over a socket pair, the [Link]:
//
//  1. The parent sends the pb.StartRequest.
//  2. The helper sets up its mounts, or joins those of a running task, and sends a zero byte.
//  3. The parent moves the helper into the task's cgroup, and sends a byte back.
//  4. The helper takes its cores and its user, and execs the program, which closes the link.
//
// A helper that fails at any step sends the text of its error and exits. One
// whose parent is gone reads the end of the link, and exits too.
package sandbox

import (
	"errors"
	"fmt"
	"os"
	"runtime"

	"golang.org/x/sys/unix"

	"muster/pb"
)

// Program is the helper's executable. Start it with Argv, an empty environment, and the far end of a Link as descriptor 3.
const Program = "/proc/self/exe"

// These are the descriptors that the helper inherits.
const (
	linkFD = 3
	joinFD = 4
)

// Argv returns the helper's arguments. With join, the helper makes no sandbox,
// but enters that of the process whose pidfd is its descriptor 4.
func Argv(join bool) []string { return []string{os.Args[0], "sandbox", fmt.Sprintf("--join=%t", join)} }

// Cloneflags returns the new namespaces that the helper must be started in.
func Cloneflags(box *pb.Sandbox) (flags uintptr) {
	if box.Hidden != "" {
		flags |= unix.CLONE_NEWNS
	}
	if box.Isolation != nil && !box.Isolation.HostPid {
		flags |= unix.CLONE_NEWPID
	}
	if box.Isolation != nil && !box.Isolation.HostIpc {
		flags |= unix.CLONE_NEWIPC
	}
	return flags
}

// Supported returns nil if this process can isolate another, and otherwise the reason why not.
func Supported() error {
	if os.Geteuid() != 0 {
		return errors.New("the agent is not root")
	}
	tree, err := cloneTree(&pb.Mount{Source: "/proc", Readonly: true})
	if errors.Is(err, unix.ENOSYS) {
		return errors.New("it needs Linux 5.12 or later")
	}
	if err != nil {
		return fmt.Errorf("the agent may not mount: %w", err)
	}
	return unix.Close(tree)
}

// StartInPIDNamespace calls start so that the child which it forks is in the PID namespace of the process with that pidfd.
// The helper cannot join that namespace itself, because setns moves only the caller's later children into it.
func StartInPIDNamespace(pidfd int, start func() error) error {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	original, err := os.Open("/proc/self/ns/pid")
	if err != nil {
		return err
	}
	defer original.Close()

	if err := unix.Setns(pidfd, unix.CLONE_NEWPID); err != nil {
		return fmt.Errorf("entering the task's sandbox: %w", err)
	}
	startErr := start()
	if err := unix.Setns(int(original.Fd()), unix.CLONE_NEWPID); err != nil {
		// The thread is stuck in the task's namespace. A second lock outlasts the deferred unlock, so no other goroutine gets it.
		runtime.LockOSThread()
	}
	return startErr
}
