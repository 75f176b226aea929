package e2e

import (
	"fmt"
	"path/filepath"
	"strings"
)

// cgroupsOf returns the directories of the groups that Muster made for a process.
func cgroupsOf(pid int) (dirs []string) {
	for _, line := range linesIn(fmt.Sprintf("/proc/%d/cgroup", pid)) {
		if _, group, ours := strings.Cut(line, "/muster-"); ours {
			for _, pattern := range []string{"/sys/fs/cgroup/muster-", "/sys/fs/cgroup/*/muster-"} {
				found, _ := filepath.Glob(pattern + group)
				dirs = append(dirs, found...)
			}
		}
	}
	return dirs
}
