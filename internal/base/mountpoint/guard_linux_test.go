package mountpoint

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"muster/internal/testing/expect"
)

// fakeHost has tables of its own in a directory. In their text, ~ stands for that directory.
type fakeHost struct {
	t   *testing.T
	dir string
}

func newFakeHost(t *testing.T) fakeHost {
	dir, err := filepath.EvalSymlinks(t.TempDir())
	expect.NoError(t, err)
	h := fakeHost{t: t, dir: dir}
	h.mount()
	return h
}

func (h fakeHost) path(name string) string { return filepath.Join(h.dir, name) }

func (h fakeHost) write(name, content string) {
	expect.NoError(h.t, os.WriteFile(h.path(name), []byte(strings.ReplaceAll(content, "~", h.dir)), 0o644))
}

// mount replaces what is mounted. Each is "POINT - TYPE", which "SOURCE OPTIONS" may follow.
func (h fakeHost) mount(mounts ...string) {
	table := "1 0 8:1 / / - ext4 /dev/sda1 rw\n"
	for _, mount := range mounts {
		table += "2 1 8:2 / " + mount + " source rw\n"
	}
	h.write("mountinfo", table)
}

// expect checks a path with a new guard, as after a reboot. want is part of the error, or empty for none.
func (h fakeHost) expect(path, want string) {
	h.t.Helper()
	g := NewGuard(h.path("memory"))
	g.tables = tables{mountinfo: h.path("mountinfo"), fstab: h.path("fstab"), units: h.path("*.mount")}
	err := g.Check(h.path(path))
	if want == "" {
		expect.NoError(h.t, err)
		return
	}
	expect.Contains(h.t, fmt.Sprint(err), strings.ReplaceAll(want, "~", h.dir))
}

func TestADeclaredMountPointIsAbsentUntilItIsMounted(t *testing.T) {
	h := newFakeHost(t)
	h.write("fstab", "/dev/a / ext4\n#/dev/b ~/old ext4\n/dev/c\t~/my\\040disk/ xfs nofail 0 0\r\n/dev/d none swap sw\nodd\n/dev/e ~/alias ext4")
	h.write("nas.mount", "[Mount]\nWhat=nas:/\nWhere = ~/nas\n")
	expect.NoError(t, os.Symlink("my disk/data", h.path("link")))
	expect.NoError(t, os.Symlink(h.path("real"), h.path("alias")))
	expect.NoError(t, os.Symlink("loop", h.path("loop")))

	h.expect("my disk", "nothing is mounted on ~/my disk, which is listed in ~/fstab")
	h.expect("link/db", "nothing is mounted on ~/my disk")
	h.expect("real/db", "nothing is mounted on ~/alias")
	h.expect("nas/a/b", "nothing is mounted on ~/nas, which is listed in ~/nas.mount")
	for _, other := range []string{"old", "nas2", "loop", "."} {
		h.expect(other, "")
	}

	h.mount(`~/my\040disk - xfs`, "~/nas/a - nfs", "~/real - ext4")
	for _, path := range []string{"my disk", "link/db", "alias/db", "nas/a/b"} {
		h.expect(path, "")
	}
}

func TestAMountPointIsRememberedUntilItsLineIsRemoved(t *testing.T) {
	h := newFakeHost(t)
	h.mount("~/disk - ext4", "~/disk/inner - ext4")
	h.expect("disk/inner/db", "")

	h.mount("~/disk - ext4")
	h.expect("disk/inner/other", "nothing is mounted on ~/disk/inner any more")
	h.expect("disk/db", "")
	h.mount()
	h.expect("disk/db", "take its line out of ~/memory")
	h.write("memory", "")
	h.expect("disk/db", "")
}

func TestAnAutomountCountsOnlyWithAFileSystemOnIt(t *testing.T) {
	h := newFakeHost(t)
	h.mount("~/auto - autofs")
	h.expect("auto/db", "the automount on ~/auto has failed")
	h.mount("~/auto - autofs", "~/auto - nfs")
	h.expect("auto/db", "")
}

func TestADirectoryOfAutomountsIsThereAndEachFailsAlone(t *testing.T) {
	h := newFakeHost(t)
	h.mount("~/home - autofs auto.home rw,fd=6,indirect,pipe_ino=1", "~/home/alice - nfs")
	g := NewGuard("")
	g.tables = tables{mountinfo: h.path("mountinfo")}

	expect.NoError(t, g.Check(h.path("home")))
	expect.Contains(t, fmt.Sprint(g.Check(h.path("home/bob/db"))), "the automount on "+h.path("home/bob")+" has failed")
	expect.NoError(t, g.Check(h.path("home/alice/db")))
}
