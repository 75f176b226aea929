package cgroup

import (
	"cmp"
	"crypto/rand"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"

	"muster/internal/testing/expect"
	"muster/pb"
)

func newGroups(t *testing.T, root *Root, limits *pb.Limits) Groups {
	groups := root.Groups("task")
	t.Cleanup(func() {
		expect.Eventually(t, "the groups to be removed", func() bool { return root.Remove(groups) == nil })
		root.Close()
		for _, dir := range root.Groups("").all() {
			if _, err := os.Stat(string(dir)); !errors.Is(err, os.ErrNotExist) {
				t.Errorf("%s is left: %v", dir, err)
			}
		}
	})
	expect.NoError(t, root.Create(groups, limits))
	return groups
}

func shellCommand(script string) *exec.Cmd {
	cmd := exec.Command("sh", "-c", script)
	cmd.SysProcAttr = &syscall.SysProcAttr{}
	return cmd
}

func TestGroupHoldsAllThatATaskStartsAndNothingElse(t *testing.T) {
	tested := false
	for c, h := range findHierarchies() {
		dir := h.own.child("muster-test-" + rand.Text())
		if err := mkdir(string(dir)); err != nil {
			continue
		}
		tested = true
		t.Run(cmp.Or(string(c), "unified"), func(t *testing.T) {
			root := &Root{primary: dir}
			if c == unified {
				root.subtree = h.own
			} else {
				expect.NoError(t, root.forker.addHome(h.own))
			}
			groups := newGroups(t, root, &pb.Limits{})
			g := groups.Primary
			cmd := shellCommand("setsid cat <&3 & exec cat <&3")
			input, feed, err := os.Pipe()
			expect.NoError(t, err)
			defer input.Close()
			cmd.ExtraFiles = []*os.File{input}
			expect.NoError(t, root.Spawn(groups, cmd.SysProcAttr, cmd.Start))
			defer func() {
				feed.Close()
				expect.NoError(t, cmd.Wait())
			}()

			expect.Eventually(t, "both processes to be listed", func() bool { return len(g.Pids()) == 2 })
			all, err := os.ReadFile(g.file("cgroup.procs"))
			holdsTask := slices.Contains(g.Pids(), cmd.Process.Pid)
			holdsTest := fileHasWord(g.file("cgroup.procs"), fmt.Sprint(os.Getpid()))
			if err != nil || !holdsTask || holdsTest {
				t.Errorf("want %d and its child alone, got %q, %v", cmd.Process.Pid, all, err)
			}
			if err := g.remove(); err == nil {
				t.Error("a group in use was removed")
			}
		})
	}
	expect.SkipUnless(t, tested, "a cgroup that it may write to")
}

func TestMemoryLimitIsEnforced(t *testing.T) {
	root := Open("muster-test-" + rand.Text())
	g := newGroups(t, root, &pb.Limits{Memory: 16})
	expect.SkipUnless(t, root.NoLimits == "", "memory cgroups")
	watch := root.WatchOOM(g.Primary)
	defer watch.Close()
	for _, c := range []struct {
		block string
		want  OOM
	}{{"1M", NoOOM}, {"64M", OOMAtLimit}} {
		cmd := shellCommand("exec dd if=/dev/zero of=/dev/null count=1 bs=" + c.block)
		expect.NoError(t, root.Spawn(g, cmd.SysProcAttr, cmd.Start))
		err := cmd.Wait()
		if (err == nil) != (c.want == NoOOM) || watch.OOM() != c.want {
			t.Errorf("using %s of 16M: %v, OOM = %d", c.block, err, watch.OOM())
		}
	}
}

