package e2e

import (
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"syscall"
	"testing"

	"muster/internal/testing/expect"
	"muster/internal/testing/rig"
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

func TestDevShowsAServiceAndLeavesNothingBehind(t *testing.T) {
	t.Parallel()
	temp := rig.TempDir(t)
	inTemp := func(args ...string) *rig.Process {
		cmd := rig.Command(t, args...)
		cmd.Env = append(cmd.Env, "TMPDIR="+temp)
		return rig.Spawn(t, cmd)
	}
	dev := inTemp("dev", "--nodes", "3", "../../../examples/hello.hcl")
	expect.Eventually(t, "output from three nodes", func() bool {
		out := dev.Stdout()
		return strings.Contains(out, "| hello from node-1") &&
			strings.Contains(out, "| hello from node-2") &&
			strings.Contains(out, "| hello from node-3")
	})
	left := rig.Descendants(dev.Pid())
	if len(left) < 6 {
		t.Errorf("want three keepers and three tasks, found the processes %v", left)
	}
	var cgroups []string
	for _, pid := range left {
		cgroups = append(cgroups, cgroupsOf(pid)...)
	}

	dev.Signal(syscall.SIGINT)
	dev.Wait().Exits(0)
	expect.Eventually(t, "the end of every process", func() bool { return !slices.ContainsFunc(left, rig.Alive) })
	if files, _ := os.ReadDir(temp); len(files) > 0 {
		t.Errorf("files are left: %v", files)
	}
	for _, dir := range cgroups {
		if _, err := os.Stat(filepath.Dir(dir)); err == nil {
			t.Errorf("the cgroup %s is left", filepath.Dir(dir))
		}
	}
}

func TestUIOpensTheBrowserAndDevPrintsALink(t *testing.T) {
	t.Parallel()
	cmd := rig.Command(t, "dev")
	tmp := "TMPDIR=" + rig.TempDir(t)
	cmd.Env = append(cmd.Env, tmp)
	dev := rig.Spawn(t, cmd)
	link := regexp.MustCompile(`http://127.0.0.1:\d+/signin#\w+ `)
	expect.Eventually(t, "the console's address", func() bool { return link.MatchString(dev.Stderr()) })
	signInByLink(t, link.FindString(dev.Stderr())).get("/").wantStatus(http.StatusOK, "Nothing is wrong", "node-1")

	opened := filepath.Join(rig.TempDir(t), "opened")
	ui := rig.Command(t, "ui")
	ui.Env = append(ui.Env, tmp, "BROWSER=sh "+rig.File(t, "browser", `echo "$1" > `+opened))
	printed := rig.Spawn(t, ui).Wait().Exits(0, "Opening the console").Stdout
	expect.Eventually(t, "the browser to be started", func() bool { return len(linesIn(opened)) == 1 })
	signInByLink(t, linesIn(opened)[0]).get("/nodes/node-1").wantStatus(http.StatusOK, "Drain")
	signInByLink(t, printed).get("/").wantStatus(http.StatusOK)
	dev.Signal(syscall.SIGINT)
	dev.Wait().Exits(0)

	rig.Start(t, 1).Run("ui").Exits(1, "start an agent with --http")
}
