package rig

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"muster/internal/testing/expect"
)

// Cgroup returns the directory of the group through which a controller governs a process, in version 1 or 2.
func Cgroup(tb testing.TB, pid int, controller string) string {
	tb.Helper()
	memberships, err := os.ReadFile(fmt.Sprintf("/proc/%d/cgroup", pid))
	expect.NoError(tb, err)

	var unified string
	for line := range strings.Lines(string(memberships)) {
		fields := strings.SplitN(strings.TrimSpace(line), ":", 3)
		if slices.Contains(strings.Split(fields[1], ","), controller) {
			return filepath.Join("/sys/fs/cgroup", controller, fields[2])
		}
		if fields[1] == "" {
			unified = fields[2]
		}
	}
	return filepath.Join("/sys/fs/cgroup", unified)
}

// LimitMemory limits the group in dir, and allows it no swap.
func LimitMemory(tb testing.TB, dir string, mib int) {
	tb.Helper()
	limit := strconv.Itoa(mib << 20)
	for _, setting := range []struct{ file, value string }{
		{file: "memory.limit_in_bytes", value: limit},
		{file: "memory.memsw.limit_in_bytes", value: limit},
		{file: "memory.max", value: limit},
		{file: "memory.swap.max", value: "0"},
	} {
		path := filepath.Join(dir, setting.file)
		if _, err := os.Stat(path); errors.Is(err, fs.ErrNotExist) {
			continue
		}
		// The write fails if a signal arrives, or if the group's use changes while the kernel makes room.
		expect.Eventually(tb, "a limit in "+path, func() bool {
			err := os.WriteFile(path, []byte(setting.value), 0)
			if !errors.Is(err, syscall.EINTR) && !errors.Is(err, syscall.EBUSY) {
				expect.NoError(tb, err)
			}
			return err == nil
		})
	}
}

// NewCgroup makes a version 1 group below the test's own, which is removed with all below it when the test ends.
func NewCgroup(tb testing.TB, controller string) string {
	tb.Helper()
	own := Cgroup(tb, os.Getpid(), controller)
	_, err := os.Stat(filepath.Join(own, "tasks"))
	expect.SkipUnless(tb, err == nil && os.Geteuid() == 0, "root, and cgroups of version 1")

	dir, err := os.MkdirTemp(own, "muster-test-")
	expect.NoError(tb, err)
	tb.Cleanup(func() { expect.Eventually(tb, "the removal of "+dir, func() bool { return removeCgroup(dir) == nil }) })
	return dir
}

func removeCgroup(dir string) error {
	entries, _ := os.ReadDir(dir)
	for _, entry := range entries {
		if entry.IsDir() {
			_ = removeCgroup(filepath.Join(dir, entry.Name())) // If it stays, so does dir.
		}
	}
	return os.Remove(dir)
}

// StartThrough has the node's agent started by a shell script. That must end by an exec
// of a command, to which the agent's command line is added.
func (n *Node) StartThrough(script string) {
	n.tb.Helper()
	n.Program = filepath.Join(TempDir(n.tb), "muster")
	text := fmt.Sprintf("#!/bin/sh -e\n[ \"$1\" = agent ] || exec %[1]s \"$@\"\n%[2]s %[1]s \"$@\"\n", Binary(n.tb), script)
	// A file that this process had open for writing might still be open in another test's child, and could not be run.
	write := exec.Command("sh", "-c", `cat > "$0" && chmod 755 "$0"`, n.Program)
	write.Stdin = strings.NewReader(text)
	expect.NoError(n.tb, write.Run())
	n.Start()
}
