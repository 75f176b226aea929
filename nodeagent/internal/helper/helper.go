// Package helper runs the small processes that serve a node's tasks while its agent is down.
//
// A helper is this binary, with a hidden command. It holds a lock on a file for
// as long as it lives, by which any later agent finds it. It shares that with a successor. It has no state of its own.
package helper

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

const (
	// ready is what a helper prints once it serves. Anything else is why it cannot.
	ready = "ready\n"
	// startTimeout bounds the wait for that.
	startTimeout = 30 * time.Second
)

// Process is a helper, which may or may not run. It is the path of its lock file.
type Process string

// Run is the helper's own side. It calls setUp, tells the agent how that went, and then calls serve.
func (p Process) Run(setUp func() (serve func() error, err error)) error {
	// The descriptor stays open, and so the lock held, for the life of the process.
	lock, err := unix.Open(string(p), unix.O_RDWR|unix.O_CREAT|unix.O_CLOEXEC, 0o600)
	if err == nil {
		err = unix.FcntlFlock(uintptr(lock), unix.F_SETLK, &unix.Flock_t{Type: unix.F_RDLCK})
	}
	var serve func() error
	if err != nil {
		err = fmt.Errorf("%s: %w", p, err)
	} else {
		serve, err = setUp()
	}
	if err != nil {
		fmt.Print(err)
		return err
	}

	fmt.Print(ready)
	os.Stdout.Close()
	return serve()
}

// Start runs a hidden command that calls Run, and returns once that serves.
func (p Process) Start(command string, args ...string) error {
	// This path leads to the running build, even if its file has been replaced.
	return p.StartProgram("/proc/self/exe", nil, command, args...)
}

// StartProgram is Start for any build. The helper has the files from descriptor 3 on.
func (Process) StartProgram(program string, files []*os.File, command string, args ...string) error {
	cmd := exec.Command(program, append([]string{command}, args...)...)
	cmd.ExtraFiles = files
	cmd.Args[0] = "muster"
	cmd.Dir = "/"
	cmd.SysProcAttr = &syscall.SysProcAttr{Setsid: true}
	report, err := cmd.StdoutPipe()
	if err == nil {
		err = cmd.Start()
	}
	if err != nil {
		return err
	}

	defer time.AfterFunc(startTimeout, func() { _ = cmd.Process.Kill() }).Stop()
	said, _ := io.ReadAll(report) // What could not be read is not "ready".
	go func() { _ = cmd.Wait() }()
	if string(said) != ready {
		return errors.New(cmp.Or(string(said), "muster "+command+" has ended without a word"))
	}
	return nil
}

// Runs reports whether the helper is there.
func (p Process) Runs() bool { return p.pid() > 0 }

func (p Process) pid() int {
	file, err := os.Open(string(p))
	if err != nil {
		return 0
	}
	defer file.Close()
	lock := unix.Flock_t{Type: unix.F_WRLCK}
	if unix.FcntlFlock(file.Fd(), unix.F_GETLK, &lock) != nil || lock.Type == unix.F_UNLCK {
		return 0
	}
	return int(lock.Pid)
}

// Wait returns when the helper does not run, or ctx has ended.
func (p Process) Wait(ctx context.Context) {
	if pid := p.pid(); pid > 0 {
		awaitExit(ctx, pid)
	}
}

// Stop kills the helper, if it runs.
func (p Process) Stop() {
	for pid := p.pid(); pid > 0 && unix.Kill(pid, unix.SIGKILL) == nil; pid = p.pid() {
		awaitExit(context.Background(), pid)
	}
}

// StopWithin is Stop for a helper that is first asked to end by itself.
func (p Process) StopWithin(grace time.Duration) {
	ctx, cancel := context.WithTimeout(context.Background(), grace)
	defer cancel()
	for pid := p.pid(); pid > 0 && ctx.Err() == nil && unix.Kill(pid, unix.SIGTERM) == nil; pid = p.pid() {
		awaitExit(ctx, pid)
	}
	p.Stop()
}

// awaitExit returns when a process, which need not be a child, has ended, or when ctx has.
func awaitExit(ctx context.Context, pid int) {
	fd, err := unix.PidfdOpen(pid, 0)
	if err != nil {
		return
	}
	_ = unix.SetNonblock(fd, true) // It fails only for a bad descriptor.
	process := os.NewFile(uintptr(fd), "process")
	defer process.Close()
	defer context.AfterFunc(ctx, func() { _ = process.SetDeadline(time.Unix(0, 1)) })()

	if raw, err := process.SyscallConn(); err == nil {
		_ = raw.Read(func(fd uintptr) bool { // An error is the end of ctx.
			ready, _ := unix.Poll([]unix.PollFd{{Fd: int32(fd), Events: unix.POLLIN}}, 0)
			return ready > 0
		})
	}
}
