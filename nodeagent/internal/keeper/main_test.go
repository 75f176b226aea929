package keeper

import (
	"context"
	"crypto/rand"
	"fmt"
	"log/slog"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"google.golang.org/protobuf/types/known/durationpb"

	"muster/internal/base/unixsock"
	"muster/internal/testing/expect"
	"muster/pb"
)

// TestMain lets the test binary be the keeper, since a Client starts its own executable as one.
func TestMain(m *testing.M) {
	if len(os.Args) == 5 && os.Args[1] == "keeper" {
		if err := Run(os.Args[3], os.Args[4] == "--ephemeral=true", slog.Default()); err != nil {
			fmt.Fprintln(os.Stderr, err)
			os.Exit(1)
		}
		return
	}
	os.Setenv("GORACE", "atexit_sleep_ms=0") // Under the race detector, each keeper would take a second to exit.
	m.Run()
}

// node is an agent's view of a real keeper, with one task.
type node struct {
	*Client
	t   *testing.T
	ctx context.Context
	dir string
	ref *pb.TaskRef
}

func newNode(t *testing.T) *node {
	ctx, cancel := context.WithTimeout(t.Context(), expect.Timeout)
	t.Cleanup(cancel)
	return &node{t: t, ctx: ctx, dir: t.TempDir(), ref: &pb.TaskRef{Alloc: rand.Text(), Task: "main"}}
}

// connect attaches to a keeper. The function that it returns detaches, kills
// the keeper unless it is ephemeral, and waits for it to exit.
func (n *node) connect(ephemeral bool) (disconnect func()) {
	client, err := Connect(n.ctx, n.dir, ephemeral, slog.New(slog.DiscardHandler))
	expect.NoError(n.t, err)
	n.Client = client
	disconnect = sync.OnceFunc(func() {
		pid := n.keeperPid()
		client.Close()
		if !ephemeral && pid != 0 {
			_ = syscall.Kill(pid, syscall.SIGKILL)
		}
		n.waitForExit(pid)
	})
	n.t.Cleanup(func() {
		disconnect()
		expect.NoError(n.t, KillLeftovers(n.dir))
	})
	return disconnect
}

func newConnectedNode(t *testing.T) *node {
	n := newNode(t)
	n.connect(true)
	return n
}

// keeperPid returns zero if there is no keeper.
func (n *node) keeperPid() int { return unixsock.ListenerPID(socketPath(n.dir)) }

func (n *node) killKeeper() {
	pid := n.keeperPid()
	if pid == 0 {
		n.t.Fatal("there is no keeper")
	}
	expect.NoError(n.t, syscall.Kill(pid, syscall.SIGKILL))
	n.waitForExit(pid)
}

func killCommand(cmd *exec.Cmd) {
	_ = cmd.Process.Kill()
	_ = cmd.Wait()
}

func alive(pid int) bool {
	p, ok := readStat(pid)
	return ok && !p.zombie
}

func (n *node) waitForExit(pid int) {
	expect.Eventually(n.t, fmt.Sprint("process ", pid, " to end"), func() bool { return !alive(pid) })
}

func (n *node) start(attempt uint32, path string, args ...string) *pb.Process {
	p, err := n.Start(n.ctx, &pb.StartRequest{
		Ref:     n.ref,
		Attempt: attempt,
		Path:    path,
		Argv:    append([]string{path}, args...),
		Dir:     n.dir,
		Env:     []string{"PATH=" + os.Getenv("PATH"), "KEY=value"},
		Memory:  32,
		LogDir:  n.dir,
		Logs:    &pb.Logs{MaxFiles: 2, MaxFileSize: 1},
	})
	expect.NoError(n.t, err)
	return p
}

func (n *node) startScript(attempt uint32, script string) *pb.Process {
	return n.start(attempt, "/bin/sh", "-c", script)
}

func (n *node) stopFirstAttempt(timeout time.Duration) {
	req := &pb.StopRequest{Ref: n.ref, Attempt: 1, Signal: uint32(syscall.SIGTERM), Timeout: durationpb.New(timeout)}
	_, err := n.Stop(n.ctx, req)
	expect.NoError(n.t, err)
}

// expectExit waits for the task to end, and checks that the printed form of how it ended contains want.
func (n *node) expectExit(want string) *pb.Process {
	n.t.Helper()
	p, err := n.Wait(n.ctx, n.ref)
	expect.NoError(n.t, err)
	if got := fmt.Sprintf("%+v", p.Exit.GetHow()); !strings.Contains(got, want) {
		n.t.Errorf("the task ended with %s, want %s", got, want)
	}
	return p
}

func (n *node) readFile(name string) string {
	content, _ := os.ReadFile(filepath.Join(n.dir, name))
	return string(content)
}

func (n *node) expectOutput(want string) {
	n.t.Helper()
	if got := n.readFile("main.stdout.0"); got != want {
		n.t.Errorf("the output is %q, want %q", got, want)
	}
}

// waitForPid returns the pid that the task writes to a file.
func (n *node) waitForPid(file string) (pid int) {
	expect.Eventually(n.t, "the file "+file, func() bool {
		pid, _ = strconv.Atoi(strings.TrimSpace(n.readFile(file)))
		return pid != 0
	})
	return pid
}

// waitForRelease is a shell command that blocks until the test calls release.
const waitForRelease = "until test -f go; do sleep 0.01; done"

func (n *node) release() {
	expect.NoError(n.t, os.WriteFile(filepath.Join(n.dir, "go"), nil, 0o600))
}
