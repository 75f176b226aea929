package baseline

import (
	"os"
	"runtime"
	"strconv"
	"strings"
	"sync"

	"golang.org/x/sys/unix"
)

const (
	// timerSlack is the kernel's default, in nanoseconds.
	timerSlack = 50_000
	// ioprioWhoProcess has ioprio_set act on one thread.
	ioprioWhoProcess = 1
)

// ResetThread gives the calling thread the baseline's signal mask, priorities, cores, personality and
// capabilities. The caller must be locked to its thread from here to its fork or exec.
func ResetThread() {
	_ = unix.PthreadSigmask(unix.SIG_SETMASK, &unix.Sigset_t{}, nil)
	_ = unix.SchedSetAttr(0, &unix.SchedAttr{Policy: unix.SCHED_NORMAL}, 0) // This sets the nice value too.
	_ = unix.SchedSetaffinity(0, generalCores())
	_ = unix.Prctl(unix.PR_SET_TIMERSLACK, timerSlack, 0, 0, 0)
	_ = unix.Prctl(unix.PR_CAP_AMBIENT, unix.PR_CAP_AMBIENT_CLEAR_ALL, 0, 0, 0)

	// Zero is the default for each of these.
	_, _, _ = unix.RawSyscall(unix.SYS_IOPRIO_SET, ioprioWhoProcess, 0, 0)
	_, _, _ = unix.RawSyscall(unix.SYS_PERSONALITY, 0, 0, 0)
	_, _, _ = unix.RawSyscall(unix.SYS_SET_MEMPOLICY, 0, 0, 0)
}

// Cores returns the cores that a task may run on.
func Cores() []uint32 {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()

	// The kernel cuts a wish down to what is online and in the process's cpuset.
	var own, usable unix.CPUSet
	_ = unix.SchedGetaffinity(0, &own)
	_ = unix.SchedSetaffinity(0, generalCores())
	_ = unix.SchedGetaffinity(0, &usable) // If this fails there are none, and no task is pinned here.
	_ = unix.SchedSetaffinity(0, &own)

	var cores []uint32
	for core := 0; len(cores) < usable.Count(); core++ {
		if usable.IsSet(core) {
			cores = append(cores, uint32(core))
		}
	}
	return cores
}

// generalCores returns every core but those that the kernel was told at boot to isolate.
var generalCores = sync.OnceValue(func() *unix.CPUSet {
	var set unix.CPUSet
	set.Fill()

	// The list is as in "2,4-7".
	isolated, _ := os.ReadFile("/sys/devices/system/cpu/isolated")
	for span := range strings.SplitSeq(strings.TrimSpace(string(isolated)), ",") {
		from, to, _ := strings.Cut(span, "-")
		first, err := strconv.Atoi(from)
		if err != nil {
			continue
		}
		last, _ := strconv.Atoi(to)
		for core := first; core <= max(first, last); core++ {
			set.Clear(core)
		}
	}
	return &set
})
