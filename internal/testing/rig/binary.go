// Package rig runs clusters of the built binary for tests and benchmarks, and
// leaves no process, cgroup or file behind. Each node has a loopback address of
// its own, so clusters that run side by side never share a port.
package rig

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"muster/internal/base/textfmt"
	"muster/internal/testing/expect"
)

var (
	scratch string // readable by every user
	build   = sync.OnceValue(func() error {
		cmd := exec.Command("go", "build", "-ldflags=-w", "-o", filepath.Join(scratch, "muster"), "muster")
		cmd.Env = append(os.Environ(), "CGO_ENABLED=0")
		if os.Getenv("MUSTER_TEST_RACE") != "" {
			cmd.Env = append(cmd.Env, "CGO_ENABLED=1", "GOFLAGS=-race")
		}
		if out, err := cmd.CombinedOutput(); err != nil {
			return fmt.Errorf("building muster: %w\n%s", err, out)
		}
		return nil
	})
)

// Main is the TestMain of a package that uses the rig.
func Main(m *testing.M) {
	if len(os.Args) > 1 && os.Args[1] == ServeArgument {
		os.Exit(serve())
	}
	var err error
	if scratch, err = os.MkdirTemp("", "muster-rig-"); err == nil {
		err = os.Chmod(scratch, 0o755)
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
	os.Setenv("DOCKER_HOST", noEngine())
	code := m.Run()
	_ = os.RemoveAll(scratch)
	os.Exit(code)
}

// noEngine keeps every test away from the machine's own Docker engine.
func noEngine() string { return "unix://" + filepath.Join(scratch, "no-engine.sock") }

// Binary returns the path of the binary, which it builds on the first call.
func Binary(tb testing.TB) string {
	tb.Helper()
	expect.NoError(tb, build())
	return filepath.Join(scratch, "muster")
}

// TempDir is testing's, with a short path that any user can enter. The tasks of a
// node that was started earlier outlive its cleanup, so Main removes what they add.
func TempDir(tb testing.TB) string {
	tb.Helper()
	dir, err := os.MkdirTemp(scratch, "")
	expect.NoError(tb, errors.Join(err, os.Chmod(dir, 0o755)))
	tb.Cleanup(func() { _ = os.RemoveAll(dir) })
	return dir
}

// ownDir is for a node or an engine, which fails the test if it leaves a writer or a mount there.
func ownDir(tb testing.TB) string {
	tb.Helper()
	dir := TempDir(tb)
	tb.Cleanup(func() { expect.NoError(tb, os.RemoveAll(dir)) })
	return dir
}

// File writes a file that lasts as long as the test, and returns its path.
func File(tb testing.TB, name, content string) string {
	tb.Helper()
	path := filepath.Join(TempDir(tb), name)
	expect.NoError(tb, os.WriteFile(path, []byte(content), 0o644))
	return path
}

// Process is a program that a test has started. It is killed when the test ends.
type Process struct {
	tb       testing.TB
	cmd      *exec.Cmd
	out, err transcript
	exited   chan struct{}
	awaited  bool
}

// Command prepares a run of muster that sees none of this user's own settings.
func Command(tb testing.TB, args ...string) *exec.Cmd {
	tb.Helper()
	cmd := exec.Command(Binary(tb), args...)
	cmd.Env = []string{"PATH=" + os.Getenv("PATH"), "HOME=" + scratch, "TMPDIR=" + scratch, "USER=tester", "GORACE=atexit_sleep_ms=0", "DOCKER_HOST=" + noEngine()}
	return cmd
}

// Spawn starts cmd.
func Spawn(tb testing.TB, cmd *exec.Cmd) *Process {
	tb.Helper()
	p := spawn(tb, cmd, syscall.SIGKILL)
	tb.Cleanup(func() {
		if !p.awaited && tb.Failed() && !slices.Contains(cmd.Args, "agent") {
			tb.Logf("%s has said:\n%s%s", cmd, textfmt.Clip(p.Stdout(), 4000), p.Stderr())
		}
		p.Kill()
	})
	return p
}

// spawn leaves the ending of the process to its caller, or to the signal if the test dies.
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
		_ = cmd.Wait() // the exit code says it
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

// Stdout returns what the process has printed so far.
func (p *Process) Stdout() string { return p.out.String() }

// Stderr returns what the process has said so far.
func (p *Process) Stderr() string { return p.err.String() }

// Wait returns how the process ended.
func (p *Process) Wait() Result {
	p.tb.Helper()
	p.awaited = true
	select {
	case <-p.exited:
	case <-time.After(expect.Patience):
		p.tb.Fatalf("%s hangs:\n%s%s", p.cmd, p.Stdout(), p.Stderr())
	}
	return Result{p.tb, p.cmd.String(), p.cmd.ProcessState.ExitCode(), p.Stdout(), p.Stderr()}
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

// Run runs muster with no node in mind.
func Run(tb testing.TB, args ...string) Result {
	tb.Helper()
	return Spawn(tb, Command(tb, args...)).Wait()
}

// transcript is output that can be read while it is written.
type transcript struct {
	mu   sync.Mutex
	text bytes.Buffer
}

func (t *transcript) Write(p []byte) (int, error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.text.Write(p)
}

func (t *transcript) String() string {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.text.String()
}
