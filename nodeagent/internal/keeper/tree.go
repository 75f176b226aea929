package keeper

import (
	"os"
	"slices"
	"time"

	"golang.org/x/sys/unix"
	"google.golang.org/protobuf/types/known/durationpb"

	"muster/nodeagent/internal/cgroup"
	"muster/pb"
)

// tagVariable is an environment variable that marks an attempt's processes, so that
// without a cgroup even one that has left the task's session can be found.
const tagVariable = "MUSTER_PROCESS_TAG"

// tree is all the processes of one attempt. With a cgroup, the set is exact. Without
// one, it is the processes in the task's session or with its tag, and their descendants.
type tree struct {
	scanner *scanner
	group   cgroup.Group
	tag     string // the value of tagVariable
	// mainPid is also the id of the task's session and process group. It is zero until the process is known to be the task's.
	mainPid int
	// known has the start ticks, by pid, of what the last search found. It keeps
	// a process in the tree after the death of the parent through which it was found.
	known map[int]uint64
}

// pids returns the processes that are in the tree now.
func (t *tree) pids() []int {
	if t.group != "" {
		return t.group.Pids()
	}
	var pids []int
	for _, proc := range t.search() {
		pids = append(pids, proc.pid)
	}
	return pids
}

// search finds the tree among all the host's processes, and notes it in t.known.
func (t *tree) search() []procStat {
	var members []procStat
	children := map[int][]procStat{} // the other processes, by parent
	for _, proc := range t.scanner.scan() {
		if t.recognizes(proc) {
			members = append(members, proc)
		} else {
			children[proc.parent] = append(children[proc.parent], proc)
		}
	}

	// The list grows while it is walked, until it has every descendant.
	t.known = map[int]uint64{}
	for i := 0; i < len(members); i++ {
		t.known[members[i].pid] = members[i].startTicks
		members = append(members, children[members[i].pid]...)
	}
	return members
}

// recognizes reports whether a process belongs to the tree, whoever its parent is.
func (t *tree) recognizes(proc procStat) bool {
	startTicks, known := t.known[proc.pid]
	seenBefore := known && startTicks == proc.startTicks
	inSession := t.mainPid != 0 && proc.session == t.mainPid
	return seenBefore || inSession || proc.tag == t.tag
}

// remember notes which processes are in the tree, before a signal kills the parents through which they are found.
func (t *tree) remember() {
	if t.group == "" {
		t.search()
	}
}

// oldestSessionLeader returns the process that is most likely the main one. Its pid is zero if there is none.
func (t *tree) oldestSessionLeader() procStat {
	var oldest procStat
	for _, pid := range t.pids() {
		proc, ok := readStat(pid)
		if !ok || proc.session != pid {
			continue
		}
		if oldest.pid == 0 || proc.startTicks < oldest.startTicks {
			oldest = proc
		}
	}
	return oldest
}

// waitForProcessGroup waits until the main process's process group, which is what gets the stop signal, is empty.
func (t *tree) waitForProcessGroup(deadline <-chan time.Time) {
	inProcessGroup := func(pid int) bool {
		pgid, err := unix.Getpgid(pid)
		return err == nil && pgid == t.mainPid
	}
	delay := time.Millisecond
	for slices.ContainsFunc(t.pids(), inProcessGroup) {
		select {
		case <-time.After(delay):
		case <-deadline:
			return
		}
		delay = min(2*delay, 100*time.Millisecond)
	}
}

// kill returns when every process is gone. One that the kernel cannot kill, as on a
// hung mount, blocks it: the task has not stopped, and must not be reported as stopped.
func (t *tree) kill() {
	for delay := time.Millisecond; ; delay = min(2*delay, time.Second) {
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
		time.Sleep(delay)
	}
}

// measure adds up what the tree's processes use.
func (t *tree) measure() *pb.Meter {
	var ticks, pages uint64
	for _, pid := range t.pids() {
		proc, _ := readStat(pid)
		ticks += proc.cpuTicks
		pages += proc.residentPages
	}

	memory, ok := t.group.Memory()
	if !ok {
		memory = pages * uint64(os.Getpagesize())
	}
	return &pb.Meter{Cpu: durationpb.New(time.Duration(ticks) * clockTick), Memory: memory}
}
