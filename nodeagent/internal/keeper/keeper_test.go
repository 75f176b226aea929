package keeper

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/durationpb"

	"muster/internal/base/recordfile"
	"muster/internal/base/unixsock"
	"muster/internal/testing/expect"
	"muster/nodeagent/internal/driver"
	"muster/pb"
)

func TestMain(m *testing.M) {
	if len(os.Args) == 5 && os.Args[1] == "keeper" {
		if err := Run(os.Args[3], os.Args[4] == "--ephemeral=true", slog.Default()); err != nil {
			fmt.Fprintln(os.Stderr, err)
			os.Exit(1)
		}
		return
	}
	os.Setenv("GORACE", "atexit_sleep_ms=0") // or each keeper lingers for a second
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
	ctx, cancel := context.WithTimeout(t.Context(), expect.Patience)
	t.Cleanup(cancel)
	return &node{t: t, ctx: ctx, dir: t.TempDir(), ref: &pb.TaskRef{Alloc: rand.Text(), Task: "main"}}
}

// connect returns a function that lets go of the keeper and waits for it to exit.
func (n *node) connect(ephemeral bool) (leave func()) {
	client, err := Connect(n.ctx, n.dir, ephemeral, slog.New(slog.DiscardHandler))
	expect.NoError(n.t, err)
	n.Client = client
	leave = sync.OnceFunc(func() {
		pid := n.keeperPid()
		client.Close()
		if !ephemeral && pid != 0 {
			_ = syscall.Kill(pid, syscall.SIGKILL)
		}
		n.awaitEnd(pid)
	})
	n.t.Cleanup(func() {
		leave()
		expect.NoError(n.t, Sweep(n.dir))
	})
	return leave
}

func connected(t *testing.T) *node {
	n := newNode(t)
	n.connect(true)
	return n
}

// keeperPid returns zero if there is no keeper.
func (n *node) keeperPid() (pid int) {
	conn, err := unixsock.Dial(context.Background(), socketPath(n.dir))
	if err != nil {
		return 0
	}
	defer conn.Close()
	raw, err := conn.(*net.UnixConn).SyscallConn()
	expect.NoError(n.t, err)
	expect.NoError(n.t, raw.Control(func(fd uintptr) {
		if peer, err := syscall.GetsockoptUcred(int(fd), syscall.SOL_SOCKET, syscall.SO_PEERCRED); err == nil {
			pid = int(peer.Pid)
		}
	}))
	return pid
}

func (n *node) killKeeper() {
	pid := n.keeperPid()
	if pid == 0 {
		n.t.Fatal("there is no keeper")
	}
	expect.NoError(n.t, syscall.Kill(pid, syscall.SIGKILL))
	n.awaitEnd(pid)
}

func alive(pid int) bool {
	p, ok := readStat(pid)
	return ok && !p.zombie
}

func (n *node) awaitEnd(pid int) {
	expect.Eventually(n.t, fmt.Sprint("process ", pid, " to end"), func() bool { return !alive(pid) })
}

func (n *node) run(attempt uint32, path string, args ...string) *pb.Process {
	p, err := n.Start(n.ctx, &pb.StartRequest{
		Ref: n.ref, Attempt: attempt, Path: path, Argv: append([]string{path}, args...), Dir: n.dir,
		Env: []string{"PATH=" + os.Getenv("PATH"), "KEY=value"}, Memory: 32, LogDir: n.dir, Logs: &pb.Logs{MaxFiles: 2, MaxFileSize: 1},
	})
	expect.NoError(n.t, err)
	return p
}

func (n *node) sh(attempt uint32, script string) *pb.Process {
	return n.run(attempt, "/bin/sh", "-c", script)
}

func (n *node) stopFirstAttempt(timeout time.Duration) {
	_, err := n.Stop(n.ctx, &pb.StopRequest{Ref: n.ref, Attempt: 1, Signal: uint32(syscall.SIGTERM), Timeout: durationpb.New(timeout)})
	expect.NoError(n.t, err)
}

func (n *node) expectExit(want string) *pb.Process {
	n.t.Helper()
	p, err := n.Wait(n.ctx, n.ref)
	expect.NoError(n.t, err)
	if got := fmt.Sprintf("%+v", p.Exit.GetHow()); !strings.Contains(got, want) {
		n.t.Errorf("the task ended with %s, want %s", got, want)
	}
	return p
}

func (n *node) read(name string) string {
	content, _ := os.ReadFile(filepath.Join(n.dir, name))
	return string(content)
}

func (n *node) expectOutput(want string) {
	n.t.Helper()
	if got := n.read("main.stdout.0"); got != want {
		n.t.Errorf("the output is %q, want %q", got, want)
	}
}

