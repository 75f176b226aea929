package rig

import (
	"bytes"
	"os"
	"os/exec"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"muster/internal/base/textfmt"
	"muster/internal/testing/expect"
)

// Process is a program that a test has started. It is killed when the test ends.
type Process struct {
	tb       testing.TB
	cmd      *exec.Cmd
	out, err syncBuffer
	exited   chan struct{}
	awaited  bool // the test has taken the result, so the cleanup need not log the output
}

// Command prepares a run of muster that sees none of this user's own settings.
func Command(tb testing.TB, args ...string) *exec.Cmd {
	tb.Helper()
	cmd := exec.Command(Binary(tb), args...)
	cmd.Env = []string{
		"PATH=" + os.Getenv("PATH"),
		"HOME=" + scratch,
		"TMPDIR=" + scratch,
		"USER=tester",
		"GORACE=atexit_sleep_ms=0",
		"DOCKER_HOST=" + noEngine(),
	}
	return cmd
}

// Spawn starts cmd.
func Spawn(tb testing.TB, cmd *exec.Cmd) *Process {
	tb.Helper()
	p := spawn(tb, cmd, syscall.SIGKILL)
	tb.Cleanup(func() {
		if !p.awaited && tb.Failed() && !slices.Contains(cmd.Args, "agent") {
			tb.Logf("%s has said:\n%s%s", cmd, textfmt.Truncate(p.Stdout(), 4000), p.Stderr())
		}
		p.Kill()
	})
	return p
}

// spawn starts cmd, and leaves it to the caller to end it. If the test
// binary dies first, the process is sent the signal ifOrphaned.
func spawn(tb testing.TB, cmd *exec.Cmd, ifOrphaned syscall.Signal) *Process {
	tb.Helper()
	p := &Process{tb: tb, cmd: cmd, exited: make(chan struct{})}
	cmd.Stdout, cmd.Stderr = &p.out, &p.err
	if cmd.SysProcAttr == nil {
		cmd.SysProcAttr = &syscall.SysProcAttr{}
	}
	cmd.SysProcAttr.Pdeathsig = ifOrphaned
	expect.NoError(tb, cmd.Start())
	go func() {
		defer close(p.exited)
		_ = cmd.Wait() // Process.Wait reports the exit code
	}()
	return p
}

// Pid returns the process's id.
func (p *Process) Pid() int { return p.cmd.Process.Pid }

// Signal signals the process, if it is still there.
func (p *Process) Signal(s syscall.Signal) { _ = p.cmd.Process.Signal(s) }

// Kill is kill -9, and returns when the process is gone.
func (p *Process) Kill() {
	p.Signal(syscall.SIGKILL)
	<-p.exited
}

// Running reports whether the process has yet to exit.
func (p *Process) Running() bool {
	select {
	case <-p.exited:
		return false
	default:
		return true
	}
}

// Stdout returns what the process has written to standard output so far.
func (p *Process) Stdout() string { return p.out.String() }

// Stderr returns what the process has written to standard error so far.
func (p *Process) Stderr() string { return p.err.String() }

// Wait returns how the process ended.
func (p *Process) Wait() Result {
	p.tb.Helper()
	p.awaited = true
	select {
	case <-p.exited:
	case <-time.After(expect.Timeout):
		p.tb.Fatalf("%s hangs:\n%s%s", p.cmd, p.Stdout(), p.Stderr())
	}
	return Result{tb: p.tb, command: p.cmd.String(), Code: p.cmd.ProcessState.ExitCode(), Stdout: p.Stdout(), Stderr: p.Stderr()}
}

// Result is how a command ended.
type Result struct {
	tb      testing.TB
	command string

	Code           int
	Stdout, Stderr string
}

// Exits checks the exit code, and that the output holds each of the parts.
func (r Result) Exits(code int, parts ...string) Result {
	r.tb.Helper()
	if r.Code != code || strings.Contains(r.Stderr, "goroutine ") {
		r.tb.Fatalf("%s exited with %d, want %d:\n%s%s", r.command, r.Code, code, r.Stdout, r.Stderr)
	}
	expect.Contains(r.tb, r.Stdout+r.Stderr, parts...)
	return r
}

// Run runs muster without pointing it at any node.
func Run(tb testing.TB, args ...string) Result {
	tb.Helper()
	return Spawn(tb, Command(tb, args...)).Wait()
}

// syncBuffer holds output that can be read while it is written.
type syncBuffer struct {
	mu   sync.Mutex
	text bytes.Buffer
}

func (b *syncBuffer) Write(p []byte) (int, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.text.Write(p)
}

func (b *syncBuffer) String() string {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.text.String()
}
