package network

import (
	"errors"
	"os"
	"runtime"
	"strings"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

// ownNamespace leads to the network namespace of the calling thread.
const ownNamespace = "/proc/thread-self/ns/net"

// namespace is the path on which a network namespace is mounted, which keeps it alive with no process in it.
type namespace string

func (n namespace) exists() bool {
	var filesystem unix.Statfs_t
	return unix.Statfs(string(n), &filesystem) == nil && filesystem.Type == unix.NSFS_MAGIC
}

// is reports whether an open namespace is this one.
func (n namespace) is(other *os.File) bool {
	own, err := os.Stat(string(n))
	others, otherErr := other.Stat()
	return err == nil && otherErr == nil && os.SameFile(own, others)
}

// create mounts a namespace that is open, or with nil a new one.
func (n namespace) create(from *os.File) error {
	if from != nil && namespace(ownNamespace).is(from) {
		return errors.New("the alloc has been given the host's own network namespace")
	}
	if err := os.WriteFile(string(n), nil, 0o600); err != nil {
		return err
	}
	move := unshare
	if from != nil {
		move = func() error { return enter(from) }
	}
	return onMovedThread(move, func() error {
		if err := unix.Mount(ownNamespace, string(n), "", unix.MS_BIND, ""); err != nil {
			return os.NewSyscallError("mount", err)
		}
		return netlink.LinkSetUp(&netlink.Device{LinkAttrs: netlink.LinkAttrs{Name: "lo"}})
	})
}

func unshare() error { return os.NewSyscallError("unshare", unix.Unshare(unix.CLONE_NEWNET)) }

// remove lets the namespace go, which it does once no process is in it.
func (n namespace) remove() {
	_ = unix.Unmount(string(n), unix.MNT_DETACH) // It may not be there.
	_ = os.Remove(string(n))
}

// do calls f on a thread that is in the namespace. The sockets that f makes stay there. The goroutines that it starts are not there.
func (n namespace) do(f func() error) error {
	file, err := os.Open(string(n))
	if err != nil {
		return err
	}
	defer file.Close()
	return onMovedThread(func() error { return enter(file) }, f)
}

func enter(namespace *os.File) error {
	return os.NewSyscallError("setns", unix.Setns(int(namespace.Fd()), unix.CLONE_NEWNET))
}

// onMovedThread calls move and then f on one thread, and moves that back. A thread that cannot be moved back is ended.
func onMovedThread(move, f func() error) error {
	result := make(chan error)
	go func() {
		runtime.LockOSThread()
		home, err := os.Open(ownNamespace)
		if err == nil {
			defer home.Close()
			err = move()
		}
		if err != nil {
			runtime.UnlockOSThread()
			result <- err
			return
		}

		err = f()
		if enter(home) == nil {
			runtime.UnlockOSThread()
		}
		result <- err
	}()
	return <-result
}

// sysctlDir has the network settings of the calling thread's namespace.
const sysctlDir = "/proc/sys/net/"

// sysctl returns a setting such as ipv4/ip_forward, or "" if there is none.
func sysctl(name string) string {
	value, _ := os.ReadFile(sysctlDir + name)
	return strings.TrimSpace(string(value))
}

func setSysctl(name, value string) error {
	if sysctl(name) == value {
		return nil // The file may be read-only, as in a container.
	}
	return os.WriteFile(sysctlDir+name, []byte(value), 0)
}
