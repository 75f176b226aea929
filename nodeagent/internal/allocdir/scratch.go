package allocdir

import (
	"os"
	"path/filepath"

	"muster/nodeagent/internal/diskuse"
)

func scratchRoot(dataDir string) string { return filepath.Join(dataDir, "scratch") }

// NewScratch makes a directory that is laid out as an alloc's, and belongs to none. The caller removes it.
func NewScratch(dataDir string) (Dir, error) {
	if err := os.MkdirAll(scratchRoot(dataDir), 0o700); err != nil {
		return "", err
	}
	dir, err := os.MkdirTemp(scratchRoot(dataDir), "")
	return Dir(dir), err
}

// RemoveScratch removes the scratch directories that an earlier agent has left.
func RemoveScratch(dataDir string) error { return diskuse.Remove(scratchRoot(dataDir)) }