func TestAnEndedTasksGroupsGoToTheNextOrAreRemoved(t *testing.T) {
	root := Open("muster-test-" + rand.Text())
	newGroups(t, root, &pb.Limits{Memory: 16})
	expect.SkipUnless(t, root.dirs[cpu] != "" && !root.isV2(cpu), "cgroups of version 1")
	exists := func(g Group) bool { return unix.Access(string(g), unix.F_OK) == nil }

	var last Groups
	for i, name := range []string{"first", "second", "second"} {
		groups := root.Groups(name)
		limits := &pb.Limits{Memory: 16, Cpu: uint32(100 + i)}
		root.Add(groups, limits)
		expect.NoError(t, root.Create(groups, limits))
		if shares, _ := root.dirs[cpu].child(name).number("cpu.shares"); shares != uint64(100+i) {
			t.Errorf("task %d has %d shares", i, shares)
		}
		if name != last.name() && slices.ContainsFunc(last.all(), exists) {
			t.Errorf("some of %v is left", last)
		}
		expect.NoError(t, root.Recycle(groups))
		last = groups
	}
	expect.Eventually(t, "the spare groups to be removed", func() bool { return !slices.ContainsFunc(last.all(), exists) })
}

func TestATaskGetsNoGroupThatHasAnothersChargesOrVictims(t *testing.T) {
	held := filepath.Join("/dev/shm", "muster-test-"+rand.Text())
	defer os.Remove(held)
	for _, script := range []string{
		"exec dd if=/dev/zero count=1 bs=4M of=" + held,
		"exec dd if=/dev/zero count=1 bs=64M of=/dev/null",
	} {
		root := Open("muster-test-" + rand.Text())
		limits := &pb.Limits{Memory: 16}
		groups := newGroups(t, root, limits)
		expect.SkipUnless(t, root.NoLimits == "", "memory cgroups")
		root.Add(groups, limits)
		cmd := shellCommand(script)
		expect.NoError(t, root.Spawn(groups, cmd.SysProcAttr, cmd.Start))
		_ = cmd.Wait() // The second is killed.

		expect.Eventually(t, "the groups to be given up", func() bool { return root.Recycle(groups) == nil })
		if unix.Access(string(groups.Primary), unix.F_OK) == nil {
			t.Errorf("the group that ran %q is kept for the next task", script)
		}
	}
}

func TestTheSparesOfADeadKeeperAreRemoved(t *testing.T) {
	for _, c := range controllers {
		name := "muster-test-" + rand.Text()
		h, mounted := findHierarchies()[c]
		spare, unread := h.top.child(name).child("spare"), h.top.child(name).child("unread")
		expect.SkipUnless(t, mounted && os.MkdirAll(string(spare), 0o755) == nil, "cgroups of version 1 that it may write to")
		expect.NoError(t, mkdir(string(unread)))

		Find(name, unread)
		expect.NoError(t, unix.Access(string(unread), unix.F_OK))
		Find(name)
		for _, g := range []Group{spare, unread, spare.parent()} {
			if err := unix.Rmdir(string(g)); !errors.Is(err, os.ErrNotExist) {
				t.Errorf("%s was left: %v", g, err)
			}
		}
	}
}

func TestAnEmptyRootInAnotherPlaceIsRemoved(t *testing.T) {
	name := "muster-test-" + rand.Text()
	stray := findHierarchies()[unified].own.child(name)
	expect.SkipUnless(t, filepath.IsAbs(string(stray)) && mkdir(string(stray)) == nil, "a cgroup that it may write to")
	Find(name)
	if err := unix.Rmdir(string(stray)); !errors.Is(err, os.ErrNotExist) {
		t.Errorf("%s was left: %v", stray, err)
	}
}

func TestARootThatWasRemovedIsMadeAgain(t *testing.T) {
	root := Open("muster-test-" + rand.Text())
	expect.NoError(t, root.Groups("").remove())
	expect.NoError(t, root.Reclaim())
	newGroups(t, root, &pb.Limits{Memory: 16})
	expect.SkipUnless(t, root.NoLimits == "", "memory cgroups")
}

func TestALimitIsSetWhileSignalsArrive(t *testing.T) {
	root := Open("muster-test-" + rand.Text())
	limits := &pb.Limits{Memory: 16}
	g := newGroups(t, root, limits)
	expect.SkipUnless(t, root.NoLimits == "", "memory cgroups")
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	var done atomic.Bool
	var sender sync.WaitGroup
	defer sender.Wait()
	defer done.Store(true)
	thread := unix.Gettid()
	sender.Go(func() {
		for !done.Load() {
			_ = unix.Tgkill(os.Getpid(), thread, unix.SIGCHLD)
			runtime.Gosched()
		}
	})
	for range 500 {
		expect.NoError(t, root.Create(g, limits))
	}
}

