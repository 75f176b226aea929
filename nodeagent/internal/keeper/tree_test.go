package keeper

import (
	"errors"
	"os"
	"os/exec"
	"syscall"
	"testing"
	"time"

	"muster/internal/testing/expect"
)

// startDaemon is a shell command that starts a process that leaves its parent and its session, and ignores SIGTERM.
const startDaemon = `(setsid sh -c 'trap "" TERM; echo $$ > daemon; exec sleep 600' &); `

func TestWholeTreeEndsWithTheTask(t *testing.T) {
	for name, c := range map[string]struct {
		script string
		end    func(*node)
		exit   string
	}{
		"it exits":            {startDaemon + waitForRelease, (*node).release, "{Code:0}"},
		"it obeys the signal": {startDaemon + "sleep 600", func(n *node) { n.stopFirstAttempt(time.Hour) }, "{Signal:15}"},
		"it ignores the signal": {
			`trap "" TERM; ` + startDaemon + "sleep 600", func(n *node) { n.stopFirstAttempt(time.Millisecond) }, "{Signal:9}",
		},
	} {
		t.Run(name, func(t *testing.T) {
			n := newConnectedNode(t)
			n.startScript(1, c.script)
			pid := n.waitForPid("daemon")
			c.end(n)
			p := n.expectExit(c.exit)
			n.waitForExit(pid)
			if _, err := os.Stat(p.Cgroup); !errors.Is(err, os.ErrNotExist) {
				t.Errorf("the cgroup %s is left", p.Cgroup)
			}
		})
	}
}

func TestTreeIsFoundWithoutACgroup(t *testing.T) {
	n := newNode(t)
	cmd := exec.Command("sh", "-c", startDaemon+`
		(env -i sh -c 'echo $$ > untagged-orphan; exec sleep 600' &)
		env -i setsid sh -c 'echo $$ > untagged-leader; exec sleep 600' &
		wait`)
	cmd.Dir = n.dir
	cmd.Env = append(os.Environ(), tagVariable+"="+n.ref.Alloc)
	cmd.SysProcAttr = &syscall.SysProcAttr{Setsid: true}
	expect.NoError(t, cmd.Start())
	tree := tree{scanner: newScanner(), tag: n.ref.Alloc, mainPid: cmd.Process.Pid}
	defer tree.kill()
	pids := []int{n.waitForPid("daemon"), n.waitForPid("untagged-orphan"), n.waitForPid("untagged-leader")}

	tree.remember()
	killCommand(cmd)
	tree.kill()
	for i, pid := range pids {
		if alive(pid) {
			t.Errorf("process %d of %v escaped", i, pids)
			_ = syscall.Kill(pid, syscall.SIGKILL)
		}
	}
}

func TestStopWaitsForTheChildOfAWrapperScript(t *testing.T) {
	n := newConnectedNode(t)
	n.startScript(1, `sh -c 'trap "sleep 0.1; echo saved; exit" TERM; echo $$ > ready; while :; do sleep 0.01; done' & wait`)
	n.waitForPid("ready")
	n.stopFirstAttempt(time.Hour)
	n.expectOutput("saved\n")
}
