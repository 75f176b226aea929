package rig

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"runtime"
	"slices"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"muster/internal/testing/expect"
)

// threadNamespace is the network namespace of the calling thread.
const threadNamespace = "/proc/thread-self/ns/net"

// namespace is a network namespace with no name. It is held by a descriptor
// and by the processes in it, so it goes when they do.
type namespace struct {
	tb   testing.TB
	path string
}

func newNamespace(tb testing.TB) *namespace {
	tb.Helper()
	file, err := returningHome(func() (*os.File, error) {
		if err := unix.Unshare(unix.CLONE_NEWNET); err != nil {
			return nil, err
		}
		return os.Open(threadNamespace)
	})
	expect.SkipUnless(tb, !errors.Is(err, os.ErrPermission), "root, to make network namespaces")
	expect.NoError(tb, err)
	tb.Cleanup(func() { file.Close() })
	return &namespace{tb: tb, path: fmt.Sprintf("/proc/%d/fd/%d", os.Getpid(), file.Fd())}
}

// inNamespace calls open in a namespace, where the socket that it makes then stays.
func inNamespace[T any](ns *namespace, open func() (T, error)) (socket T, err error) {
	there, err := os.Open(ns.path)
	if err != nil {
		return socket, err
	}
	defer there.Close()
	return returningHome(func() (T, error) {
		if err := unix.Setns(int(there.Fd()), unix.CLONE_NEWNET); err != nil {
			return socket, err
		}
		return open()
	})
}

// returningHome calls a function that moves its thread to another network namespace,
// and then moves the thread back. Letting the thread end instead would kill
// the processes that it has started, by their Pdeathsig.
func returningHome[T any](move func() (T, error)) (result T, err error) {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	home, err := os.Open(threadNamespace)
	if err != nil {
		return result, err
	}
	defer home.Close()

	result, err = move()
	if !hasLeft(home) { // perhaps for want of the right to, which going back also needs
		return result, err
	}
	if err := unix.Setns(int(home.Fd()), unix.CLONE_NEWNET); err != nil {
		panic(fmt.Errorf("a thread is stranded in a network namespace: %w", err))
	}
	return result, err
}

// hasLeft reports whether the calling thread may be in another network namespace than home.
func hasLeft(home *os.File) bool {
	was, _ := home.Stat()
	is, _ := os.Stat(threadNamespace)
	return !os.SameFile(was, is)
}

// enter makes cmd run in the namespace, under the pid that it starts with.
// `ip netns exec` would hide the cgroup mounts from it.
func (ns *namespace) enter(cmd *exec.Cmd) *exec.Cmd {
	args := []string{"--net=" + ns.path}
	if attr := cmd.SysProcAttr; attr != nil && attr.Credential != nil { // Only root can enter.
		args = append(args, fmt.Sprint("--setuid=", attr.Credential.Uid), fmt.Sprint("--setgid=", attr.Credential.Gid))
		attr.Credential = nil
	}
	inside := exec.Command("nsenter", slices.Concat(args, []string{"--", cmd.Path}, cmd.Args[1:])...)
	inside.Env, inside.SysProcAttr = cmd.Env, cmd.SysProcAttr
	return inside
}

// run runs a program in the namespace with that input, and ends the test if it fails.
func (ns *namespace) run(input, program string, args ...string) {
	ns.tb.Helper()
	cmd := ns.enter(exec.Command(program, args...))
	cmd.Stdin = strings.NewReader(input + "\n")
	if out, err := cmd.CombinedOutput(); err != nil {
		ns.tb.Fatalf("%s: %v\n%s\n%s", cmd, err, input, out)
	}
}
