package privatefile

import (
	"os"
	"path/filepath"
	"testing"

	"muster/internal/testing/expect"
)

func TestAReplacedFileIsPrivateAndAlone(t *testing.T) {
	dir := t.TempDir()
	path := filepath.Join(dir, "key")
	expect.NoError(t, os.WriteFile(path, []byte("old"), 0o644))

	expect.NoError(t, ReplaceDurably(path, []byte("new")))

	content, err := os.ReadFile(path)
	expect.NoError(t, err)
	info, err := os.Stat(path)
	expect.NoError(t, err)
	entries, err := os.ReadDir(dir)
	expect.NoError(t, err)
	if string(content) != "new" || info.Mode().Perm() != 0o600 || len(entries) != 1 {
		t.Errorf("the file holds %q, with the mode %v, among %v", content, info.Mode(), entries)
	}
}
