package keeper

import (
	"bytes"
	"os"
	"slices"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"
	"google.golang.org/protobuf/types/known/durationpb"

	"muster/internal/base/groupcommit"
	"muster/nodeagent/internal/cgroup"
	"muster/pb"
)

// tagVariable marks a task's processes, so that without a cgroup even one that
// has left the task's session can be found.
const tagVariable = "MUSTER_PROCESS_TAG"

// tree is all the processes of one attempt. With a cgroup, that is exact.
// Without, it is those in the task's session or with its tag, and their children.
type tree struct {
	scanner *scanner
	group   cgroup.Group
	tag     string
	session int            // the main process's pid, once it is known to be ours
	known   map[int]uint64 // start ticks of processes seen before, whose parents may have died since
}

func (t *tree) pids() []int {
	if t.group != "" {
		return t.group.Pids()
	}
	var pids []int
	for _, p := range t.search() {
		pids = append(pids, p.pid)
	}
	return pids
}

func (t *tree) search() []stat {
	var mine []stat
	children := map[int][]stat{}
	for _, p := range t.scanner.scan() {
		if ticks, seen := t.known[p.pid]; seen && ticks == p.startTicks || p.tag == t.tag || t.session != 0 && p.session == t.session {
			mine = append(mine, p)
		} else {
			children[p.parent] = append(children[p.parent], p)
		}
	}
	t.known = map[int]uint64{}
	for i := 0; i < len(mine); i++ {
		t.known[mine[i].pid] = mine[i].startTicks
		mine = append(mine, children[mine[i].pid]...)
	}
	return mine
}

// remember notes who is in the tree before a signal breaks it up.
func (t *tree) remember() {
	if t.group == "" {
		t.search()
	}
}

// oldestLeader returns the process that is most likely the main one, if any is.
func (t *tree) oldestLeader() stat {
	var oldest stat
	for _, pid := range t.pids() {
		if p, ok := readStat(pid); ok && p.session == pid && (oldest.pid == 0 || p.startTicks < oldest.startTicks) {
			oldest = p
		}
	}
	return oldest
}

// awaitGroup waits until no process that got the stop signal is left.
func (t *tree) awaitGroup(deadline <-chan time.Time) {
	signalled := func(pid int) bool {
		group, err := unix.Getpgid(pid)
		return err == nil && group == t.session
	}
	for pause := time.Millisecond; slices.ContainsFunc(t.pids(), signalled); pause = min(2*pause, 100*time.Millisecond) {
		select {
		case <-time.After(pause):
		case <-deadline:
			return
		}
	}
}

// kill returns when every process is gone. One that the kernel cannot kill, as
// on a hung mount, keeps the task from being reported as stopped, which is true.
func (t *tree) kill() {
	for pause := time.Millisecond; ; pause = min(2*pause, time.Second) {
		pids := t.pids()
		if len(pids) == 0 {
			return
		}
		if t.group != "" {
			t.group.Kill()
		}
		for _, pid := range pids {
			_ = unix.Kill(pid, unix.SIGKILL)
		}
		time.Sleep(pause)
	}
}

// stat is what /proc says of a process.
type stat struct {
	pid, parent, session int
	startTicks           uint64
	cpuTicks             uint64 // with those of the children that it has reaped
	residentPages        uint64
	zombie               bool
	tag                  string
}

func readStat(pid int) (stat, bool) {
	line, err := os.ReadFile("/proc/" + strconv.Itoa(pid) + "/stat")
	// The fields follow the program's name, which may hold anything.
	fields := strings.Fields(string(line[bytes.LastIndexByte(line, ')')+1:]))
	if err != nil || len(fields) < 22 {
		return stat{pid: pid}, false
	}
	s := stat{pid: pid, zombie: fields[0] == "Z" && fields[17] == "1"} // with more threads, only the first has ended
	s.parent, _ = strconv.Atoi(fields[1])
	s.session, _ = strconv.Atoi(fields[3])
	s.startTicks, _ = strconv.ParseUint(fields[19], 10, 64)
	s.residentPages, _ = strconv.ParseUint(fields[21], 10, 64)
	for _, field := range fields[11:15] {
		ticks, _ := strconv.ParseUint(field, 10, 64)
		s.cpuTicks += ticks
	}
	return s, true
}

// heeds reports whether a process catches, blocks or ignores a signal.
func heeds(pid int, signal unix.Signal) bool {
	status, _ := os.ReadFile("/proc/" + strconv.Itoa(pid) + "/status")
	for line := range strings.Lines(string(status)) {
		if name, mask, _ := strings.Cut(line, ":"); name == "SigCgt" || name == "SigBlk" || name == "SigIgn" {
			if bits, _ := strconv.ParseUint(strings.TrimSpace(mask), 16, 64); signal > 0 && bits>>(signal-1)&1 == 1 {
				return true
			}
		}
	}
	return false
}

// measure adds up what the tree's processes use.
func (t *tree) measure() *pb.Meter {
	const tick = 10 * time.Millisecond // on every architecture, as /proc shows it
	var ticks, pages uint64
	for _, pid := range t.pids() {
		p, _ := readStat(pid)
		ticks, pages = ticks+p.cpuTicks, pages+p.residentPages
	}
	memory, counted := t.group.Memory()
	if !counted {
		memory = pages * uint64(os.Getpagesize())
	}
	return &pb.Meter{Cpu: durationpb.New(time.Duration(ticks) * tick), Memory: memory}
}

// scanner lists the host's processes. Tasks that stop together share a scan.
type scanner struct{ requests groupcommit.Batcher[*[]stat] }

func (s *scanner) init() {
	s.requests.Flush = func(results []*[]stat) error {
		all := listProcesses()
		for _, result := range results {
			*result = all
		}
		return nil
	}
}

func (s *scanner) scan() []stat {
	var all []stat
	_ = s.requests.Do(&all) // the flush cannot fail
	return all
}

func listProcesses() []stat {
	entries, _ := os.ReadDir("/proc")
	var all []stat
	for _, entry := range entries {
		pid, err := strconv.Atoi(entry.Name())
		if err != nil || unix.Kill(pid, 0) != nil { // what we cannot signal, we cannot wait for either
			continue
		}
		p, ok := readStat(pid)
		if !ok || p.zombie {
			continue
		}
		environ, _ := os.ReadFile("/proc/" + entry.Name() + "/environ")
		for variable := range bytes.SplitSeq(environ, []byte{0}) {
			if tag, ok := bytes.CutPrefix(variable, []byte(tagVariable+"=")); ok {
				p.tag = string(tag)
			}
		}
		all = append(all, p)
	}
	return all
}
