// Package baseline is the state in which every task's process starts, whatever the agent has inherited.
//
// Go can run no code between a fork and an exec, so a process that forks tasks takes that state
// on itself. [ResetProcess] sees to what all its threads share, and [ResetThread] to what each has by itself.
//
// Some things cannot be undone without privilege, such as a nice value or a lowered hard
// limit, and some not at all, such as a seccomp filter. Each step goes as far as the
// kernel lets it and reports no error, since the task should run all the same.
package baseline

import (
	"os"
	"os/user"
	"strconv"
	"syscall"

	"golang.org/x/sys/unix"
)

const (
	umask = 0o022
	// coredumpFilter is the kernel's default for what goes into a core file.
	coredumpFilter = "0x33"
)

// ResetAgent undoes what would change the files that the agent makes, reach
// its helpers, or have the OOM killer take it before a task. It leaves the agent's limits and priority alone.
func ResetAgent() {
	unix.Umask(umask)
	closeInheritedOnExec()
	if readOOMScore() > 0 {
		writeOOMScore(0)
	}
}

// ResetProcess gives this process the baseline's umask, descriptors, signal actions, limits and groups.
func ResetProcess() {
	ResetAgent()
	resetIgnoredSignals()
	resetLimits()
	resetGroups()
	_ = unix.Prctl(unix.PR_SET_THP_DISABLE, 0, 0, 0, 0)
	_ = os.WriteFile("/proc/self/coredump_filter", []byte(coredumpFilter), 0)
}

// closeInheritedOnExec keeps every descriptor but the standard three from this process's children.
func closeInheritedOnExec() {
	open, _ := os.ReadDir("/proc/self/fd")
	for _, entry := range open {
		if fd, _ := strconv.Atoi(entry.Name()); fd > unix.Stderr {
			unix.CloseOnExec(fd)
		}
	}
}

// GID returns the group of a task that runs as the agent's user.
func GID() int {
	if os.Geteuid() == 0 {
		return 0
	}
	return os.Getegid()
}

// resetGroups gives root the groups of its account. No other user may change its groups.
func resetGroups() {
	if os.Geteuid() != 0 {
		return
	}
	var groups []int
	if root, err := user.LookupId("0"); err == nil {
		ids, _ := root.GroupIds() // On a host with no list of groups, it is in none.
		for _, id := range ids {
			gid, _ := strconv.Atoi(id)
			groups = append(groups, gid)
		}
	}
	_ = syscall.Setgroups(groups)
	_ = syscall.Setgid(GID())
}
