package baseline

import (
	"os"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

const (
	unlimited = unix.RLIM_INFINITY
	openFiles = 1 << 20
	stackSize = 8 << 20
	// messageQueueBytes is the kernel's default.
	messageQueueBytes = 819200
)

// resetLimits sets the kernel's defaults, except that open files are
// plentiful, and that locked memory is bounded by the task's cgroup alone.
func resetLimits() {
	both := func(limit uint64) unix.Rlimit { return unix.Rlimit{Cur: limit, Max: limit} }
	threadsPerUser := kernelSetting("kernel/threads-max") / 2
	for resource, limit := range map[int]unix.Rlimit{
		unix.RLIMIT_AS:         both(unlimited),
		unix.RLIMIT_CORE:       {Cur: 0, Max: unlimited},
		unix.RLIMIT_CPU:        both(unlimited),
		unix.RLIMIT_DATA:       both(unlimited),
		unix.RLIMIT_FSIZE:      both(unlimited),
		unix.RLIMIT_LOCKS:      both(unlimited),
		unix.RLIMIT_MEMLOCK:    both(unlimited),
		unix.RLIMIT_MSGQUEUE:   both(messageQueueBytes),
		unix.RLIMIT_NICE:       both(0),
		unix.RLIMIT_NOFILE:     both(min(openFiles, kernelSetting("fs/nr_open"))),
		unix.RLIMIT_NPROC:      both(threadsPerUser),
		unix.RLIMIT_RSS:        both(unlimited),
		unix.RLIMIT_RTPRIO:     both(0),
		unix.RLIMIT_RTTIME:     both(unlimited),
		unix.RLIMIT_SIGPENDING: both(threadsPerUser),
		unix.RLIMIT_STACK:      {Cur: stackSize, Max: unlimited},
	} {
		setLimit(resource, limit)
	}
}

// setLimit comes as close to a limit as this process may.
func setLimit(resource int, limit unix.Rlimit) {
	if err := unix.Setrlimit(resource, &limit); err == nil {
		return
	}
	var current unix.Rlimit
	if err := unix.Getrlimit(resource, &current); err == nil {
		_ = unix.Setrlimit(resource, &unix.Rlimit{Cur: min(limit.Cur, current.Max), Max: current.Max})
	}
}

// kernelSetting returns a number from /proc/sys, or unlimited if it cannot be read.
func kernelSetting(name string) uint64 {
	text, _ := os.ReadFile("/proc/sys/" + name)
	n, err := strconv.ParseUint(strings.TrimSpace(string(text)), 10, 64)
	if err != nil {
		return unlimited
	}
	return n
}
