package cli

import (
	"os"
	"path/filepath"
)

// pendingFile stands in for renameio.PendingFile, which does not build for
// Windows. That module's fallback writes in place, and so would leave half of a
// backup under the name of a whole one.
type pendingFile struct {
	*os.File
	path string
}

// createAtomically starts a file that appears at path when
// CloseAtomicallyReplace succeeds. The caller must defer Cleanup.
func createAtomically(path string) (*pendingFile, error) {
	f, err := os.CreateTemp(filepath.Dir(path), "."+filepath.Base(path))
	if err != nil {
		return nil, err
	}
	return &pendingFile{File: f, path: path}, nil
}

func (f *pendingFile) CloseAtomicallyReplace() error {
	if err := f.Sync(); err != nil {
		return err
	}
	if err := f.Close(); err != nil {
		return err
	}
	return os.Rename(f.Name(), f.path)
}

// Cleanup removes the temporary file, if it has not been renamed.
func (f *pendingFile) Cleanup() error {
	f.Close()
	return os.RemoveAll(f.Name())
}
