package rig

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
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