// A host has the memory controller in one version at most, so plain files stand in here.
func TestEachVersionUsesItsOwnControlFiles(t *testing.T) {
	limit, reserved, reservedByBoth := fmt.Sprint(uint64(8192)<<20), fmt.Sprint(100<<20), fmt.Sprint(130<<20)
	for name, c := range map[string]struct {
		eventsFile string
		want       map[string]string // the content of each file
	}{
		"v1": {eventsFile: "memory.oom_control", want: map[string]string{
			"memory.limit_in_bytes": limit, "memory.memsw.limit_in_bytes": limit, "memory.soft_limit_in_bytes": reserved,
			"cpu.shares": "250", "pids.max": "99",
		}},
		"v2": {eventsFile: "memory.events", want: map[string]string{
			"../cgroup.controllers": "", "memory.max": limit, "memory.swap.max": "0", "memory.oom.group": "1",
			"memory.low": reserved, "../memory.low": reservedByBoth, "cpu.weight": "25", "pids.max": "99",
		}},
		"v2 without swap": {eventsFile: "memory.events", want: map[string]string{
			"../cgroup.controllers": "", "memory.max": limit, "memory.oom.group": "1",
			"memory.low": reserved, "../memory.low": reservedByBoth, "cpu.weight": "25", "pids.max": "99",
		}},
	} {
		t.Run(name, func(t *testing.T) {
			dir := Group(t.TempDir())
			root := &Root{primary: dir, dirs: map[controller]Group{memory: dir, cpu: dir, pids: dir}, processesPerTask: 99}
			if name != "v1" {
				root.subtree = dir.parent()
			}
			groups := root.Groups("task")
			g := groups.Primary
			expect.NoError(t, mkdir(string(g)))
			put := func(file, content string) { expect.NoError(t, os.WriteFile(g.file(file), []byte(content), 0o600)) }
			for file := range c.want {
				put(file, "")
			}
			limits := &pb.Limits{Memory: 8192, ReservedMemory: 100, Cpu: 250}
			root.Add(root.Groups("other"), &pb.Limits{ReservedMemory: 30})
			root.Add(groups, limits)
			expect.NoError(t, root.Create(groups, limits))
			for file, want := range c.want {
				if got, _ := os.ReadFile(g.file(file)); string(got) != want {
					t.Errorf("%s holds %q, want %q", file, got, want)
				}
			}
			watch := &OOMWatch{group: g}
			for _, step := range []struct {
				events, peak string
				want         OOM
			}{
				{events: "oom_kill_disable 1\noom 1\noom_kill 0\n", peak: limit, want: NoOOM},
				{events: "oom_kill_disable 0\noom 1\noom_kill 10\n", peak: limit, want: OOMAtLimit},
				{events: "oom_kill_disable 0\noom 0\noom_kill 1\n", peak: "4096", want: OOMOnHost},
			} {
				put(c.eventsFile, step.events)
				put("memory.max_usage_in_bytes", step.peak)
				if got := watch.OOM(); got != step.want {
					t.Errorf("after %q, OOM = %d", step.events, got)
				}
			}
			put("cgroup.procs", fmt.Sprintf("0\n%d\n%d\n", os.Getpid(), os.Getpid()+1))
			if got := g.Pids(); !slices.Equal(got, []int{os.Getpid() + 1}) {
				t.Errorf("killing %v would kill this process", got)
			}
		})
	}
}

func TestTaskRunsWithoutAGroup(t *testing.T) {
	root := &Root{}
	cmd := shellCommand("true")
	g := root.Groups("task")
	expect.NoError(t, root.Create(g, &pb.Limits{Memory: 16}))
	expect.NoError(t, root.Spawn(g, cmd.SysProcAttr, cmd.Run))
	if len(g.all()) > 0 || cmd.ProcessState == nil {
		t.Errorf("the group is %q, and the process %v", g, cmd.ProcessState)
	}
}