// awaitPid returns the pid that the task writes to a file.
func (n *node) awaitPid(file string) (pid int) {
	expect.Eventually(n.t, "the file "+file, func() bool {
		pid, _ = strconv.Atoi(strings.TrimSpace(n.read(file)))
		return pid != 0
	})
	return pid
}

// held makes a script wait for release.
const held = "until test -f go; do sleep 0.01; done"

func (n *node) release() {
	expect.NoError(n.t, os.WriteFile(filepath.Join(n.dir, "go"), nil, 0o600))
}

func TestExitAndOutputOutliveTheKeeper(t *testing.T) {
	n := connected(t)
	n.sh(1, `cat; printf $KEY; echo oops >&2; exit 3`)
	before := n.expectExit("{Code:3}")
	n.expectOutput("value\n")
	expect.Contains(t, n.read("main.stderr.0"), "oops\n")

	n.killKeeper()
	if after := n.expectExit("{Code:3}"); !proto.Equal(before, after) {
		t.Errorf("the record was %v, and is now %v", before, after)
	}
}

func TestEachAttemptStartsOnce(t *testing.T) {
	n := connected(t)
	first := n.sh(1, "echo 1; echo $$ > ready; exec sleep 600")
	for _, attempt := range []uint32{1, 2} {
		if again := n.sh(attempt, "echo while it runs"); again.Pid != first.Pid {
			t.Errorf("attempt %d started beside the first", attempt)
		}
	}
	n.awaitPid("ready")
	n.stopFirstAttempt(time.Hour)
	n.sh(1, "echo after it ended")
	n.expectExit("{Signal:15}")

	n.sh(2, held+"; echo 2")
	n.stopFirstAttempt(0) // a late repeat must not hit the next attempt
	n.release()
	n.expectExit("{Code:0}")
	n.sh(1, "echo out of order")
	n.expectExit("{Code:0}")
	n.expectOutput("1\n2\n")
}

func TestNewKeeperAdoptsATaskAndItsOutput(t *testing.T) {
	n := newNode(t)
	leave := n.connect(false)
	first := n.sh(1, held+"; echo unattended; echo $$ > ready; exec sleep 600")
	leave()
	n.release()
	n.awaitPid("ready")

	n.connect(true)
	expect.Eventually(t, "the output that waited", func() bool { return n.read("main.stdout.0") == "unattended\n" })
	n.killKeeper() // the client replaces this one by itself
	if again := n.sh(1, "echo twice"); again.Pid != first.Pid || again.Exit != nil {
		t.Errorf("started %v, and adopted %v", first, again)
	}
	n.stopFirstAttempt(time.Hour)
	n.expectExit("Unseen")
	if alive(int(first.Pid)) {
		t.Error("the adopted task was not stopped")
	}
}

func TestStrangerWithARecordedPidIsLeftAlone(t *testing.T) {
	stranger := exec.Command("sleep", "600")
	stranger.SysProcAttr = &syscall.SysProcAttr{Setsid: true}
	expect.NoError(t, stranger.Start())
	defer func() { _, _ = stranger.Process.Kill(), stranger.Wait() }()
	now, _ := readStat(stranger.Process.Pid)
	boot, err := os.ReadFile("/proc/sys/kernel/random/boot_id")
	expect.NoError(t, err)

	for name, record := range map[string]*pb.Process{
		"after a reboot":     {BootId: "earlier", StartTicks: now.startTicks},
		"after pids wrapped": {BootId: string(boot[:8]), StartTicks: now.startTicks - 1},
	} {
		t.Run(name, func(t *testing.T) {
			n := newNode(t)
			record.Ref, record.Attempt, record.Pid, record.Logs = n.ref, 1, uint32(now.pid), &pb.Logs{Disabled: true}
			records, err := recordfile.Open(recordsPath(n.dir), expect.Patience)
			expect.NoError(t, err)
			expect.NoError(t, errors.Join(records.Write(recordfile.Put(driver.KeyOf(n.ref).String(), record)), records.Close()))
			n.connect(true)
			if p := n.expectExit("Unseen"); p.Attempt != 1 || !alive(now.pid) {
				t.Errorf("the record is %v, and the stranger alive: %t", p, alive(now.pid))
			}
		})
	}
}

// daemon starts a process that leaves its parent and its session, and ignores SIGTERM.
const daemon = `(setsid sh -c 'trap "" TERM; echo $$ > daemon; exec sleep 600' &); `

