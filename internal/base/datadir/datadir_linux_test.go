package datadir

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"testing"

	"muster/internal/testing/expect"
)

func TestDirectoryHasOneAgentAtATime(t *testing.T) {
	dir := filepath.Join(t.TempDir(), "new", "data")
	unlock, err := Lock(dir)
	expect.NoError(t, err)
	if info, err := os.Stat(dir); err != nil || info.Mode().Perm() != 0o700 {
		t.Errorf("want a private directory, got %v, %v", info, err)
	}
	unlock()

	// An agent that was killed leaves its pid behind.
	expect.NoError(t, os.WriteFile(filepath.Join(dir, "lock"), []byte("123456789"), 0o600))
	unlock, err = Lock(dir)
	expect.NoError(t, err)
	defer unlock()
	_, err = Lock(dir)
	expect.Contains(t, fmt.Sprint(err), dir, fmt.Sprintf("in use by another agent (pid %d)", os.Getpid()))
}

func TestUnusableDirectoryIsExplained(t *testing.T) {
	file := filepath.Join(t.TempDir(), "file")
	expect.NoError(t, os.WriteFile(file, nil, 0o600))
	_, err := Lock(file)
	expect.Contains(t, fmt.Sprint(err), file+": not a directory", "--data-dir")
}

func TestDevClustersAreThisUsersDirectories(t *testing.T) {
	t.Setenv("TMPDIR", t.TempDir())
	in := func(name string) string { return filepath.Join(os.TempDir(), name) }
	expect.NoError(t, os.Mkdir(in("muster-dev-mine"), 0o700))
	expect.NoError(t, os.Mkdir(in("other"), 0o700))
	expect.NoError(t, os.WriteFile(in("muster-dev-file"), nil, 0o600))
	expect.NoError(t, os.Symlink("other", in("muster-dev-link")))
	if os.Geteuid() == 0 {
		expect.NoError(t, os.Mkdir(in("muster-dev-theirs"), 0o700))
		expect.NoError(t, os.Chown(in("muster-dev-theirs"), 1, 1))
	}
	if got := DevClusters(); !slices.Equal(got, []string{in("muster-dev-mine")}) {
		t.Errorf("got %q", got)
	}
}
