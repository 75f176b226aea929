package diskuse

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"testing"

	"golang.org/x/sys/unix"

	"muster/internal/testing/expect"
)

const mebibyte = 1 << 20

func write(t *testing.T, path string, size int) {
	t.Helper()
	expect.NoError(t, errors.Join(os.MkdirAll(filepath.Dir(path), 0o755), os.WriteFile(path, make([]byte, size), 0o644)))
}

func wantMebibytes(t *testing.T, usage Usage, want int64) {
	t.Helper()
	if usage.Bytes/mebibyte != want {
		t.Errorf("the usage is %+v, want %d MiB", usage, want)
	}
}

func TestATreeCountsWhatIsAllocatedOnceAndFollowsNoLink(t *testing.T) {
	dir, outside := t.TempDir(), t.TempDir()
	write(t, filepath.Join(dir, "a", "file"), 2*mebibyte)
	write(t, filepath.Join(dir, "sparse"), 0)
	write(t, filepath.Join(outside, "data"), 4*mebibyte)
	expect.NoError(t, errors.Join(
		os.Link(filepath.Join(dir, "a", "file"), filepath.Join(dir, "again")),
		os.Truncate(filepath.Join(dir, "sparse"), 1<<30),
		os.Symlink(outside, filepath.Join(dir, "link")),
		os.Chmod(filepath.Join(dir, "a"), 0),
	))

	wantMebibytes(t, Of(t.Context(), dir), 2)
	expect.NoError(t, Remove(dir))
	expect.NoError(t, Remove(dir))
	wantMebibytes(t, Of(t.Context(), outside), 4)
}

func TestAVolumeThatIsMountedInATreeIsNeitherCountedNorRemoved(t *testing.T) {
	dir, volume := t.TempDir(), t.TempDir()
	write(t, filepath.Join(volume, "data"), 2*mebibyte)
	write(t, filepath.Join(dir, "mount", "hidden"), 0)
	write(t, filepath.Join(dir, "scratch"), mebibyte)
	err := unix.Mount(volume, filepath.Join(dir, "mount"), "", unix.MS_BIND, "")
	expect.SkipUnless(t, !errors.Is(err, os.ErrPermission), "root, to mount")
	expect.NoError(t, err)
	defer func() { expect.NoError(t, unix.Unmount(filepath.Join(dir, "mount"), unix.MNT_DETACH)) }()

	wantMebibytes(t, Of(t.Context(), dir), 1)
	if err := Remove(dir); err == nil {
		t.Error("a directory with a mount in it counts as removed")
	}
	wantMebibytes(t, Of(t.Context(), dir), 0)
	wantMebibytes(t, Of(t.Context(), volume), 2)
}

func TestATreeThatIsDeeperThanAWalkGoesIsRemoved(t *testing.T) {
	dir := t.TempDir()
	path := dir
	for range 2*maxDepth + 10 {
		path += "/d"
	}
	write(t, path+"/file", 1)

	expect.NoError(t, Remove(dir))
	if _, err := os.Lstat(dir); !errors.Is(err, fs.ErrNotExist) {
		t.Errorf("the directory is still there: %v", err)
	}
}
