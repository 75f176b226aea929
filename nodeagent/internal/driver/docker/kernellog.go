package docker

import (
	"errors"
	"os"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"golang.org/x/sys/unix"
)

// A container's cgroup goes with the container, and the engine misses some kills for memory and does not say
// who lacked it. The kernel's log has both, also for the time before the agent started.

// maxKernelKills is how many of the latest kills are remembered.
const maxKernelKills = 1000

// kernelKill is the kernel's report of a process that it has killed for lack of memory.
type kernelKill struct {
	time   time.Time
	victim string // the cgroup of the process
	short  string // the cgroup that was at its limit, or empty if it was the whole host
}

// kernelLog follows the kernel's log. If that is closed to the agent, it knows of no kills.
type kernelLog struct {
	reader sync.WaitGroup
	open   sync.Once
	file   *os.File // set by open, and nil if that failed

	mu       sync.Mutex // guards the fields below, and makes it one step to move a record from the kernel to them
	kills    []kernelKill
	caughtUp bool          // the records from before the agent have been read
	killed   chan struct{} // is closed and replaced at each kill
}

// nextKill returns a channel that is closed when the kernel has killed any process on the host.
func (l *kernelLog) nextKill() <-chan struct{} {
	l.open.Do(l.start)
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.killed
}

// latestKills returns the kills that are remembered. The kernel leaves some out if there are more than two a second.
func (l *kernelLog) latestKills() []kernelKill {
	l.open.Do(l.start)
	if raw, err := l.file.SyscallConn(); err == nil {
		_ = raw.Control(l.readAll) // The reader may be a moment behind.
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	return slices.Clone(l.kills)
}

func (l *kernelLog) start() {
	l.killed = make(chan struct{})
	l.file, _ = os.OpenFile("/dev/kmsg", os.O_RDONLY|unix.O_NONBLOCK, 0)
	raw, err := l.file.SyscallConn()
	if err != nil {
		return
	}
	l.reader.Go(func() {
		// Each time that the function returns false, Read parks this goroutine until there is more, or the file is closed.
		_ = raw.Read(func(fd uintptr) bool {
			l.readAll(fd)
			return false
		})
	})
}

// readAll takes the records that the kernel has. Each read returns one.
func (l *kernelLog) readAll(fd uintptr) {
	l.mu.Lock()
	defer l.mu.Unlock()
	var buffer [8 << 10]byte
	for {
		n, err := unix.Read(int(fd), buffer[:])
		if errors.Is(err, unix.EPIPE) || errors.Is(err, unix.EINTR) { // EPIPE says that older records were overwritten.
			continue
		}
		if n <= 0 {
			l.caughtUp = true
			return
		}

		record := string(buffer[:n])
		if kill, ok := parseKernelKill(record, monotonicZero); ok {
			if l.caughtUp { // The log has a clock of its own, which drifts from the others over weeks.
				kill.time = time.Now()
			}
			l.kills = append(l.kills[max(0, len(l.kills)+1-maxKernelKills):], kill)
		}
		if strings.Contains(record, ": Killed process ") { // This one is never left out, and comes after the kill is counted.
			close(l.killed)
			l.killed = make(chan struct{})
		}
	}
}

func (l *kernelLog) close() {
	l.open.Do(func() {})
	l.file.Close()
	l.reader.Wait()
}

// monotonicZero returns the time from which the kernel's log counts.
func monotonicZero() time.Time {
	var now unix.Timespec
	_ = unix.ClockGettime(unix.CLOCK_MONOTONIC, &now) // Every kernel has this clock.
	return time.Now().Add(-time.Duration(now.Nano()))
}

// parseKernelKill reads a record such as this, where global_oom may stand in place of oom_memcg:
//
//	6,1207,35528737967,-;oom-kill:constraint=CONSTRAINT_MEMCG,oom_memcg=/docker/4f1c,task_memcg=/docker/4f1c,task=dd,pid=7158
func parseKernelKill(record string, zero func() time.Time) (kernelKill, bool) {
	header, text, _ := strings.Cut(record, ";")
	if !strings.HasPrefix(text, "oom-kill:") {
		return kernelKill{}, false
	}
	// The process has chosen its own name, so nothing from there on is believed.
	text, _, _ = strings.Cut(text, ",task=")
	text, victim, named := strings.Cut(text, ",task_memcg=")
	_, short, _ := strings.Cut(text, ",oom_memcg=")

	fields := strings.Split(header, ",")
	if !named || len(fields) < 3 {
		return kernelKill{}, false
	}
	microseconds, err := strconv.ParseInt(fields[2], 10, 64)
	return kernelKill{time: zero().Add(time.Duration(microseconds) * time.Microsecond), victim: victim, short: short}, err == nil
}
