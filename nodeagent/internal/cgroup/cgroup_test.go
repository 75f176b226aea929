package cgroup

import (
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
)

func newGroup(t *testing.T, root *Root, memoryMiB uint32) Group {
	g := root.Group("task")
	t.Cleanup(func() {
		expect.Eventually(t, "the group to be removed", func() bool { return g.Remove() == nil })
		root.Close()
		if _, err := os.Stat(root.dir); !errors.Is(err, os.ErrNotExist) {
			t.Errorf("%s is left: %v", root.dir, err)
		}
	})
	expect.NoError(t, root.Create(g, memoryMiB))
	return g
}

func shellCommand(script string) *exec.Cmd {
	cmd := exec.Command("sh", "-c", script)
	cmd.SysProcAttr = &syscall.SysProcAttr{}
	return cmd
}

func TestGroupHoldsAllThatATaskStartsAndNothingElse(t *testing.T) {
	v1, v2 := findHierarchies()
	tested := false
	for _, h := range []hierarchy{v1, v2} {
		if h.mount == "" {
			continue
		}
		dir, err := h.makeRoot("muster-test-"+rand.Text(), nil)
		if err != nil {
			continue
		}
		tested = true
		t.Run(fmt.Sprint("v2=", h.v2), func(t *testing.T) {
			g := newGroup(t, &Root{dir: dir, NoLimits: "not needed"}, 0)
			cmd := shellCommand("setsid cat <&3 & exec cat <&3")
			input, feed, err := os.Pipe()
			expect.NoError(t, err)
			defer input.Close()
			cmd.ExtraFiles = []*os.File{input}
			expect.NoError(t, g.Spawn(cmd.SysProcAttr, cmd.Start))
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
			if err := g.Remove(); err == nil {
				t.Error("a group in use was removed")
			}
		})
	}
	expect.SkipUnless(t, tested, "a cgroup that it may write to")
}

func TestMemoryLimitIsEnforced(t *testing.T) {
	root := Open("muster-test-" + rand.Text())
	g := newGroup(t, root, 16)
	expect.SkipUnless(t, root.NoLimits == "", "memory cgroups")
	watch := root.WatchOOM(g)
	defer watch.Close()
	for _, c := range []struct {
		block string
		want  OOM
	}{{"1M", NoOOM}, {"64M", OOMAtLimit}} {
		cmd := shellCommand("exec dd if=/dev/zero of=/dev/null count=1 bs=" + c.block)
		expect.NoError(t, g.Spawn(cmd.SysProcAttr, cmd.Start))
		err := cmd.Wait()
		if (err == nil) != (c.want == NoOOM) || watch.OOM() != c.want {
			t.Errorf("using %s of 16M: %v, OOM = %d", c.block, err, watch.OOM())
		}
	}
}

func TestALimitIsSetWhileSignalsArrive(t *testing.T) {
	root := Open("muster-test-" + rand.Text())
	g := newGroup(t, root, 16)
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
		expect.NoError(t, root.Create(g, 16))
	}
}

// A host has the memory controller in one version at most, so plain files stand in here.
func TestEachVersionUsesItsOwnControlFiles(t *testing.T) {
	const limit = "8589934592" // 8192 MiB
	for name, c := range map[string]struct {
		eventsFile string
		want       map[string]string // the content of each file
	}{
		"v1": {
			"memory.oom_control", map[string]string{"memory.limit_in_bytes": limit, "memory.memsw.limit_in_bytes": limit},
		},
		"v2": {
			"memory.events", map[string]string{"cgroup.controllers": "", "memory.max": limit, "memory.swap.max": "0"},
		},
		"v2 without swap": {
			"memory.events", map[string]string{"cgroup.controllers": "", "memory.max": limit},
		},
	} {
		t.Run(name, func(t *testing.T) {
			g := Group(t.TempDir())
			put := func(file, content string) { expect.NoError(t, os.WriteFile(g.file(file), []byte(content), 0o600)) }
			for file := range c.want {
				put(file, "")
			}
			expect.NoError(t, (&Root{dir: filepath.Dir(string(g))}).Create(g, 8192))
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
	g := root.Group("task")
	expect.NoError(t, root.Create(g, 16))
	expect.NoError(t, g.Spawn(cmd.SysProcAttr, cmd.Run))
	if g != "" || cmd.ProcessState == nil {
		t.Errorf("the group is %q, and the process %v", g, cmd.ProcessState)
	}
}