func TestWholeTreeEndsWithTheTask(t *testing.T) {
	for name, c := range map[string]struct {
		script string
		end    func(*node)
		exit   string
	}{
		"it exits":              {daemon + held, (*node).release, "{Code:0}"},
		"it obeys the signal":   {daemon + "sleep 600", func(n *node) { n.stopFirstAttempt(time.Hour) }, "{Signal:15}"},
		"it ignores the signal": {`trap "" TERM; ` + daemon + "sleep 600", func(n *node) { n.stopFirstAttempt(time.Millisecond) }, "{Signal:9}"},
	} {
		t.Run(name, func(t *testing.T) {
			n := connected(t)
			n.sh(1, c.script)
			pid := n.awaitPid("daemon")
			c.end(n)
			p := n.expectExit(c.exit)
			n.awaitEnd(pid)
			if _, err := os.Stat(p.Cgroup); !errors.Is(err, os.ErrNotExist) {
				t.Errorf("the cgroup %s is left", p.Cgroup)
			}
		})
	}
}

func TestTreeIsFoundWithoutACgroup(t *testing.T) {
	n := newNode(t)
	cmd := exec.Command("sh", "-c", daemon+`
		(env -i sh -c 'echo $$ > untagged-orphan; exec sleep 600' &)
		env -i setsid sh -c 'echo $$ > untagged-leader; exec sleep 600' &
		wait`)
	cmd.Dir, cmd.Env = n.dir, append(os.Environ(), tagVariable+"="+n.ref.Alloc)
	cmd.SysProcAttr = &syscall.SysProcAttr{Setsid: true}
	expect.NoError(t, cmd.Start())
	tree := tree{scanner: &scanner{}, tag: n.ref.Alloc, session: cmd.Process.Pid}
	tree.scanner.init()
	defer tree.kill()
	pids := []int{n.awaitPid("daemon"), n.awaitPid("untagged-orphan"), n.awaitPid("untagged-leader")}

	tree.remember()
	_, _ = cmd.Process.Kill(), cmd.Wait()
	tree.kill()
	for i, pid := range pids {
		if alive(pid) {
			t.Errorf("process %d of %v escaped", i, pids)
			_ = syscall.Kill(pid, syscall.SIGKILL)
		}
	}
}

func TestWrappersChildMayWindDown(t *testing.T) {
	n := connected(t)
	n.sh(1, `sh -c 'trap "sleep 0.1; echo saved; exit" TERM; echo $$ > ready; while :; do sleep 0.01; done' & wait`)
	n.awaitPid("ready")
	n.stopFirstAttempt(time.Hour)
	n.expectOutput("saved\n")
}

func TestOnlyAnEphemeralNodesTasksEndWithItsAgent(t *testing.T) {
	n := newNode(t)
	leave := n.connect(true)
	p := n.sh(1, "exec sleep 600")
	if leave(); alive(int(p.Pid)) {
		t.Error("the task outlived an ephemeral node")
	}

	n.connect(false)
	n.sh(2, held+"; exit 7")
	keeper := n.keeperPid()
	n.Close()
	n.release()
	n.awaitEnd(keeper) // with no agent and no task, it goes
	n.connect(true)
	n.expectExit("{Code:7}")
}

func TestStartErrorSaysWhatIsWrong(t *testing.T) {
	n := connected(t)
	for i, c := range []struct {
		content string
		mode    os.FileMode
		want    string
	}{
		{"#!/bin/sh\r\n", 0o700, "carriage return"},
		{"echo hello\n", 0o700, "without a #! line"},
		{"#!/bin/sh\n", 0o600, "permission denied"},
	} {
		path := filepath.Join(n.dir, fmt.Sprint("program", i))
		expect.NoError(t, os.WriteFile(path, []byte(c.content), c.mode))
		expect.Contains(t, n.run(uint32(1+i), path).Exit.GetStartError(), path, c.want)
		n.expectExit("StartError")
	}
}

func TestMemoryHogIsKilledAndCalledSo(t *testing.T) {
	n := connected(t)
	expect.Machine(t, n.NoLimits == "", "memory cgroups")
	n.sh(1, "exec dd if=/dev/zero of=/dev/null count=1 bs=128M")
	if p := n.expectExit("{Signal:9}"); !p.Exit.OutOfMemory {
		t.Errorf("the exit is %v", p.Exit)
	}
}

func TestOnlyAnEndedTaskIsForgotten(t *testing.T) {
	n := connected(t)
	n.sh(1, "exec sleep 600")
	if _, err := n.Forget(n.ctx, n.ref); status.Code(err) != codes.FailedPrecondition {
		t.Errorf("forgetting a running task: %v", err)
	}
	n.stopFirstAttempt(0)
	_, err := n.Forget(n.ctx, n.ref)
	expect.NoError(t, err)

	n.killKeeper()
	p, err := n.Find(n.ctx, n.ref)
	fifos, _ := os.ReadDir(filepath.Join(n.dir, "fifo"))
	if err != nil || p.Attempt != 0 || len(fifos) > 0 {
		t.Errorf("left: %v, %v, %v", p, fifos, err)
	}
}
