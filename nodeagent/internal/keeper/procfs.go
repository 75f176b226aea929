package keeper

import (
	"bytes"
	"os"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"muster/internal/base/groupcommit"
)

// clockTick is the unit of the times in /proc, which is the same on every architecture.
const clockTick = 10 * time.Millisecond

// These are the positions of fields in /proc/PID/stat, counted from the one after the program's name. See proc_pid_stat(5).
const (
	statState     = 0
	statPpid      = 1
	statSession   = 3
	statUtime     = 11 // followed by stime, cutime and cstime
	statCstime    = 14
	statThreads   = 17
	statStartTime = 19
	statRSS       = 21
)

// maxStatBytes is enough for those fields: a name of 64 bytes, and numbers of 20 digits.
const maxStatBytes = 1024

// procStat is what /proc says of a process.
type procStat struct {
	pid           int
	parent        int
	session       int
	startTicks    uint64 // since boot; it tells the process from a later one with the same pid
	cpuTicks      uint64 // including those of the children that it has reaped
	residentPages uint64
	zombie        bool
	tag           string // the value of tagVariable; only listProcesses sets it
}

// readStat returns false if there is no such process.
func readStat(pid int) (procStat, bool) {
	proc := procStat{pid: pid}
	// Each start reads this file, and os.File would take five more system calls to set it up for polling.
	fd, err := unix.Open(procPath(pid, "stat"), unix.O_RDONLY|unix.O_CLOEXEC, 0)
	if err != nil {
		return proc, false
	}
	defer unix.Close(fd)
	var buf [maxStatBytes]byte
	n, _ := unix.Read(fd, buf[:]) // This fails if the process has just been reaped.
	line := buf[:max(n, 0)]

	// The program's name is in parentheses, and may itself hold spaces and parentheses.
	fields := strings.Fields(string(line[bytes.LastIndexByte(line, ')')+1:]))
	if len(fields) <= statRSS {
		return proc, false
	}

	// The state is that of the first thread. If there are others, the process is still alive.
	proc.zombie = fields[statState] == "Z" && fields[statThreads] == "1"
	proc.parent, _ = strconv.Atoi(fields[statPpid])
	proc.session, _ = strconv.Atoi(fields[statSession])
	proc.startTicks, _ = strconv.ParseUint(fields[statStartTime], 10, 64)
	proc.residentPages, _ = strconv.ParseUint(fields[statRSS], 10, 64)
	for _, field := range fields[statUtime : statCstime+1] {
		ticks, _ := strconv.ParseUint(field, 10, 64)
		proc.cpuTicks += ticks
	}
	return proc, true
}

// readTag returns the value of tagVariable in a process's environment.
func readTag(pid int) (tag string) {
	environ, _ := os.ReadFile(procPath(pid, "environ"))
	for variable := range bytes.SplitSeq(environ, []byte{0}) {
		if value, ok := bytes.CutPrefix(variable, []byte(tagVariable+"=")); ok {
			tag = string(value)
		}
	}
	return tag
}

// handlesSignal reports whether a process catches, blocks or ignores a signal.
func handlesSignal(pid int, signal unix.Signal) bool {
	if signal <= 0 {
		return false
	}
	status, _ := os.ReadFile(procPath(pid, "status"))
	for line := range strings.Lines(string(status)) {
		name, value, _ := strings.Cut(line, ":")
		if name != "SigCgt" && name != "SigBlk" && name != "SigIgn" {
			continue
		}
		mask, _ := strconv.ParseUint(strings.TrimSpace(value), 16, 64)
		if mask&(1<<(signal-1)) != 0 {
			return true
		}
	}
	return false
}

func procPath(pid int, file string) string { return "/proc/" + strconv.Itoa(pid) + "/" + file }

// scanner lists the host's processes. Callers that come together, as when many tasks stop, share one pass over /proc.
type scanner struct {
	batcher groupcommit.Batcher[*[]procStat]
}

func newScanner() *scanner {
	s := &scanner{}
	s.batcher.Flush = func(results []*[]procStat) error {
		all := listProcesses()
		for _, result := range results {
			*result = all
		}
		return nil
	}
	return s
}

// scan returns a list that is shared, and must not be changed.
func (s *scanner) scan() []procStat {
	var all []procStat
	_ = s.batcher.Do(&all) // The flush cannot fail.
	return all
}

// listProcesses returns the live processes that this one may signal.
func listProcesses() []procStat {
	entries, _ := os.ReadDir("/proc")
	var all []procStat
	for _, entry := range entries {
		pid, err := strconv.Atoi(entry.Name())
		if err != nil {
			continue
		}
		// If a process that cannot be killed counted as a task's, stopping that task would never end.
		if err := unix.Kill(pid, 0); err != nil {
			continue
		}
		proc, ok := readStat(pid)
		if !ok || proc.zombie {
			continue
		}
		proc.tag = readTag(pid)
		all = append(all, proc)
	}
	return all
}
