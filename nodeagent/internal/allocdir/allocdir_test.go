package allocdir

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"testing"

	"golang.org/x/sys/unix"

	"muster/internal/testing/expect"
	"muster/pb"
)

func newTaskDir(t *testing.T) TaskDir {
	dir := For(t.TempDir(), "aa").Task("main")
	expect.NoError(t, dir.Build(Access{}))
	return dir
}

// outsideFile returns a file that no task may read or change, in a directory of its own.
func outsideFile(t *testing.T) string {
	path := filepath.Join(t.TempDir(), "precious")
	expect.NoError(t, os.WriteFile(path, []byte("precious"), 0o600))
	t.Cleanup(func() {
		wantContent(t, path, "precious")
		wantEntries(t, filepath.Dir(path), 1)
	})
	return path
}

func wantContent(t *testing.T, path, want string) {
	t.Helper()
	if got, err := os.ReadFile(path); string(got) != want {
		t.Errorf("%s holds %q (%v), want %q", path, got, err, want)
	}
}

func wantEntries(t *testing.T, dir string, want int) {
	t.Helper()
	if entries, _ := os.ReadDir(dir); len(entries) != want {
		t.Errorf("%s holds %v, want %d entries", dir, entries, want)
	}
}

func wantMode(t *testing.T, path string, want fs.FileMode) {
	t.Helper()
	info, err := os.Lstat(path)
	expect.NoError(t, err)
	if info.Mode() != want {
		t.Errorf("%s has the mode %s, want %s", path, info.Mode(), want)
	}
}

func writeString(text string) func(*os.File) error {
	return func(file *os.File) error {
		_, err := file.WriteString(text)
		return err
	}
}

func TestBuildGivesTheAccessThatIsAskedFor(t *testing.T) {
	self := &pb.User{Uid: uint32(os.Geteuid()), Gid: uint32(os.Getegid())}
	for name, c := range map[string]struct {
		access               Access
		data, local, secrets fs.FileMode
	}{
		"for an image": {Access{OpenShared: true, OpenOwn: true}, 0o777, 0o777, 0o777},
		"for a user":   {Access{OpenShared: true, Owner: self}, 0o777, 0o755, 0o700},
	} {
		t.Run(name, func(t *testing.T) {
			alloc := For(t.TempDir(), "aa")
			dir := alloc.Task("main")
			expect.NoError(t, dir.Build(c.access))
			wantMode(t, string(alloc), fs.ModeDir|0o700)
			wantMode(t, filepath.Join(dir.Shared, "data"), fs.ModeDir|c.data)
			wantMode(t, filepath.Join(dir.Own, Local), fs.ModeDir|c.local)
			wantMode(t, filepath.Join(dir.Own, Secrets), fs.ModeDir|c.secrets)
		})
	}
}

func TestBuildKeepsFilesAndReplacesAPlantedLink(t *testing.T) {
	dir, outside := newTaskDir(t), filepath.Dir(outsideFile(t))
	expect.NoError(t, os.Chmod(outside, 0o700))
	expect.NoError(t, dir.WriteLocal("kept", []byte("kept")))
	tmp := filepath.Join(dir.Own, "tmp")
	expect.NoError(t, errors.Join(os.Remove(tmp), os.Symlink(outside, tmp)))

	expect.NoError(t, dir.Build(Access{OpenOwn: true}))
	wantMode(t, tmp, fs.ModeDir|0o777)
	wantMode(t, outside, fs.ModeDir|0o700)
	wantContent(t, filepath.Join(dir.Own, Local, "kept"), "kept")
}

func TestReplaceIsAtomicAndLeavesNothingBehind(t *testing.T) {
	dir := newTaskDir(t)
	secrets := filepath.Join(dir.Own, Secrets)
	path := filepath.Join(secrets, "key")
	expect.NoError(t, dir.Replace("secrets/key", writeString("old")))

	err := dir.Replace("secrets/key", func(file *os.File) error {
		expect.NoError(t, writeString("half")(file))
		wantContent(t, path, "old")
		wantEntries(t, secrets, 2) // the new content is as private as the old
		return errors.New("the disk is full")
	})
	expect.Contains(t, fmt.Sprint(err), "the disk is full")
	wantContent(t, path, "old")

	expect.NoError(t, dir.Replace("secrets/key", writeString("new")))
	wantContent(t, path, "new")
	wantMode(t, path, 0o600)
	wantEntries(t, secrets, 1)

	if err := dir.Replace("local", writeString("text")); !errors.Is(err, ErrIsDir) {
		t.Errorf("replacing a directory gave %v", err)
	}
	wantEntries(t, dir.Own, 3)
}

func TestReplaceRemovesWhatAnAgentLeftByDyingInTheMiddle(t *testing.T) {
	dir := newTaskDir(t)
	secrets := filepath.Join(dir.Own, Secrets)
	var temporary string
	expect.NoError(t, dir.Replace("secrets/key", func(file *os.File) error {
		temporary = filepath.Base(file.Name())
		return nil
	}))
	for _, name := range []string{temporary, ".key1"} {
		expect.NoError(t, os.WriteFile(filepath.Join(secrets, name), []byte("half"), 0o600))
	}

	expect.NoError(t, dir.Replace("secrets/key", writeString("new")))
	wantEntries(t, secrets, 2)
	wantContent(t, filepath.Join(secrets, ".key1"), "half")
}

func TestNoPlantedLinkIsFollowed(t *testing.T) {
	dir, outside := newTaskDir(t), outsideFile(t)
	plant := func(name, target string) { expect.NoError(t, os.Symlink(target, filepath.Join(dir.Own, Local, name))) }
	plant("dir", filepath.Dir(outside))
	plant("template", outside)
	plant("payload", outside)

	for _, path := range []string{"local/template", "local/dir/precious", "../../../../precious"} {
		if content, err := dir.ReadFile(path, 1<<20); err == nil {
			t.Errorf("%s was read: %q", path, content)
		}
	}
	if err := dir.Replace("local/dir/precious", writeString("text")); err == nil {
		t.Error("a file was written through a link to a directory")
	}

	// A link in the file's own place is replaced.
	expect.NoError(t, dir.Replace("local/template", writeString("text")))
	expect.NoError(t, dir.WriteLocal("payload", []byte("text")))
	wantContent(t, filepath.Join(dir.Own, Local, "template"), "text")
	wantContent(t, filepath.Join(dir.Own, Local, "payload"), "text")
}

func TestReadFileRefusesWhatIsMissingOddOrLarge(t *testing.T) {
	dir := newTaskDir(t)
	expect.NoError(t, unix.Mkfifo(filepath.Join(dir.Shared, "pipe"), 0o600))
	expect.NoError(t, dir.WriteLocal("large", make([]byte, 1<<20+1)))
	for path, want := range map[string]string{
		"local/absent":  "there is no file local/absent",
		"../alloc/pipe": "is not a regular file",
		"local/large":   "is larger than the limit of 1 MiB",
	} {
		_, err := dir.ReadFile(path, 1<<20)
		expect.Contains(t, fmt.Sprint(err), want)
	}
}

func TestMovingDataCanBeRepeated(t *testing.T) {
	dataDir := t.TempDir()
	previous, next := For(dataDir, "aa"), For(dataDir, "bb")
	expect.NoError(t, previous.Task("main").Build(Access{}))
	expect.NoError(t, previous.Task("main").WriteLocal("cache", []byte("warm")))

	for range 2 {
		expect.NoError(t, next.MoveDataFrom(previous, []string{"main", "added"}))
		wantContent(t, filepath.Join(next.Task("main").Own, Local, "cache"), "warm")
	}
}
