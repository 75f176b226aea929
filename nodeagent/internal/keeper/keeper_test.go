package keeper

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"syscall"
	"testing"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"muster/internal/base/recordfile"
	"muster/internal/testing/expect"
	"muster/nodeagent/internal/driver"
	"muster/pb"
)

func TestExitAndOutputOutliveTheKeeper(t *testing.T) {
	n := newConnectedNode(t)
	n.startScript(1, `cat; printf $KEY; echo oops >&2; exit 3`)
	before := n.expectExit("{Code:3}")
	n.expectOutput("value\n")
	expect.Contains(t, n.readFile("main.stderr.0"), "oops\n")

	n.killKeeper()
	if after := n.expectExit("{Code:3}"); !proto.Equal(before, after) {
		t.Errorf("the record was %v, and is now %v", before, after)
	}
}

func TestEachAttemptStartsOnce(t *testing.T) {
	n := newConnectedNode(t)
	first := n.startScript(1, "echo 1; echo $$ > ready; exec sleep 600")
	for _, attempt := range []uint32{1, 2} {
		if again := n.startScript(attempt, "echo while it runs"); again.Pid != first.Pid {
			t.Errorf("attempt %d started beside the first", attempt)
		}
	}
	n.waitForPid("ready")
	n.stopFirstAttempt(time.Hour)
	n.startScript(1, "echo after it ended")
	n.expectExit("{Signal:15}")

	n.startScript(2, waitForRelease+"; echo 2")
	n.stopFirstAttempt(0) // A late repeat must not hit the next attempt.
	n.release()
	n.expectExit("{Code:0}")
	n.startScript(1, "echo out of order")
	n.expectExit("{Code:0}")
	n.expectOutput("1\n2\n")
}

func TestNewKeeperAdoptsATaskAndItsOutput(t *testing.T) {
	n := newNode(t)
	disconnect := n.connect(false)
	first := n.startScript(1, waitForRelease+"; echo unattended; echo $$ > ready; exec sleep 600")
	disconnect()
	n.release()
	n.waitForPid("ready")

	n.connect(true)
	expect.Eventually(t, "the output that waited", func() bool { return n.readFile("main.stdout.0") == "unattended\n" })
	n.killKeeper() // The client replaces this one by itself.
	if again := n.startScript(1, "echo twice"); again.Pid != first.Pid || again.Exit != nil {
		t.Errorf("started %v, and adopted %v", first, again)
	}
	n.stopFirstAttempt(time.Hour)
	n.expectExit("Unseen")
	if alive(int(first.Pid)) {
		t.Error("the adopted task was not stopped")
	}
}

func TestUnrelatedProcessWithARecordedPidIsNotAdopted(t *testing.T) {
	unrelated := exec.Command("sleep", "600")
	unrelated.SysProcAttr = &syscall.SysProcAttr{Setsid: true}
	expect.NoError(t, unrelated.Start())
	defer killCommand(unrelated)
	stat, _ := readStat(unrelated.Process.Pid)
	boot, err := os.ReadFile("/proc/sys/kernel/random/boot_id")
	expect.NoError(t, err)

	for name, record := range map[string]*pb.Process{
		"after a reboot":     {BootId: "earlier", StartTicks: stat.startTicks},
		"after pids wrapped": {BootId: string(boot[:8]), StartTicks: stat.startTicks - 1},
	} {
		t.Run(name, func(t *testing.T) {
			n := newNode(t)
			record.Ref = n.ref
			record.Attempt = 1
			record.Pid = uint32(stat.pid)
			record.Logs = &pb.Logs{Disabled: true}
			records, err := recordfile.Open(recordsPath(n.dir), expect.Timeout)
			expect.NoError(t, err)
			expect.NoError(t, records.Write(recordfile.Put(driver.KeyOf(n.ref).String(), record)))
			expect.NoError(t, records.Close())

			n.connect(true)
			if p := n.expectExit("Unseen"); p.Attempt != 1 || !alive(stat.pid) {
				t.Errorf("the record is %v, and the unrelated process alive: %t", p, alive(stat.pid))
			}
		})
	}
}

func TestOnlyAnEphemeralNodesTasksEndWithItsAgent(t *testing.T) {
	n := newNode(t)
	disconnect := n.connect(true)
	p := n.startScript(1, "exec sleep 600")
	disconnect()
	if alive(int(p.Pid)) {
		t.Error("the task outlived an ephemeral node")
	}

	n.connect(false)
	n.startScript(2, waitForRelease+"; exit 7")
	keeper := n.keeperPid()
	n.Close()
	n.release()
	n.waitForExit(keeper) // With no agent and no task, the keeper exits.
	n.connect(true)
	n.expectExit("{Code:7}")
}

func TestStartErrorSaysWhatIsWrong(t *testing.T) {
	n := newConnectedNode(t)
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
		expect.Contains(t, n.start(uint32(1+i), path).Exit.GetStartError(), path, c.want)
		n.expectExit("StartError")
	}
}

func TestTaskOverItsMemoryLimitIsReportedAsOutOfMemory(t *testing.T) {
	n := newConnectedNode(t)
	expect.SkipUnless(t, n.NoLimits == "", "memory cgroups")
	n.startScript(1, "exec dd if=/dev/zero of=/dev/null count=1 bs=128M")
	if p := n.expectExit("{Signal:9}"); !p.Exit.OutOfMemory {
		t.Errorf("the exit is %v", p.Exit)
	}
}

func TestOnlyAnEndedTaskIsForgotten(t *testing.T) {
	n := newConnectedNode(t)
	n.startScript(1, "exec sleep 600")
	if _, err := n.Forget(n.ctx, n.ref); status.Code(err) != codes.FailedPrecondition {
		t.Errorf("forgetting a running task: %v", err)
	}
	n.stopFirstAttempt(0)
	_, err := n.Forget(n.ctx, n.ref)
	expect.NoError(t, err)

	n.killKeeper()
	p, err := n.Find(n.ctx, n.ref)
	fifos, _ := os.ReadDir(fifoDir(n.dir))
	if err != nil || p.Attempt != 0 || len(fifos) > 0 {
		t.Errorf("left: %v, %v, %v", p, fifos, err)
	}
}
